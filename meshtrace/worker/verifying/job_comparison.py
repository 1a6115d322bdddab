"""Holding what a job's ranks kept against what its reference kept."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import torch

from meshtrace.worker.packing import Packed
from meshtrace.worker.performing import Process, perform
from meshtrace.worker.verifying.compare import Expected, compare, shows_nothing
from meshtrace.worker.verifying.job_rank import History, Record
from meshtrace.worker.verifying.noise import with_drift, with_movement
from meshtrace.worker.verifying.pairing import Whole, pair_tensors
from meshtrace.worker.verifying.parts import Part, joined, reduced
from meshtrace.worker.verifying.tasks import (
    CompareJobs,
    Difference,
    JobComparison,
    Kind,
    Quantity,
    Unpaired,
)


class _Held(NamedTuple):
    """Who holds a tensor of the reference, and under which name."""

    rank: int
    name: str


@perform.register
def compare_jobs(task: CompareJobs, process: Process) -> JobComparison:
    process.say("comparing")
    records, references = _unpacked(task.ranks), _unpacked(task.reference)
    wholes = _wholes(references)
    holders, unpaired = _holders(records, wholes)
    if unpaired:
        return JobComparison(unpaired=unpaired)
    expected = _expected(wholes)
    for shaken in map(_unpacked, task.shaken):
        starts = (whole.values[0] for whole in wholes.values())
        epsilon = max(record.epsilon for record in shaken)
        expected = with_movement(expected, _expected(_wholes(shaken)), starts, epsilon)
    expected = with_drift(expected, task.tolerance)

    is_mixed = any(record.is_mixed for record in records)
    steps = min(max(record.steps for record in side) for side in (records, references))
    batch_norm = next(filter(None, (record.batch_norm for record in records)), None)
    for step in range(1, steps + 1):
        # What is wrong spoils all that comes after it, so only the first is told.
        for kinds in (("gradient",), ("weight", "buffer")):
            wrong: dict[Quantity, dict[int, Difference]] = defaultdict(dict)
            due = [each for each in expected if each.step == step and each.kind in kinds]
            for quantity in due:
                for rank, part in _parts(records, holders[quantity.name], quantity):
                    if found := compare(part, expected[quantity], task.tolerance, mixed=is_mixed):
                        wrong[quantity][rank] = found
            hidden = [q for q in due if q.kind == "gradient" and shows_nothing(expected[q])]
            if wrong or hidden:
                not_finite = tuple(quantity for quantity in hidden if quantity not in wrong)
                return JobComparison(
                    (), step, dict(wrong), not_finite, batch_norm, records[0].source
                )
    return JobComparison()


def _unpacked(side: Sequence[Packed[object]]) -> list[Record]:
    return [cast(Record, each.unpack()) for each in side]


def _wholes(records: Sequence[Record]) -> dict[str, Whole]:
    """The stages of a pipeline may use one name for several tensors."""
    shared: dict[tuple[str, int], dict[int, History]] = defaultdict(dict)
    for rank, record in enumerate(records):
        for name, history in record.tensors.items():
            home = history.values[0].home
            shared[name, rank if home is None else home][rank] = history
    wholes: dict[str, Whole] = {}
    namesakes: dict[str, list[Whole]] = defaultdict(list)
    for (name, home), histories in shared.items():
        first = histories[min(histories)]
        whole = Whole(first.kind, first.module, {}, {})
        for step in first.values:
            parts = {n: each.values[step] for n, each in histories.items() if step in each.values}
            whole.values[step] = joined(parts)
        for step in first.gradients:
            parts = {n: p for n, each in histories.items() if (p := each.gradients.get(step))}
            whole.gradients[step] = joined(parts) if parts else None
        starts = (each for each in namesakes[name] if torch.equal(each.values[0], whole.values[0]))
        if replica := next(starts, None):
            replica.gradients.update(whole.gradients | replica.gradients)
        else:
            wholes[f"{name} of rank {home}" if name in wholes else name] = whole
            namesakes[name].append(whole)
    return wholes


def _holders(
    records: Sequence[Record], wholes: Mapping[str, Whole]
) -> tuple[dict[str, list[_Held]], list[Unpaired]]:
    holders: dict[str, list[_Held]] = defaultdict(list)
    unpaired: dict[str, Unpaired] = {}
    # An optimizer's own copies may be cut up in any way. They show in the weights that they update.
    has_modules = any(whole.module is not None for whole in wholes.values())

    def is_needed(tensor: History | Whole) -> bool:
        return tensor.kind == "weight" and not (has_modules and tensor.module is None)

    for rank, record in enumerate(records):
        pairs = pair_tensors(record.tensors, wholes)
        for name, history in record.tensors.items():
            if name in pairs:
                holders[pairs[name]].append(_Held(rank, name))
            elif is_needed(history):
                theirs = tuple(wholes[name].values[0].shape) if name in wholes else None
                unpaired.setdefault(name, Unpaired(name, (tuple(history.values[0].shape), theirs)))
    for name, whole in wholes.items():
        if is_needed(whole) and not holders[name]:
            unpaired.setdefault(name, Unpaired(name, (None, tuple(whole.values[0].shape))))
    return holders, list(unpaired.values())


def _expected(wholes: Mapping[str, Whole]) -> dict[Quantity, Expected]:
    expected = {}
    for name, whole in wholes.items():
        start = whole.values[0]
        for step, gradient in whole.gradients.items():
            expected[Quantity("gradient", name, step)] = Expected(gradient)
        for step, value in whole.values.items():
            has_changed = not torch.equal(start, value)
            expected[Quantity(whole.kind, name, step)] = Expected(
                value, start if has_changed else None
            )
    return expected


def _parts(
    records: Sequence[Record], holders: Sequence[_Held], quantity: Quantity
) -> Iterator[tuple[int, Part | None]]:
    """A rank whose optimizer leaves a weight to another rank has no gradient of it to show."""
    kind: Kind = quantity.kind
    histories = {rank: records[rank].tensors[name] for rank, name in holders}
    kept = {
        n: each.gradients if kind == "gradient" else each.values for n, each in histories.items()
    }
    parts = {rank: each[quantity.step] for rank, each in kept.items() if quantity.step in each}
    present = {rank: part for rank, part in parts.items() if part is not None}
    for rank in parts:
        yield rank, reduced(present, rank) if rank in present else None
