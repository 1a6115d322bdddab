"""Holding a golden against the steps of a real job, of which profiles tell only a part."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher

import msgspec

from meshtrace.graph_checks.goldens.changes import find_changes
from meshtrace.graph_checks.goldens.golden_format import Golden, Section
from meshtrace.graph_checks.goldens.problems import MeshChanged, ScheduleChanged
from meshtrace.ir import Collective, Trace
from meshtrace.ir.finding import Problem
from meshtrace.ir.layout import Layout
from meshtrace.ir.notation import by_step
from meshtrace.ir.profiles import as_in, is_rotation, outline_of

Calls = tuple[Collective, ...]


def compare_with_profiles(
    golden: Golden, order: Sequence[int] | None, real: Trace, *, is_real_new: bool
) -> Iterator[Problem]:
    """Yield a problem for each real step that is none of the golden's steps.

    ``order`` lists the rank at each place of the golden's mesh, if they are not in order.
    """
    if math.prod(golden.mesh.values()) != real.world_size:
        yield MeshChanged(*(golden.mesh, real.mesh)[:: 1 if is_real_new else -1])
        return
    layout, found = Layout(golden.mesh, order), defaultdict[tuple[Calls, Calls], set[int]](set)
    for schedule in real.schedules:
        steps = [schedule.of_step(n) for n in range(1, (schedule.steps or 0) + 1)]
        for rank in schedule.ranks:
            own = [each for each in golden.sections if rank in (each.ranks or (rank,))]
            known = [step for each in own or golden.sections for step in _steps_of(each)]
            outlines = [[outline_of(call, layout, rank) for call in step] for step in known]
            for step in steps:
                seen = [outline_of(call, Layout(real.mesh), rank) for call in step]
                if not any(is_rotation(each, as_in(each, seen)) for each in outlines):
                    likeness = [len(set(each) ^ set(seen)) for each in outlines]
                    index = likeness.index(min(likeness))
                    pair = _sides(known[index], outlines[index], step, as_in(outlines[index], seen))
                    found[pair].add(rank)
    for pair, ranks in found.items():
        was, now = pair if is_real_new else pair[::-1]
        facts = (find_changes(was, now), was, now, golden.mesh, golden.mesh)
        yield ScheduleChanged(
            *facts, tuple(sorted(ranks)), len(ranks) < len(real.traced_ranks), None
        )


def _steps_of(section: Section) -> list[Sequence[Collective]]:
    """Return a section's steps, the last one first."""
    if not section.steps:
        return [section.collectives]
    return list(by_step(section.collectives, section.steps)[section.steps : 0 : -1])


def _sides(
    ours: Sequence[Collective],
    outlines: Sequence[tuple[Hashable, ...]],
    real: Sequence[Collective],
    seen: Sequence[tuple[Hashable, ...]],
) -> tuple[Calls, Calls]:
    """Return both steps, with the golden's own call for each real one that equals it."""
    # What a loop runs before its forward is, in a trace, the end of the step before.
    turn = next(
        (n for n in range(min(len(seen), len(ours)), 0, -1) if _moves(outlines, seen, n)), 0
    )
    real, seen = (*real[turn:], *real[:turn]), (*seen[turn:], *seen[:turn])
    was = [msgspec.structs.replace(each, wait=0, step=1) for each in ours]
    groups = {outline[1]: call for outline, call in zip(outlines, was, strict=True)}
    now = []
    for call, outline in zip(real, seen, strict=True):
        like = groups.get(outline[1], msgspec.structs.replace(call, axes=(), ranks=outline[1]))
        group = {name: getattr(like, name) for name in ("axes", "ranks", "layout")}
        now.append(msgspec.structs.replace(call, step=1, **group))
    for a, b, size in SequenceMatcher(None, outlines, seen, autojunk=False).get_matching_blocks():
        now[b : b + size] = was[a : a + size]
    return tuple(was), tuple(now)


def _moves(ours: Sequence[Hashable], seen: Sequence[Hashable], count: int) -> bool:
    """Return whether so many calls that start the real step are those that end ours."""
    return ours[0] != seen[0] and count < len(seen) and [*ours[-count:]] == [*seen[:count]]
