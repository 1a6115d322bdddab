"""Which ranks are traced. ``"auto"`` starts with a few, and adds those that could differ."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from meshtrace.errors import UsageError
from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.layout import Layout
from meshtrace.tracing.following.decisions import Decision, kinds_of, ranks_to_add
from meshtrace.tracing.plans import Plan
from meshtrace.tracing.results import Hints, RankResult

RankChoice = Literal["auto", "all"] | Iterable[int]
MAX_AUTO_RANKS = 32
_MAX_WITH_NEEDED = 160
#: Up to this size, a test that is not understood is settled by tracing every rank.
_ALL_IF_IN_DOUBT = 16
#: Up to this size every rank's values go into a collective, so that its result is exact.
_SMALL_WORLD = 4
#: A result is made from at most so many ranks, unless all run at once anyway.
_MAX_CONTRIBUTORS = 64
#: The peers of their transfers are traced anyway, or are all alike.
_SYMMETRIC = ("pipelining", "context_parallel")


@dataclass(frozen=True, slots=True)
class RanksSampled(Problem):
    traced: int
    #: The axes along which a program asked for its position.
    axes: tuple[str, ...]
    #: The line that sets ranks apart.
    source: str | None
    is_job: bool
    #: Whether it is not known which ranks that line sets apart.
    is_unsettled: bool = False

    code = "ranks-sampled"

    def finding(self) -> Finding:
        if self.is_unsettled:
            why = f"the test at {self.source} goes by the rank in a way that was not worked out"
        elif self.is_job:
            why = "the job has many kinds of rank"
        elif self.axes:
            why = f"the program asks for its position along {', '.join(self.axes)}"
        else:
            why = "the program has uneven shards or groups"
        smaller = "fewer ranks in the command" if self.is_job else "a smaller --mesh"
        message = (
            f"{why}, so more ranks could differ than the {self.traced} that were traced"
            f"\n  Use --ranks all, a list of ranks, or {smaller}."
        )
        return Finding.of(self.code, message, source=self.source)


class Chooser:
    def __init__(self, plan: Plan, choice: RankChoice) -> None:
        self._world, self._is_auto = plan.launch.world_size, choice == "auto"
        self._is_job, world = plan.steps is not None, self._world
        self._first = _first_ranks(plan) if self._is_auto else _listed_ranks(choice, world)
        #: A training loop may wait for a peer in ways that we cannot see, as by polling for a file.
        self.start_together = plan.steps is not None
        #: The ranks whose values go into collectives. They are fixed, so speed decides nothing.
        self.contributors = tuple(self._first)
        if self._is_auto and world <= _SMALL_WORLD:
            self.contributors = tuple(range(world))
        elif len(self._first) > _MAX_CONTRIBUTORS and not self.start_together:
            self.contributors = (*self._first[: _MAX_CONTRIBUTORS - 1], self._first[-1])
        self.chosen = dict.fromkeys(self._first)
        self._most = MAX_AUTO_RANKS + (len(self._first) if len(self._first) > MAX_AUTO_RANKS else 0)
        self._was_full = False
        self._axes: tuple[str, ...] = ()
        self._source: str | None = None
        self._unsettled: str | None = None
        self._decisions: list[Decision] = []
        #: Once they are known: a number for each rank, equal for those that go the same ways.
        self.kinds: tuple[int, ...] = ()

    @property
    def is_sample(self) -> bool:
        """Whether more ranks may be chosen by what the traced ones find."""
        return self._is_auto and len(self._first) < self._world

    def admit(self, ranks: Iterable[int], *, are_needed: bool = False) -> list[int]:
        """Choose these ranks too, and return those for which there is room.

        Ranks that a job cannot be traced without, such as its stages, have room of their own.
        """
        admitted = []
        for rank in ranks:
            if are_needed and rank not in self.chosen and self._most < _MAX_WITH_NEEDED:
                self._most += 1
            if rank in self.chosen or len(self.chosen) < self._most:
                self.chosen[rank] = None
                admitted.append(rank)
            else:
                self._was_full = True
        return admitted

    def admit_senders(self, ranks: Iterable[int]) -> list[int]:
        """Choose ranks whose tensors a traced one waits for. In a huge ring, that would be all."""
        return self.admit(ranks, are_needed=self._is_job and self._world <= _MAX_CONTRIBUTORS)

    def more(self, results: Mapping[int, RankResult], failed: Mapping[int, Hints]) -> list[int]:
        """Return the ranks to trace next, given what all that were chosen so far have found."""
        if not self._is_auto:
            return []
        hints = {rank: result.hints for rank, result in results.items()} | dict(failed)
        self._unsettled = next(filter(None, (hints[n].unsettled for n in sorted(hints))), None)
        if not failed:
            self._add_for_results(results)
            if self._unsettled and self._world <= _ALL_IF_IN_DOUBT:
                self.admit(range(self._world))
        decisions = {rank: hints[rank].decisions for rank in sorted(hints)}
        self._decisions += (each for own in decisions.values() for each in own)
        for rank, source in ranks_to_add(decisions, self.chosen):
            if not self.admit([rank]):
                self._source = self._source or source
                break
        if not failed:
            self._add_for_groups(results[min(results)].hints, min(results))
        return [rank for rank in self.chosen if rank not in hints]

    def _add_for_results(self, results: Mapping[int, RankResult]) -> None:
        first, hints = results[min(results)], [result.hints for result in results.values()]
        self._axes = tuple(a for a in first.mesh if any(a in each.axes_read for each in hints))
        self._source = next(filter(None, (each.rank_read for each in hints)), self._source)
        self.admit(first.hints.stages, are_needed=True)
        self.admit(_along(self._axes, Layout(first.mesh, first.mesh_ranks)))
        self.admit(rank for each in hints for rank in each.other_ranks)
        self.admit(_peers_of_transfers(results))
        if self._is_job:
            self._add_witnesses(results)

    def _add_witnesses(self, results: Mapping[int, RankResult]) -> None:
        """Give each collective that only some ranks make a second member to be compared with."""
        groups: dict[Hashable, dict[int, Sequence[int]]] = defaultdict(dict)
        for rank, result in results.items():
            layout = Layout(result.mesh, result.mesh_ranks)
            calls = [c for c in result.collectives if c.peer is None and layout.knows(c)]
            keys = [(call.kind, call.source, call.library, call.axes) for call in calls]
            examples = dict(zip(keys, calls, strict=True))
            for key, count in Counter(keys).items():
                groups[key, count][rank] = layout.members(examples[key], rank)
        for makers in (each for each in groups.values() if len(each) < len(results)):
            if all(len(self.chosen.keys() & set(members)) < 2 for members in makers.values()):
                rank, members = min(makers.items())
                self.admit([each for each in members if each != rank][:1])

    def _add_for_groups(self, hints: Hints, lowest: int) -> None:
        for members in hints.groups_to_join:
            if self.chosen.keys().isdisjoint(members):
                self.admit(members[:1])
        for members in sorted(set(hints.groups_to_compare), key=len):
            if len(members) > 1 and len(self.chosen.keys() & set(members)) < 2:
                self.admit([max(rank for rank in members if rank != lowest)])

    def count_all(self) -> bool:
        """Let all chosen ranks' values go into collectives, and return whether that changes any."""
        before = self.contributors, self.kinds
        if self.is_sample and self._is_job:
            self.contributors = tuple(sorted(self.chosen))
            self.kinds = kinds_of(self._decisions, self._world)
        return (self.contributors, self.kinds) != before

    def is_shown(self, rank: int) -> bool:
        """Return whether a rank goes into the trace.

        With a list of ranks, any other rank ran only to send what those needed.
        """
        return self._is_auto or rank in self._first

    def problems(self) -> list[RanksSampled]:
        if not self._is_auto or len(self.chosen) == self._world:
            return []
        sampled = partial(RanksSampled, len(self.chosen), self._axes, is_job=self._is_job)
        if self._was_full:
            return [sampled(source=self._source)]
        return [sampled(source=self._unsettled, is_unsettled=True)] if self._unsettled else []


def _first_ranks(plan: Plan) -> list[int]:
    """Return the first and the last rank, and without a known mesh both ends of their hosts."""
    world, host = plan.launch.world_size, plan.launch.ranks_per_node
    if plan.mesh is not None:
        return sorted({0, world - 1})
    step = host - 1 if 1 < host < world else 1
    return sorted(range(world) if world <= _SMALL_WORLD else (0, step, world - 1 - step, world - 1))


def _listed_ranks(choice: RankChoice, world_size: int) -> list[int]:
    if choice == "all":
        return list(range(world_size))
    chosen = list(choice) if isinstance(choice, Iterable) and not isinstance(choice, str) else []
    if not chosen or any(type(rank) is not int for rank in chosen):
        raise UsageError(f'ranks must be "auto", "all" or a list of ranks; got {choice!r}')
    for rank in chosen:
        if not 0 <= rank < world_size:
            raise UsageError(f"rank {rank} is outside the mesh, which has 0 to {world_size - 1}")
    return sorted(set(chosen))


def _along(axes: tuple[str, ...], layout: Layout) -> Iterator[int]:
    """Yield the ranks along these axes. The axes take turns at first, so a sample covers each."""
    lines = [layout.slice((axis,), 0) for axis in reversed(axes)]
    from_both_ends = [(line[0], line[-1], *line[1:-1]) for line in lines]
    yield from (n for turn in itertools.zip_longest(*from_both_ends) for n in turn if n is not None)
    yield from layout.slice(axes, 0)


def _peers_of_transfers(results: Mapping[int, RankResult]) -> Iterator[int]:
    """Yield whom each kind of rank sends to or receives from, so a chain is followed to its end."""
    seen = set()
    for rank, result in results.items():
        kind = tuple(
            (call.kind, call.source, call.library, call.inputs) for call in result.collectives
        )
        if kind in seen:
            continue
        seen.add(kind)
        layout = Layout(result.mesh, result.mesh_ranks)
        for call in result.collectives:
            if call.peer is not None and not (call.cause and call.cause.by in _SYMMETRIC):
                yield layout.members(call, rank)[call.peer]
