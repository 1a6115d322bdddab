"""Compare two goldens."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from meshtrace.graph_checks.goldens.changes import Change, find_changes
from meshtrace.graph_checks.goldens.golden_format import Golden, Section
from meshtrace.ir import Collective
from meshtrace.ir.finding import Problem
from meshtrace.ir.notation import by_step, name_steps

Calls = Sequence[Collective]


@dataclass(frozen=True, slots=True)
class MeshChanged(Problem):
    old: Mapping[str, int]
    new: Mapping[str, int]


@dataclass(frozen=True, slots=True)
class RanksNotTraced(Problem):
    """The old side has a schedule of their own for these ranks, and the new side lacks them."""

    ranks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class OnlyOnOneSide(Problem):
    """A program that only one of two saved traces has."""

    file: str


@dataclass(frozen=True, slots=True)
class ScheduleChanged(Problem):
    changes: Sequence[Change]
    old: Sequence[Collective]
    new: Sequence[Collective]
    old_mesh: Mapping[str, int]
    new_mesh: Mapping[str, int]
    ranks: tuple[int, ...]
    #: Whether other ranks have another schedule, on either side.
    ranks_differ: bool
    #: In a job, the steps that changed in this way, as a golden names them.
    steps: str | None = None
    backends: tuple[str | None, str | None] = (None, None)


def compare(old: Golden, new: Golden) -> list[Problem]:
    """The two are compared on the facts that both of their formats hold."""
    old, new = old.in_format(new.format), new.in_format(old.format)
    problems: list[Problem] = []
    if list(old.mesh.items()) != list(new.mesh.items()):
        problems.append(MeshChanged(old.mesh, new.mesh))
    differ = len(old.sections) > 1 or len(new.sections) > 1
    for before, after, ranks in _pair_sections(old.sections, new.sections):
        if after is None:
            problems.append(RanksNotTraced(ranks))
            continue
        for steps, was, now in _pair_steps(before, after):
            if changes := find_changes(was, now):
                facts = (changes, was, now, old.mesh, new.mesh, ranks, differ, steps)
                problems.append(ScheduleChanged(*facts, backends=(old.backend, new.backend)))
    return problems


def _pair_steps(old: Section, new: Section) -> Iterator[tuple[str | None, Calls, Calls]]:
    """A job's steps by number. The side with fewer is taken to go on as in its last one."""
    if old.steps is None or new.steps is None:
        yield None, _last_step(old), _last_step(new)
        return
    steps, parts = max(old.steps, new.steps), []
    for side, taken in ((old, old.steps), (new, new.steps)):
        *whole, rest = by_step(side.collectives, taken)
        parts.append([*whole, *[whole[-1] if taken else []] * (steps - taken), rest])

    def meaning(step: int) -> object:
        sides = [[(call.signature, call.wait) for call in side[step]] for side in parts]
        return 0 < step <= steps or (step,), sides

    for _, run in itertools.groupby(range(steps + 2), meaning):
        first, *others = run
        yield name_steps(first, max([first, *others]), steps), parts[0][first], parts[1][first]


def _last_step(section: Section) -> Calls:
    """So that a job can be held against a program, or against a recorded step."""
    calls = section.collectives
    return calls if section.steps is None else by_step(calls, section.steps)[section.steps]


def _pair_sections(
    old: Sequence[Section], new: Sequence[Section]
) -> Iterator[tuple[Section, Section | None, tuple[int, ...]]]:
    """Pair by rank. A rank that only one side lists needs an equal schedule on the other."""

    def signatures(section: Section) -> list[object]:
        return [call.signature for call in section.collectives]

    unvisited = dict(enumerate(old))
    for after in new:
        paired = False
        for index, before in enumerate(old):
            if before.ranks is None or after.ranks is None:
                shared = before.ranks or after.ranks or ()
            elif not (shared := tuple(sorted(set(before.ranks).intersection(after.ranks)))):
                continue
            paired = True
            unvisited.pop(index, None)
            yield before, after, shared
        if not paired:
            wanted = signatures(after)
            index = next((i for i, s in enumerate(old) if signatures(s) == wanted), 0)
            if signatures(old[index]) == wanted:
                unvisited.pop(index, None)
            yield old[index], after, after.ranks or ()
    for before in unvisited.values():
        yield before, None, before.ranks or ()
