"""A trace in a screenful: the bytes, the steady step if it is short, and how the rest differs."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from meshtrace.ir import Collective, Finding, Schedule, Trace
from meshtrace.ir.collective import format_group
from meshtrace.ir.notation import by_step, explain_schedule, format_schedule, name_steps
from meshtrace.ir.words import name_ranks, one_line, plural
from meshtrace.reports.text import cost_lines, errors_first, wrapped

#: For a trace without findings, with its verdict and its notes.
MAX_LINES = 60
_MAX_DIFFERENCES, _MAX_CHANGES, _MAX_ROWS, _MAX_MODULES = 4, 3, 12, 4
_MAX_WARNINGS_OF_A_CODE = 3
FULL = "--full shows every step and rank, with each collective's line and cause."


def brief_lines(trace: Trace, width: int, room: int) -> list[str]:
    if not trace.schedules:
        return []
    first = trace.schedules[0]
    costs = list(wrapped(cost_lines(first, trace, _MAX_ROWS, _MAX_MODULES), width))
    other_steps = list(_other_steps(first))
    others = list(wrapped([*other_steps, *_other_ranks(first, trace.schedules[1:])], width))
    steady, step = first.of_step(), list[str]()
    title = [] if first.steps is None else [f"step {first.steps}"]
    is_whole = not steady
    for write in (explain_schedule, format_schedule) if steady else ():
        lines = list(
            wrapped([*title, *(f"{'  ' * len(title)}{each}" for each in write(steady))], width)
        )
        if len(costs) + len(lines) + len(others) + 5 <= room:
            step, is_whole = lines, write is explain_schedule
            break
    has_more = not is_whole or len(trace.schedules) > 1 or bool(other_steps)
    parts = (costs, step, others, list(wrapped([FULL], width)) if has_more else [])
    return [line for part in parts if part for line in ("", *part)]


def _counts(calls: Iterable[Collective]) -> Counter[str]:
    return Counter(f"{call.kind} {format_group(call)}" for call in calls)


def _meaning(calls: Sequence[Collective]) -> list[object]:
    return [call.signature for call in calls]


def _difference(base: Sequence[Collective], other: Sequence[Collective]) -> str:
    counts = _counts(other)
    counts.subtract(_counts(base))
    changes = [f"{count:+,} {what}" for what, count in counts.items() if count]
    if changes:
        more = len(changes) - _MAX_CHANGES
        return ", ".join(changes[:_MAX_CHANGES]) + (f" and {more} more" if more > 0 else "")
    if _meaning(base) == _meaning(other):
        return "the same collectives in that step"
    is_reordered = Counter(_meaning(base)) == Counter(_meaning(other))
    return "another order" if is_reordered else "the same kinds, with other sizes or peers"


def _kinds_of_step(schedule: Schedule) -> list[tuple[str, str]]:
    """Return the name of each run of steps that is unlike the steady one, and how it differs."""
    if not (steps := schedule.steps):
        return []
    parts, steady, found = by_step(schedule.collectives, steps), schedule.of_step(), []

    def text(number: int) -> tuple[bool, str]:
        if 0 < number <= steps:
            is_alike = _meaning(parts[number]) == _meaning(steady)
            return True, "" if is_alike else _difference(steady, parts[number])
        return False, _difference((), parts[number]).replace("+", "") if parts[number] else ""

    for (_, words), run in itertools.groupby(range(steps + 2), text):
        numbers = list(run)
        found += [(name_steps(numbers[0], numbers[-1], steps), words)] if words else []
    return found


def _listed(title: str, rows: Sequence[tuple[str, str]]) -> Iterator[str]:
    yield from [title] if rows else []
    yield from (one_line(f"  {name}: {words}") for name, words in rows[:_MAX_DIFFERENCES])
    if len(rows) > _MAX_DIFFERENCES:
        yield f"  and {plural(len(rows) - _MAX_DIFFERENCES, 'more kind')}"


def _other_steps(schedule: Schedule) -> Iterator[str]:
    return _listed(f"besides step {schedule.steps}", _kinds_of_step(schedule))


def _other_ranks(first: Schedule, others: Sequence[Schedule]) -> Iterator[str]:
    ranks: dict[str, list[int]] = defaultdict(list)
    for each in others:
        ranks[_difference(first.of_step(), each.of_step())] += each.ranks
    rows = [(_short(sorted(own)), words) for words, own in ranks.items()]
    return _listed(f"other ranks, against {_short(first.ranks)}", rows)


def _short(ranks: Sequence[int]) -> str:
    text = name_ranks(ranks)
    return text if len(text) <= 30 else f"rank {ranks[0]} and {len(ranks) - 1} more"


def folded(findings: Sequence[Finding]) -> Iterator[tuple[Finding, list[Finding]]]:
    """Yield each finding that is to be shown, errors first, with those that it stands for.

    Findings of one code have one cause if they are at one line, or if they say the same.
    """
    groups: list[list[Finding]] = []
    for each in errors_first(findings):
        alike = [g for g in groups if (g[0].code, g[0].severity) == (each.code, each.severity)]
        same = (g for g in alike if each.source and _have_one_cause(g[0], each))
        is_enough = each.severity == "warning" and len(alike) == _MAX_WARNINGS_OF_A_CODE
        if (group := next(same, alike[-1] if is_enough else None)) is None:
            groups.append(group := [])
        group.append(each)
    return ((first, rest) for first, *rest in groups)


def _have_one_cause(one: Finding, other: Finding) -> bool:
    if one.code in ("budget", "golden-changed", "wrong-resume", "wrong-value", "wrong-gradient"):
        return False  # Each of these names something else that is wrong.
    return one.source == other.source or one.message == other.message


def folded_line(rest: Sequence[Finding]) -> str:
    lines = list(dict.fromkeys(each.source for each in rest if each.source))
    at = f", at {', '.join(lines[:_MAX_CHANGES])}{' and elsewhere' * (len(lines) > _MAX_CHANGES)}"
    return one_line(f"  and {len(rest):,} more like it{at if lines else ''}; --full shows all")
