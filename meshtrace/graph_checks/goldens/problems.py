"""``golden-changed`` and ``golden-missing``, in words that a reviewer can act on."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from meshtrace.graph_checks.goldens.changes import Change, common_factor
from meshtrace.ir import Collective, Finding
from meshtrace.ir.collective import Member, format_call, format_in_full
from meshtrace.ir.cost import bytes_by_group, format_bytes
from meshtrace.ir.finding import Problem
from meshtrace.ir.notation import format_members, format_origin
from meshtrace.ir.words import format_mesh, name_ranks, one_line, plural

_MAX_CHANGES = 40
_MAX_GRAPH_LINES = 60
_BUCKETING = ("bucketed", "unbucketed")
_Place = tuple[int | None, int | None]
_PAST_TENSE = {"moved": "moved to another axis", "wait moved": "waited for at another point"}


def with_way_to_accept(problems: Sequence[Problem], command: str) -> list[Finding]:
    """Return the findings, with the command that would update the goldens after the last of each
    kind.
    """
    changed = [each.finding() for each in problems if not isinstance(each, GoldenMissing)]
    missing = [each.finding() for each in problems if isinstance(each, GoldenMissing)]
    for findings, lead in ((changed, "If this is intended"), (missing, "To create it")):
        if findings:
            message = f"{findings[-1].message}\n{lead}: {command}"
            findings[-1] = msgspec.structs.replace(findings[-1], message=message)
    return changed + missing


@dataclass(frozen=True, slots=True)
class GoldenMissing(Problem):
    path: Path

    code = "golden-missing"

    def finding(self) -> Finding:
        return Finding.of(self.code, f"there is no golden at {self.path}")


@dataclass(frozen=True, slots=True)
class OnlyOnOneSide(Problem):
    """A program that only one of two saved traces has."""

    file: str

    code = "golden-changed"

    def finding(self) -> Finding:
        return Finding.of(self.code, f"the program is only in {self.file}")


@dataclass(frozen=True, slots=True)
class MeshChanged(Problem):
    old: Mapping[str, int]
    new: Mapping[str, int]

    code = "golden-changed"

    def finding(self) -> Finding:
        message = f"the mesh changed from {format_mesh(self.old)} to {format_mesh(self.new)}"
        return Finding.of(self.code, message)


@dataclass(frozen=True, slots=True)
class RanksNotTraced(Problem):
    """The old side has a schedule of their own for these ranks, and the new side lacks them."""

    ranks: tuple[int, ...]

    code = "golden-changed"

    def finding(self) -> Finding:
        message = (
            f"the old schedule of {name_ranks(self.ranks)} was not compared: none was traced\n"
            f"  To compare it, add rank {self.ranks[0]} to --ranks. An update would drop it."
        )
        return Finding.of(self.code, message, ranks=self.ranks)


@dataclass(frozen=True, slots=True)
class GraphChanged(Problem):
    kind: str
    #: The statements that differ, each with whether it is the new side's.
    edits: list[tuple[bool, str]]
    old_torch: str | None
    new_torch: str | None

    code = "golden-changed"

    def finding(self) -> Finding:
        shown = self.edits[:_MAX_GRAPH_LINES]
        lines = [f"the {self.kind} graph changed"]
        lines += (f"  {'+' if is_new else '-'} {one_line(text)}" for is_new, text in shown)
        if more := len(self.edits) - len(shown):
            lines.append(f"  and {more:,} more lines")
        old, new = self.old_torch, self.new_torch
        if old and new and old != new:
            lines.append(f"  The old one is from torch {old}, the new one from {new}.")
        return Finding.of(self.code, "\n".join(lines))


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

    code = "golden-changed"

    def finding(self) -> Finding:
        changes, ranks, sides = self.changes, self.ranks, (self.old, self.new)
        factor = common_factor(changes, *sides)
        scaled = f", all by a factor of {float(factor):.4g}" if factor else ""
        totals = (
            _totals(changes, *sides)
            + scaled
            + _byte_change(sides[0], self.old_mesh, sides[1], self.new_mesh)
        )
        if self.steps:
            totals = f"{self.steps}: {totals}"
            totals = totals if self.steps.startswith("step") else totals.replace(" a step", "")
        lines = [f"on {name_ranks(ranks)}, {totals}" if self.ranks_differ and ranks else totals]
        if factor:
            return Finding.of(self.code, lines[0], ranks=ranks)
        for change in changes[:_MAX_CHANGES]:
            lines += _describe(change, *sides)
        if len(changes) > _MAX_CHANGES:
            lines.append(f"  and {plural(len(changes) - _MAX_CHANGES, 'more change')}")
        if None not in self.backends and len(set(self.backends)) > 1:
            lines.append(
                "  The old schedule is that of {}, the new one that of {}.".format(*self.backends)
            )
        source = next(filter(None, (_calls(change, *sides)[0].source for change in changes)), None)
        return Finding.of(self.code, "\n".join(lines), ranks=ranks, source=source)


def _totals(changes: Sequence[Change], old: Sequence[Collective], new: Sequence[Collective]) -> str:
    counts: Counter[str] = Counter()
    bucketing: dict[tuple[str, str], list[_Place]] = defaultdict(list)
    for change in changes:
        if change.verb in _BUCKETING:
            bucketing[change.verb, _calls(change, old, new)[0].kind] += change.places
        else:
            counts[_PAST_TENSE.get(change.verb, change.verb)] += len(change.places)
    others = (
        f"{count:,} {verb}" if position else f"{plural(count, 'collective')} {verb}"
        for position, (verb, count) in enumerate(counts.items())
    )
    return ", ".join([*(_became(*key, places) for key, places in bucketing.items()), *others])


def _became(verb: str, kind: str, places: Sequence[_Place]) -> str:
    nouns = (kind, "bucket") if verb == "bucketed" else ("bucket", kind)
    counts = (len(set(side)) for side in zip(*places, strict=True))
    return " became ".join(map(plural, counts, nouns))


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
    """Return the calls that a change is about: the new ones, unless they were removed."""
    return [old[i or 0] if j is None else new[j] for i, j in change.places]


def _waited(calls: Sequence[Collective], index: int) -> str:
    if (wait := calls[index].wait) is None:
        return "never waited for"
    if not (later := calls[index + 1 : index + 1 + wait]):
        return "waited for before the next call"
    return f"waited for {plural(len(later), 'call')} later, after {format_call(later[-1])}"


def _describe_bucket(
    change: Change, old: Sequence[Collective], new: Sequence[Collective]
) -> list[str]:
    """Return the lines for calls that became a bucket, or the reverse.

    The members are those of the other side, which has their lines unless it is a golden.
    """
    is_new = change.verb == "bucketed"
    joined, apart = (new, old) if is_new else (old, new)
    held: dict[int, list[Member]] = defaultdict(list)
    for i, j in change.places:
        call = apart[(i if is_new else j) or 0]
        member = Member(
            call.inputs, call.outputs, call.module, call.source, call.cause, call.library
        )
        held[(j if is_new else i) or 0].append(member)
    buckets = [
        msgspec.structs.replace(joined[at], members=joined[at].members or tuple(members))
        for at, members in held.items()
    ]
    times = f"  (times {len(buckets):,})" * (len(buckets) > 1)
    first = f"{buckets[0].phase:<10}{'+' if is_new else '-'} {format_in_full(buckets[0])}{times}"
    return [f"  {first}", *(f"{'':<14}{line}" for line in format_members(buckets)[:_MAX_CHANGES])]


def _describe(change: Change, old: Sequence[Collective], new: Sequence[Collective]) -> list[str]:
    if change.verb in _BUCKETING:
        return _describe_bucket(change, old, new)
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
