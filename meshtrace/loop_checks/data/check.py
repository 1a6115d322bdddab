"""Whether data-parallel ranks, the workers of a loader or two epochs get the same batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from meshtrace.ir import Collective, Finding, Trace
from meshtrace.ir.finding import Problem
from meshtrace.ir.layout import Layout
from meshtrace.ir.words import format_group_of
from meshtrace.loop_checks.data.batches import (
    Batches,
    Fetched,
    Pairs,
    Part,
    Shuffle,
    by_loader,
    have_an_equal_part,
)
from meshtrace.loop_checks.replicas.pairs import Pair

_WRAPPERS = ("DDP", "FSDP")
_REDUCING = ("all_reduce", "reduce_scatter")
#: Ranks along these axes share out a batch inside the model.
_SHARING_AXES = {"tp", "cp", "sp"}
#: With ``samples``, the model gets other values of the same ones, as after random augmentation.
Likeness = Literal["batches", "samples", "shifted"]
_LIKENESSES: Mapping[Likeness, tuple[str, str]] = {
    "batches": ("batches", "Their gradients are equal, so the work of one rank is wasted."),
    "samples": ("samples", "Their loaders fetch the same ones in each step."),
    "shifted": ("batches", "One rank is only some batches ahead, as after its own evaluation."),
}


@dataclass(frozen=True, slots=True)
class SameBatches(Problem):
    ranks: tuple[int, int]
    axes: tuple[str, ...]
    source: str | None
    likeness: Likeness

    code = "same-data"

    def finding(self) -> Finding:
        what, harm = _LIKENESSES[self.likeness]
        message = (
            "ranks {} and {} train on the same {}".format(*self.ranks, what)
            + f", though they are data-parallel along {format_group_of(self.axes, None)}\n"
            f"  {harm}\n"
            "  Use a DistributedSampler, or shard or seed the data by the data-parallel rank."
        )
        return Finding.of(self.code, message, source=self.source)


@dataclass(frozen=True, slots=True)
class SameOrder(Problem):
    shuffle: Shuffle

    code = "same-data"

    def finding(self) -> Finding:
        source, first, is_a_samplers, is_in_a_persistent_worker, *_ = self.shuffle
        remedy = (
            "Its generator has the same seed each time. Add the epoch to that seed, or call "
            "set_epoch(epoch) if the sampler or the data set has it."
        )
        if self.shuffle.is_in_every_step:
            remedy = (
                "Each step starts the loader again, and so gets the same batch. Keep its iterator "
                "from step to step, and call set_epoch(epoch) before you make a new one."
            )
        elif self.shuffle.is_cached:
            remedy = (
                "The first epoch's batches are kept and given again, as by itertools.cycle. "
                "Iterate over the loader anew for each epoch."
            )
        elif is_a_samplers:
            remedy = "Call the sampler's set_epoch(epoch) at the start of each epoch."
        elif is_in_a_persistent_worker:
            remedy = (
                "Its generator has the same seed each time. A persistent worker does not see what "
                "the rank sets on its data set, so count the epochs in __iter__, or keep the epoch "
                "in shared memory."
            )
        message = (
            f"two epochs in a row have the same order; the first starts at step {first:,}\n"
            f"  {remedy}"
        )
        return Finding.of(self.code, message, source=source)


@dataclass(frozen=True, slots=True)
class SameInWorkers(Problem):
    source: str | None
    workers: int

    code = "same-data"

    def finding(self) -> Finding:
        message = (
            f"the {self.workers} workers of a DataLoader give the same samples\n"
            "  Each has its own copy of the IterableDataset. Let each take its share, by the id "
            "from torch.utils.data.get_worker_info()."
        )
        return Finding.of(self.code, message, source=self.source)


def check_data(
    trace: Trace, pairs: Sequence[Pair], batches: Mapping[int, Batches]
) -> Iterator[Problem]:
    if duplicated := next(filter(None, (each.duplicated for each in batches.values())), None):
        yield SameInWorkers(*duplicated)
    for pair in (each for each in pairs if batches.keys() >= set(each.ranks)):
        ours, theirs = (batches[rank] for rank in pair.ranks)
        if (likeness := _likeness(pair, ours, theirs)) and _is_data_parallel(trace, pair):
            yield SameBatches(pair.ranks, pair.axes, ours.source or trace.source, likeness)
            break
    repeated = (each.repeated for each in batches.values())
    if shuffle := next(filter(None, repeated), None):
        yield SameOrder(shuffle)


def _likeness(pair: Pair, ours: Batches, theirs: Batches) -> Likeness | None:
    if _are_the_same(pair, ours.steps, theirs.steps):
        return "batches"
    if _have_the_same_samples(ours.fetched, theirs.fetched):
        return "samples"
    return "shifted" if _follows(ours, theirs) or _follows(theirs, ours) else None


def _follows(behind: Batches, ahead: Batches) -> bool:
    """Return whether two ranks begin with one batch, and one then gets what the other has had."""
    own, other = ([step[0].digest for step in each.steps if step] for each in (behind, ahead))
    are_distinct = len(set(own)) == len(own) > 2 and None not in own
    return are_distinct and own[:1] == other[:1] and ahead.moved.union(other).issuperset(own)


def _are_the_same(
    pair: Pair, ours: Sequence[Sequence[Part]], theirs: Sequence[Sequence[Part]]
) -> bool:
    """One batch that is used in every step is a benchmark's, and does not count."""

    def is_same(a: Part, b: Part) -> bool:
        if a.digest is not None and b.digest is not None:
            return a.digest == b.digest
        return pair.values.is_same(a.node, b.node)

    steps = list(zip(ours, theirs, strict=False))
    if not steps or not all(len(a) == len(b) and all(map(is_same, a, b)) for a, b in steps):
        return False
    looks = {tuple(part.digest or pair.values.print_of(part.node) for part in a) for a, _ in steps}
    return len(looks) > 1


def _have_the_same_samples(ours: Sequence[Fetched], theirs: Sequence[Fetched]) -> bool:
    """Equal indices prove nothing alone, since each rank may have a data set of its own."""
    steps = list(zip(ours, theirs, strict=False))
    loaders = by_loader(steps) if all(a.keys() == b.keys() for a, b in steps) else {}
    return bool(loaders) and all(map(_fetch_the_same, loaders.values()))


def _fetch_the_same(steps: Pairs) -> bool:
    """Besides equal indices, it takes a table of samples or an equal tensor, such as labels."""
    has_an_equal_part = have_an_equal_part((a.parts, b.parts) for a, b in steps)
    if steps[0][0].samples is None:
        return has_an_equal_part and not steps[0][0].knows_its_rank
    if any(a.samples != b.samples for a, b in steps) or len({a.samples for a, _ in steps}) < 2:
        return False
    return steps[0][0].has_a_table or has_an_equal_part


def _is_data_parallel(trace: Trace, pair: Pair) -> bool:
    """Return whether two ranks add up their gradients, and do not work on one forward together."""
    rank, peer = pair.ranks
    layout = Layout(trace.mesh, trace.mesh_ranks)
    own = next(each for each in trace.schedules if rank in each.ranks).of_step()
    calls = [each for each in own if layout.knows(each) and peer in layout.members(each, rank)]
    if not pair.is_of_one_stage or _SHARING_AXES & set(pair.axes) or any(map(_shares_work, calls)):
        return False
    if any(c.kind in _REDUCING and c.cause and c.cause.by in _WRAPPERS for c in calls):
        return True
    gradients = (each.gradient for each in pair.ours.weights.values() if each.gradient is not None)
    return any((call := pair.values.arrival(n)) and call.kind in _REDUCING for n in gradients)


def _shares_work(call: Collective) -> bool:
    """A direct all_gather in a forward is more likely of weights, as in ZeRO."""
    by = call.cause and call.cause.by
    if call.phase != "forward" or call.module is None or by in (*_WRAPPERS, "SyncBatchNorm"):
        return False
    is_direct = call.cause is None or call.cause.kind == "direct"
    return not (is_direct and call.kind == "all_gather" and by != "context_parallel")
