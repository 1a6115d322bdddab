"""What one rank, or one rank of the reference, keeps for the comparison."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import torch

from meshtrace.verifying.parts import Part, joined
from meshtrace.verifying.quantities import Quantity

T = TypeVar("T")


@dataclass(frozen=True)
class Start(Generic[T]):
    """A tensor before training."""

    kind: Literal["weight", "buffer", "scratch"]
    #: None for a tensor that an optimizer holds, and no module.
    module: str | None
    value: T


@dataclass
class Record:
    #: A tensor is a Part. None stands for a gradient that was not computed.
    values: dict[Quantity, Any] = field(default_factory=dict)
    starts: dict[str, Start[Part]] = field(default_factory=dict)
    #: The weights and buffers that had no memory when they were to be kept.
    freed: set[str] = field(default_factory=set)
    #: The shapes of weights that had neither memory nor a gradient in an optimizer's step.
    #: Whether no Optimizer takes the gradients, so that only the weights tell of them.
    is_updated_by_hand: bool = False
    out_of_reach: list[tuple[int, ...]] = field(default_factory=list)
    #: The scratch tensors that an op has written to, itself or through a view.
    written_in_place: set[str] = field(default_factory=set)
    #: How many optimizer steps were detected. None if the script marked its one step itself.
    steps: int | None = None
    #: Whether we added the backward of a marked step.
    has_backward: bool = False
    #: The largest number among the step's inputs.
    largest_input: float = 0.0
    #: Whether it computed in 16 bits or fewer anywhere.
    is_mixed: bool = False
    #: In a run with other rounding, the largest epsilon that it computed with.
    epsilon: float = 0.0
    #: A module that takes statistics over its own rank's batch.
    batch_norm: str | None = None
    #: The line at which the first optimizer takes its step.
    source: str | None = None


@dataclass
class Whole:
    """The records of all ranks of one side, joined into whole tensors."""

    values: dict[Quantity, Any] = field(default_factory=dict)
    starts: dict[str, Start[torch.Tensor]] = field(default_factory=dict)
    written_in_place: set[str] = field(default_factory=set)


def whole_of(records: Sequence[Record]) -> Whole:
    if len(records) > 1:
        return _joined(records)
    values = records[0].values.items()
    return Whole(
        {q: joined({0: each}) if isinstance(each, Part) else each for q, each in values},
        {n: Start(s.kind, s.module, joined({0: s.value})) for n, s in records[0].starts.items()},
        records[0].written_in_place,
    )


def _joined(records: Sequence[Record]) -> Whole:
    """Join the records of several ranks.

    The stages of a pipeline may use one name for several tensors, which get other names here.
    """
    holders: dict[tuple[str, int], list[int]] = defaultdict(list)
    quantities: dict[tuple[str, int], list[Quantity]] = defaultdict(list)
    for rank, record in enumerate(records):
        for name, start in record.starts.items():
            holders[name, rank if start.value.home is None else start.value.home].append(rank)
        for quantity in record.values:
            quantities[quantity.name, rank].append(quantity)

    whole, namesakes = Whole(), defaultdict[str, list[str]](list)
    for (name, home), ranks in holders.items():
        first = records[ranks[0]].starts[name]
        value = joined({rank: records[rank].starts[name].value for rank in ranks})
        replicas = (each for each in namesakes[name] if whole.starts[each].value.equal(value))
        if (key := next(replicas, None)) is None:
            key = f"{name} of rank {home}" if namesakes[name] else name
            namesakes[name].append(key)
            whole.starts[key] = Start(first.kind, first.module, value)
        for quantity in quantities[name, ranks[0]]:
            parts = {n: part for n in ranks if (part := records[n].values.get(quantity))}
            whole.values.setdefault(quantity._replace(name=key), joined(parts) if parts else None)
    return whole
