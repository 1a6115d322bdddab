"""Which of a rank's values stands for each of the reference's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from meshtrace.verifying.compare import Expected
from meshtrace.verifying.gradients import is_same
from meshtrace.verifying.parts import Part, reduced
from meshtrace.verifying.quantities import Difference, Quantity, Unpaired
from meshtrace.verifying.records import Record, Start, Whole

_STATE = ("weight", "buffer")


@dataclass
class Pairing:
    #: For each of the reference's quantities: what each rank that has it holds.
    held: dict[Quantity, dict[int, object]] = field(default_factory=lambda: defaultdict(dict))
    #: What only one side has.
    differences: dict[Quantity, dict[int, Difference]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    #: Weights that keep the two sides from being compared at all.
    unpaired: list[Unpaired] = field(default_factory=list)
    #: Whether a backward from other output gradients would tell more.
    has_backward: bool = False


def pair_by_name(records: Sequence[Record], reference: Mapping[Quantity, Expected]) -> Pairing:
    """Pair the values of a declared step by their names."""
    pairing, absent = Pairing(), defaultdict[Quantity, list[int]](list)
    for rank, record in enumerate(records):
        ours, theirs = record.values, {q: each.value for q, each in reference.items()}
        # An optimizer's own copies of the weights can be compared only if not sharded by hand.
        if _master_shapes(ours) != _master_shapes(theirs):
            ours, theirs = (
                {q: value for q, value in side.items() if q.kind != "master gradient"}
                for side in (ours, theirs)
            )
        pairs = _namesakes(ours, theirs)
        for quantity, value in theirs.items():
            if not _matters(quantity, reference[quantity], record, pairs.get(quantity)):
                continue
            if quantity in pairs:
                pairing.held[quantity][rank] = ours[pairs[quantity]]
            elif value is not None:
                absent[quantity].append(rank)
        paired = set(pairs.values())
        for quantity, value in ours.items():
            if quantity not in paired and isinstance(value, Part) and quantity.kind not in _STATE:
                pairing.differences[quantity][rank] = Difference(
                    "present", "no tensor of this name"
                )
            is_gradient = quantity.kind == "gradient" and value is not None
            pairing.has_backward |= record.has_backward and is_gradient

    # A pipeline's stage rightly lacks what another stage has.
    for quantity in (each for each in absent if each not in pairing.held):
        pairing.differences[quantity] = dict.fromkeys(absent[quantity], Difference(None, "a value"))
    if not pairing.differences and all(
        reference[quantity].value is None and all(got is None for got in by_rank.values())
        for quantity, by_rank in pairing.held.items()
    ):
        nothing = Difference("empty", "nothing either, so nothing was compared")
        pairing.differences[Quantity("output", "output")] = dict.fromkeys(
            range(len(records)), nothing
        )
    return pairing


def _master_shapes(values: Mapping[Quantity, object]) -> dict[Quantity, object]:
    return {q: getattr(v, "shape", None) for q, v in values.items() if q.kind == "master gradient"}


def _namesakes(
    ours: Mapping[Quantity, object], theirs: Mapping[Quantity, object]
) -> dict[Quantity, Quantity]:
    """Return ours for each of theirs. Those of a kind left over on both sides pair by order."""
    pairs = {quantity: quantity for quantity in theirs if quantity in ours}
    left: dict[object, tuple[list[Quantity], list[Quantity]]] = defaultdict(lambda: ([], []))
    for side, quantities in enumerate((theirs, ours)):
        for each in quantities:
            if each not in pairs and each.kind != "output":
                left[each.kind, each.step][side].append(each)
    for both in left.values():
        pairs |= dict(zip(*both, strict=True)) if len(both[0]) == len(both[1]) else {}
    # A pipeline's stage returns nothing. A missing gradient, though, is a wrong one.
    return {
        their: our
        for their, our in pairs.items()
        if ours[our] is not None or theirs[their] is None or our.kind != "output"
    }


def _matters(theirs: Quantity, expected: Expected, record: Record, ours: Quantity | None) -> bool:
    """Return whether a quantity is to be compared.

    State that neither side has changed is only an input, whose effect shows in the rest.
    """
    if theirs.kind not in _STATE or expected.before is not None:
        return True
    start = record.starts.get(ours.name) if ours else None
    return bool(ours and start and not is_same(start.value.values, record.values[ours].values))


def pair_by_start(records: Sequence[Record], whole: Whole) -> Pairing:
    """Pair the tensors of a training loop by what they hold when training starts.

    Names alone would not do: a stage of a pipeline numbers its layers from 0, and a reference may
    wrap its model otherwise.
    """
    # An optimizer's own copies may be cut up in any way. They show in the weights that they update.
    has_modules = any(start.module is not None for start in whole.starts.values())

    def is_needed(start: Start[Any]) -> bool:
        return start.kind == "weight" and not (has_modules and start.module is None)

    holders: dict[str, dict[int, str]] = defaultdict(dict)
    unpaired: dict[str, Unpaired] = {}
    for rank, record in enumerate(records):
        pairs = _alike_at_the_start(record.starts, whole.starts)
        for name, start in record.starts.items():
            if name in pairs:
                holders[pairs[name]][rank] = name
            elif is_needed(start):
                theirs = tuple(whole.starts[name].value.shape) if name in whole.starts else None
                unpaired.setdefault(name, Unpaired(name, (tuple(start.value.shape), theirs)))
    for name, their_start in whole.starts.items():
        if is_needed(their_start) and not holders[name]:
            unpaired.setdefault(name, Unpaired(name, (None, tuple(their_start.value.shape))))

    pairing = Pairing(unpaired=list(unpaired.values()))
    for quantity in whole.values:
        # A rank whose optimizer leaves a weight to another rank has no gradient of it to show.
        own = {n: quantity._replace(name=name) for n, name in holders[quantity.name].items()}
        parts = {n: records[n].values[q] for n, q in own.items() if q in records[n].values}
        present = {n: part for n, part in parts.items() if part is not None}
        pairing.held[quantity] = {n: reduced(present, n) if n in present else None for n in parts}
    return pairing


def _alike_at_the_start(
    ours: Mapping[str, Start[Part]], theirs: Mapping[str, Start[torch.Tensor]]
) -> dict[str, str]:
    weights = [name for name, each in ours.items() if each.kind == "weight"]
    pairs = {name: name for name in weights if _start_equal(ours[name], theirs.get(name))}
    if any(name not in pairs and ours[name].module is not None for name in weights):
        pairs = _by_content([(name, ours[name]) for name in weights], theirs)
    modules = {ours[name].module: theirs[other].module for name, other in pairs.items()}
    for name, start in ours.items():
        if start.kind == "buffer":
            module = modules.get(start.module, start.module)
            other = f"{module}.{name.rpartition('.')[2]}".lstrip(".")
            # One that starts otherwise is a rank's own by design, as are its positions in a text.
            pairs |= {name: other} if _start_equal(start, theirs.get(other)) else {}
    return pairs


def _start_equal(ours: Start[Part], theirs: Start[torch.Tensor] | None) -> bool:
    if theirs is None or ours.kind != theirs.kind:
        return False
    part, whole = ours.value, theirs.value
    if (part.shape, part.values.dtype) != (whole.shape, whole.dtype):
        return False
    return torch.equal(part.values, part.cut_from(whole))


def _by_content(
    ours: list[tuple[str, Start[Part]]], theirs: Mapping[str, Start[torch.Tensor]]
) -> dict[str, str]:
    """Pair weights that start equal.

    A weight of zeros is like many, so it keeps its distance from the nearest unique one.
    """
    names = list(theirs)
    alike = [
        [place for place, name in enumerate(names) if _start_equal(start, theirs[name])]
        for _, start in ours
    ]
    sure = {place: found[0] for place, found in enumerate(alike) if len(found) == 1} or {0: 0}
    pairs = {}
    for place, found in enumerate(alike):
        anchor = min(sure, key=lambda each: abs(each - place))
        if found:
            due = sure[anchor] + place - anchor
            pairs[ours[place][0]] = names[min(found, key=lambda each: abs(each - due))]
    return pairs
