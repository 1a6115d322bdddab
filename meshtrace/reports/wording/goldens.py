"""``golden-changed`` and ``golden-missing``, in words that a reviewer can act on."""

from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec

from meshtrace.graph_checks.goldens.changes import Change, common_factor
from meshtrace.graph_checks.goldens.diff import (
    MeshChanged,
    OnlyOnOneSide,
    RanksNotTraced,
    ScheduleChanged,
)
from meshtrace.graph_checks.goldens.graph_goldens import GraphChanged
from meshtrace.graph_checks.goldens.store import GoldenMissing
from meshtrace.ir import Collective, Finding
from meshtrace.ir.collective import format_call, format_in_full
from meshtrace.ir.cost import bytes_by_group, format_bytes
from meshtrace.ir.finding import Problem
from meshtrace.ir.notation import format_origin
from meshtrace.ir.words import format_mesh, name_ranks, one_line, plural
from meshtrace.reports.wording.base import word

_MAX_CHANGES = 40
_MAX_GRAPH_LINES = 60
_PAST_TENSE = {"moved": "moved to another axis", "wait moved": "waited for at another point"}


def with_way_to_accept(problems: Sequence[Problem], command: str) -> list[Finding]:
    """The findings, with the command that would update the goldens after the last of each kind."""
    changed = [word(each) for each in problems if not isinstance(each, GoldenMissing)]
    missing = [word(each) for each in problems if isinstance(each, GoldenMissing)]
    for findings, lead in ((changed, "If this is intended"), (missing, "To create it")):
        if findings:
            message = f"{findings[-1].message}\n{lead}: {command}"
            findings[-1] = msgspec.structs.replace(findings[-1], message=message)
    return changed + missing


@word.register
def golden_missing(problem: GoldenMissing) -> Finding:
    return Finding.of("golden-missing", f"there is no golden at {problem.path}")


@word.register
def only_on_one_side(problem: OnlyOnOneSide) -> Finding:
    return Finding.of("golden-changed", f"the program is only in {problem.file}")


@word.register
def mesh_changed(problem: MeshChanged) -> Finding:
    message = f"the mesh changed from {format_mesh(problem.old)} to {format_mesh(problem.new)}"
    return Finding.of("golden-changed", message)


@word.register
def ranks_not_traced(problem: RanksNotTraced) -> Finding:
    message = (
        f"the old schedule of {name_ranks(problem.ranks)} was not compared: none was traced\n"
        f"  To compare it, add rank {problem.ranks[0]} to --ranks. An update would drop it."
    )
    return Finding.of("golden-changed", message, ranks=problem.ranks)


@word.register
def graph_changed(problem: GraphChanged) -> Finding:
    shown = problem.edits[:_MAX_GRAPH_LINES]
    lines = [f"the {problem.kind} graph changed"]
    lines += (f"  {'+' if is_new else '-'} {one_line(text)}" for is_new, text in shown)
    if more := len(problem.edits) - len(shown):
        lines.append(f"  and {more:,} more lines")
    old, new = problem.old_torch, problem.new_torch
    if old and new and old != new:
        lines.append(f"  The old one is from torch {old}, the new one from {new}.")
    return Finding.of("golden-changed", "\n".join(lines))


@word.register
def schedule_changed(problem: ScheduleChanged) -> Finding:
    changes, ranks, sides = problem.changes, problem.ranks, (problem.old, problem.new)
    factor = common_factor(changes, *sides)
    scaled = f", all by a factor of {float(factor):.4g}" if factor else ""
    totals = (
        _totals(changes)
        + scaled
        + _byte_change(sides[0], problem.old_mesh, sides[1], problem.new_mesh)
    )
    if problem.steps:
        totals = f"{problem.steps}: {totals}"
        totals = totals if problem.steps.startswith("step") else totals.replace(" a step", "")
    lines = [f"on {name_ranks(ranks)}, {totals}" if problem.ranks_differ and ranks else totals]
    if factor:
        return Finding.of("golden-changed", lines[0], ranks=ranks)
    for change in changes[:_MAX_CHANGES]:
        lines += _describe(change, *sides)
    if len(changes) > _MAX_CHANGES:
        lines.append(f"  and {plural(len(changes) - _MAX_CHANGES, 'more change')}")
    source = next(filter(None, (_calls(change, *sides)[0].source for change in changes)), None)
    return Finding.of("golden-changed", "\n".join(lines), ranks=ranks, source=source)


def _totals(changes: Sequence[Change]) -> str:
    counts: Counter[str] = Counter()
    for change in changes:
        counts[_PAST_TENSE.get(change.verb, change.verb)] += len(change.places)
    return ", ".join(
        f"{count:,} {verb}" if position else f"{plural(count, 'collective')} {verb}"
        for position, (verb, count) in enumerate(counts.items())
    )


def _byte_change(
    old: Sequence[Collective],
    old_mesh: Mapping[str, int],
    new: Sequence[Collective],
    new_mesh: Mapping[str, int],
) -> str:
    change = bytes_by_group(new, new_mesh)
    change.subtract(bytes_by_group(old, old_mesh))
    parts = [
        f"{format_bytes(count, signed=True)} a step over {group}"
        for group, count in change.items()
        if count
    ]
    if any(tensor.numel is None for call in {*old, *new} for tensor in call.inputs):
        parts.append("not counting sizes that depend on data")
    return ", " + ", ".join(parts or ["the same bytes a step"])


def _calls(
    change: Change, old: Sequence[Collective], new: Sequence[Collective]
) -> list[Collective]:
    """The calls that a change is about: the new ones, unless they were removed."""
    return [old[i or 0] if j is None else new[j] for i, j in change.places]


def _waited(calls: Sequence[Collective], index: int) -> str:
    if (wait := calls[index].wait) is None:
        return "never waited for"
    if not (later := calls[index + 1 : index + 1 + wait]):
        return "waited for before the next call"
    return f"waited for {plural(len(later), 'call')} later, after {format_call(later[-1])}"


def _describe(change: Change, old: Sequence[Collective], new: Sequence[Collective]) -> list[str]:
    calls = _calls(change, old, new)
    i, j = change.places[0]
    notes = [f"times {len(calls):,}"] if len(calls) > 1 else []
    if i is None or j is None:
        lines = [f"{'+' if i is None else '-'} {format_in_full(calls[0])}"]
    elif change.verb == "wait moved":
        lines = [f"~ {format_in_full(calls[0])}"]
        notes.insert(0, f"it was {_waited(old, i)}, and is {_waited(new, j)}")
    elif change.verb == "reordered":
        place = f"after {format_call(new[j - 1])}" if j else "first"
        lines = [f"~ {format_in_full(calls[0])}"]
        notes.insert(0, f"reordered: was number {i + 1}, is number {j + 1}, {place}")
    else:
        lines = [f"- {format_in_full(old[i])}", f"+ {format_in_full(new[j])}"]
        notes.insert(0, _PAST_TENSE.get(change.verb, change.verb))
    if notes:
        lines[-1] += f"  ({', '.join(notes)})"
    if origin := format_origin(calls):
        lines.append(f"  {origin}")
    return [f"  {'' if n else calls[0].phase:<10}{line}" for n, line in enumerate(lines)]
