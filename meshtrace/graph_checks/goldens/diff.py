"""Compare two goldens."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from meshtrace.graph_checks.goldens.changes import find_changes
from meshtrace.graph_checks.goldens.golden_format import Golden, Section
from meshtrace.graph_checks.goldens.old_formats import comparable
from meshtrace.graph_checks.goldens.problems import MeshChanged, RanksNotTraced, ScheduleChanged
from meshtrace.graph_checks.goldens.unnamed_groups import by_members
from meshtrace.ir import Collective
from meshtrace.ir.finding import Problem
from meshtrace.ir.layout import WORLD_AXIS
from meshtrace.ir.notation import by_step, name_steps

Calls = Sequence[Collective]


def compare(old: Golden, new: Golden) -> list[Problem]:
    """Return a problem for each way in which the new golden communicates otherwise."""
    world, is_a_job = math.prod(new.mesh.values()), all(s.steps is not None for s in new.sections)
    may_have_gained_names = is_a_job and old.mesh == {WORLD_AXIS: world}
    problems = _compare(old, new)
    if problems and may_have_gained_names and not _compare(old, by_members(new, world)):
        return []
    return problems


def _compare(old: Golden, new: Golden) -> list[Problem]:
    old, new = comparable(old, new)
    problems: list[Problem] = []
    if list(old.mesh.items()) != list(new.mesh.items()):
        problems.append(MeshChanged(old.mesh, new.mesh))
    differ = len(old.sections) > 1 or len(new.sections) > 1
    for before, after, ranks in _pair_sections(old.sections, new.sections):
        if after is None:
            problems.append(RanksNotTraced(ranks))
            continue
        found = []
        for steps, was, now in _pair_steps(before, after):
            if changes := find_changes(was, now):
                facts = (changes, was, now, old.mesh, new.mesh, ranks, differ)
                found.append((steps, ScheduleChanged(*facts, backends=(old.backend, new.backend))))
        problems += _named(found, max(before.steps or 0, after.steps or 0))
    return problems


def _named(found: Sequence[tuple[range | None, ScheduleChanged]], last: int) -> Iterator[Problem]:
    """Name each problem's steps. Neighbouring steps with the same change make one problem."""
    runs: list[tuple[range, ScheduleChanged]] = []
    for steps, problem in found:
        if steps is None:
            yield problem
            continue
        follows = runs and runs[-1][0].start > 0 and runs[-1][0].stop == steps.start <= last
        if follows and runs[-1][1].finding() == problem.finding():
            steps = range(runs.pop()[0].start, steps.stop)
        runs.append((steps, problem))
    for steps, problem in runs:
        yield dataclasses.replace(problem, steps=name_steps(steps[0], steps[-1], last))


def _pair_steps(old: Section, new: Section) -> Iterator[tuple[range | None, Calls, Calls]]:
    """Pair a job's steps by number. The side with fewer is taken to go on as in its last one."""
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
        yield range(first, first + len(others) + 1), parts[0][first], parts[1][first]


def _last_step(section: Section) -> Calls:
    """Return the last step's calls, to hold a job against a program or a recorded step."""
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
