"""How schedules, and the origins of their calls, are written, in goldens and in messages."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from meshtrace.ir.collective import (
    Cause,
    Collective,
    format_group,
    format_in_full,
    format_payload,
    unbucketed,
)
from meshtrace.ir.folding import Line, Repeat, fold, lines_of
from meshtrace.ir.modules import common_module, module_pattern
from meshtrace.ir.words import one_line


class WaitLine(NamedTuple):
    """The place in a golden at which a rank waits for a call that it started earlier."""

    phase: str
    #: Which of the pending calls it is, counting from the oldest.
    number: int
    step: int
    module: None = None


Item = TypeVar("Item", bound=Collective | WaitLine)


def format_cause(cause: Cause | None) -> str:
    if cause is None:
        return ""
    op = (cause.op or "").removesuffix(".default")
    change = f" {cause.change}" if cause.change else ""
    if cause.kind == "implicit":
        argument = f" for `{cause.argument}`" if cause.argument else ""
        text = f"{op} needs{change or ' all shards'}{argument}"
    elif cause.kind == "gradient":
        text = f"the backward of {op},{change}"
    elif cause.kind == "explicit":
        text = f"{op}{change}"
    else:
        text = f"called by {'the user' if cause.by == 'user' else cause.by}"
        text += f" in {op}" * bool(op) + f",{change}" * bool(change)
    return f"{text} ({cause.kind}{', recomputed' * cause.recomputed})"


def format_line(call: Collective) -> str | None:
    return f"{call.source} via {call.library}" if call.library else call.source


def format_origin(calls: Sequence[Collective], separator: str = ": ") -> str:
    """Return the line, module and cause of calls that come from one place in the model."""
    module = common_module(call.module for call in calls)
    where = " ".join(filter(None, [format_line(calls[0]), module and f"in {module}"]))
    return separator.join(map(one_line, filter(None, [where, format_cause(calls[0].cause)])))


def format_members(buckets: Sequence[Collective]) -> list[str]:
    """Return what the buckets of one place in the model hold.

    Members that are alike share a line.
    """
    places: dict[Hashable, list[Collective]] = defaultdict(list)
    for bucket in (each for each in buckets if each.members):
        for member in unbucketed(bucket):
            places[place_of(member)].append(member)
    first = buckets[0]
    is_sum = all(member.inputs == first.inputs for member in first.members)
    lines = (
        [f"{'one call in place' if is_sum else 'a bucket'} of {len(first.members)}:"]
        if places
        else []
    )
    for same in places.values():
        count = len(same) // len(buckets)
        lines.append(f"  {format_payload(same[0])}" + f"  (times {count})" * (count > 1))
        lines += [f"    {origin}"] if (origin := format_origin(same)) else []
    return lines


def place_of(call: Collective) -> Hashable:
    """Return a key that is equal for the calls which one place in the model makes, layer after
    layer.
    """
    return (call.signature, call.source, call.library, module_pattern(call.module), call.cause)


def _statement(item: Collective | WaitLine) -> str:
    if isinstance(item, WaitLine):
        return "wait" if item.number == 1 else f"wait {item.number}"
    if item.wait is None:
        return format_in_full(item, "unwaited")
    return format_in_full(item, "deferred" * bool(item.wait and not item.asynchronous))


def format_schedule(items: Sequence[Collective | WaitLine], *, comments: bool = True) -> list[str]:
    """Return the folded lines of a golden.

    A repeat starts where a layer does, if that is possible.
    """

    def meaning(item: Collective | WaitLine) -> Hashable:
        if isinstance(item, WaitLine):
            return item
        return item.signature, item.wait is None, item.asynchronous or bool(item.wait)

    def describe(same: Sequence[Collective | WaitLine]) -> list[str]:
        comment = one_line(common_module(item.module for item in same)) if comments else ""
        return [f"{_statement(same[0])}  # {comment}".rstrip() if comment else _statement(same[0])]

    folded = fold(items, lambda item: (meaning(item), module_pattern(item.module)), meaning)
    return _layout(folded, describe)


def explain_schedule(calls: Sequence[Collective]) -> list[str]:
    """Return a schedule's folded lines for a reader, with each collective's line and cause below
    it.
    """

    def describe(same: Sequence[Collective]) -> list[str]:
        origin = format_members(same) or format_origin(same, "\n").splitlines()
        return [format_in_full(same[0]), *(f"    {line}" for line in origin)]

    return _layout(fold(calls, place_of), describe)


def by_step(items: Sequence[Item], steps: int) -> list[list[Item]]:
    """Return the set-up, each step, and what a job ran of one more step that it did not finish."""
    parts: list[list[Item]] = [[] for _ in range(steps + 2)]
    for item in items:
        parts[min(item.step, steps + 1)].append(item)
    return parts


def name_steps(first: int, last: int, steps: int) -> str:
    if first == 0 or first > steps:
        return "afterwards" if first else "set-up"
    return f"step {first}" if first == last else f"steps {first}-{last}"


def write_steps(
    items: Sequence[Item], steps: int | None, write: Callable[[Sequence[Item]], list[str]]
) -> list[str]:
    """Return a job's steps under their names.

    Those that follow each other and read alike are one.
    """
    if steps is None:
        return write(items)
    parts = by_step(items, steps)
    texts = [write(part) for part in (parts if parts[-1] else parts[:-1])]
    texts[0] = [line.removeprefix("  ") for line in texts[0] if line != "forward"]
    lines: list[str] = []
    runs = itertools.groupby(range(len(texts)), lambda n: (0 < n <= steps, texts[n]))
    for (_, text), run in runs:
        numbers = list(run)
        lines += ["", name_steps(numbers[0], numbers[-1], steps), *(f"  {line}" for line in text)]
    return lines[1:]


def explain_steps(calls: Sequence[Collective], steps: int | None) -> list[str]:
    return write_steps(calls, steps, explain_schedule)


def _layout(
    folded: Sequence[Line[Item] | Repeat[Item]],
    describe: Callable[[Sequence[Item]], list[str]],
) -> list[str]:
    lines: list[str] = []
    phase: str | None = None

    def write(nodes: Sequence[Line[Item] | Repeat[Item]], indent: str) -> None:
        nonlocal phase
        for node in nodes:
            phases = {line.items[0].phase for line in lines_of([node])}
            if len(phases) == 1 and phase not in phases:
                (phase,) = phases
                lines.append(indent + phase)
            if isinstance(node, Line):
                lines.extend(f"{indent}  {line}" for line in describe(node.items))
            else:
                mixed = len(phases) > 1
                margin = indent if mixed else indent + "  "
                phase = None if mixed else phase
                lines.append(f"{margin}repeat {node.count}")
                write(node.body, indent + "  ")
                lines.append(f"{margin}end")

    write(folded, "")
    return lines or ["no collectives"]


def format_change(
    expected: Collective | None, actual: Collective | None, *, in_sizes: bool = False
) -> str:
    """Return what a rank would do in place of the call that it made."""

    def named(call: Collective) -> str:
        by = call.cause.by if call.cause else None
        whose = f" of {by}" * (by not in (None, "user"))
        return f"{call.kind}{whose} over {format_group(call)} at {format_line(call)}"

    old, new = (call and named(call) for call in (expected, actual))
    if in_sizes:
        return f"the {old} has other sizes"
    if old and new:
        return f"the {new} runs in place of the {old}"
    return f"the {old} does not run" if old else f"the {new} runs as well"
