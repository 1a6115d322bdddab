"""Which ranks are traced. ``"auto"`` starts with a few, and adds those that could differ."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from meshtrace.errors import UsageError
from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.layout import Layout
from meshtrace.tracing.plans import Plan
from meshtrace.tracing.results import RankResult

RankChoice = Literal["auto", "all"] | Iterable[int]
MAX_AUTO_RANKS = 32
#: Up to this size every rank's values go into a collective, so that its result is exact.
_SMALL_WORLD = 4
#: A result is made from at most so many ranks, unless all run at once anyway.
_MAX_CONTRIBUTORS = 64
#: The peers of their transfers are traced anyway, or are all alike.
_SYMMETRIC = ("pipelining", "context_parallel")


@dataclass(frozen=True, slots=True)
class RanksSampled(Problem):
    traced: int
    #: The axes along which the code asked for its position, and the first line that did.
    axes: tuple[str, ...]
    source: str | None
    is_job: bool

    code = "ranks-sampled"

    def finding(self) -> Finding:
        axes = ", ".join(self.axes)
        why = f"asks for its position along {axes}" if axes else "has uneven shards or groups"
        subject, smaller = ("the program", "a smaller --mesh")
        if self.is_job:
            subject, why, smaller = (
                "the job",
                "has many kinds of rank",
                "fewer ranks in the command",
            )
        message = (
            f"{subject} {why}, so more ranks could differ than the {self.traced} that were traced"
            f"\n  Use --ranks all, a list of ranks, or {smaller}."
        )
        return Finding.of(self.code, message, source=self.source)


class Chooser:
    def __init__(self, plan: Plan, choice: RankChoice) -> None:
        world, self._is_auto = plan.launch.world_size, choice == "auto"
        self._is_job = plan.steps is not None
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
        self._is_full = False
        self._axes: tuple[str, ...] = ()
        self._source: str | None = None

    def admit(self, ranks: Iterable[int]) -> list[int]:
        """Choose these ranks too, and return those for which there is room."""
        admitted = []
        for rank in ranks:
            if rank in self.chosen or len(self.chosen) < self._most:
                self.chosen[rank] = None
                admitted.append(rank)
            else:
                self._is_full = True
        return admitted

    def more(self, results: Mapping[int, RankResult]) -> list[int]:
        """Return the ranks to trace next, given the results of all that were chosen so far."""
        if not self._is_auto:
            return []
        first, hints = results[min(results)], [result.hints for result in results.values()]
        self._axes = tuple(a for a in first.mesh if any(a in each.axes_read for each in hints))
        self._source = next(filter(None, (each.rank_read for each in hints)), None)
        self.admit(_along(self._axes, Layout(first.mesh, first.mesh_ranks)))
        self.admit(rank for each in hints for rank in each.other_ranks)
        self.admit(_peers_of_transfers(results))
        for members in sorted(set(first.hints.groups_to_compare), key=len):
            if len(members) > 1 and len(self.chosen.keys() & set(members)) < 2:
                self.admit([max(rank for rank in members if rank != min(results))])
        return [rank for rank in self.chosen if rank not in results]

    def is_shown(self, rank: int) -> bool:
        """Return whether a rank goes into the trace.

        With a list of ranks, any other rank ran only to send what those needed.
        """
        return self._is_auto or rank in self._first

    def problems(self) -> list[RanksSampled]:
        sampled = RanksSampled(len(self.chosen), self._axes, self._source, is_job=self._is_job)
        return [sampled] if self._is_full and self._is_auto else []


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
        kind = tuple((call.kind, call.source, call.inputs) for call in result.collectives)
        if kind in seen:
            continue
        seen.add(kind)
        layout = Layout(result.mesh, result.mesh_ranks)
        for call in result.collectives:
            if call.peer is not None and not (call.cause and call.cause.by in _SYMMETRIC):
                yield layout.members(call, rank)[call.peer]
