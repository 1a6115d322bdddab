"""Compare two goldens, and say what differs in words that a reviewer can act on."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from meshtrace.graph_checks.changes import Change, find_changes
from meshtrace.graph_checks.golden_format import Golden, Section
from meshtrace.ir import Collective, Finding
from meshtrace.ir.cost import bytes_by_group, format_bytes
from meshtrace.ir.notation import (
    format_call,
    format_mesh,
    format_origin,
    name_ranks,
    plural,
)

_MAX_SHOWN = 40
_PAST_TENSE = {"moved": "moved to another axis"}


def compare(old: Golden, new: Golden) -> list[Finding]:
    """One ``golden-changed`` finding for each schedule that differs."""
    findings = []
    if list(old.mesh.items()) != list(new.mesh.items()):
        message = f"the mesh changed from {format_mesh(old.mesh)} to {format_mesh(new.mesh)}"
        findings.append(Finding.of("golden-changed", message))
    several = len(old.sections) > 1 or len(new.sections) > 1
    for before, after, ranks in _pair_sections(old.sections, new.sections):
        if after is None:
            message = (
                f"the old schedule of {name_ranks(ranks)} was not compared: none was traced\n"
                f"  To compare it, add rank {ranks[0]} to --ranks. An update would drop it."
            )
            findings.append(Finding.of("golden-changed", message, ranks=ranks))
        elif changes := find_changes(before.collectives, after.collectives):
            sides = (before.collectives, after.collectives)
            totals = _totals(changes) + _byte_change(sides[0], old.mesh, sides[1], new.mesh)
            lines = [f"on {name_ranks(ranks)}, {totals}" if several and ranks else totals]
            for change in changes[:_MAX_SHOWN]:
                lines += _describe(change, *sides)
            if len(changes) > _MAX_SHOWN:
                lines.append(f"  and {plural(len(changes) - _MAX_SHOWN, 'more change')}")
            sources = (_calls(change, *sides)[0].source for change in changes)
            source = next(filter(None, sources), None)
            findings.append(
                Finding.of("golden-changed", "\n".join(lines), ranks=ranks, source=source)
            )
    return findings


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
    if any(tensor.numel is None for call in (*old, *new) for tensor in call.inputs):
        parts.append("not counting sizes that depend on data")
    return ", " + ", ".join(parts or ["the same bytes a step"])


def _calls(
    change: Change, old: Sequence[Collective], new: Sequence[Collective]
) -> list[Collective]:
    """The calls that a change is about: the new ones, unless they were removed."""
    return [old[i or 0] if j is None else new[j] for i, j in change.places]


def _describe(change: Change, old: Sequence[Collective], new: Sequence[Collective]) -> list[str]:
    calls = _calls(change, old, new)
    i, j = change.places[0]
    notes = [f"times {len(calls):,}"] if len(calls) > 1 else []
    if i is None or j is None:
        lines = [f"{'+' if i is None else '-'} {calls[0]}"]
    elif change.verb == "reordered":
        place = f"after {format_call(new[j - 1])}" if j else "first"
        lines = [f"~ {calls[0]}"]
        notes.insert(0, f"reordered: was number {i + 1}, is number {j + 1}, {place}")
    else:
        lines = [f"- {old[i]}", f"+ {new[j]}"]
        notes.insert(0, _PAST_TENSE.get(change.verb, change.verb))
    if notes:
        lines[-1] += f"  ({', '.join(notes)})"
    if origin := format_origin(calls):
        lines.append(f"  {origin}")
    return [f"  {'' if n else calls[0].phase:<10}{line}" for n, line in enumerate(lines)]
