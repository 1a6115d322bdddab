"""How schedules, and the origins of their calls, are written, in goldens and in messages."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache

from meshtrace.ir.collective import Cause, Collective
from meshtrace.ir.folding import Line, Repeat, fold, lines_of
from meshtrace.ir.words import one_line


@lru_cache(maxsize=1 << 16)
def module_pattern(module: str | None) -> str:
    """A module's name with its indices starred, which is the same in every layer."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module or "")


def common_module(modules: Iterable[str | None]) -> str:
    """One name for several modules, with a star where they differ."""
    names = [name.split(".") for name in dict.fromkeys(module or "" for module in modules)]
    return ".".join(
        parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*names, strict=False)
    )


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


def format_origin(calls: Sequence[Collective], separator: str = ": ") -> str:
    """The line, module and cause of calls that come from one place in the model."""
    module = common_module(call.module for call in calls)
    where = " ".join(filter(None, [calls[0].source, module and f"in {module}"]))
    return separator.join(map(one_line, filter(None, [where, format_cause(calls[0].cause)])))


def place_of(call: Collective) -> Hashable:
    """Equal for the calls that one place in the model makes, layer after layer."""
    return (call.signature, call.source, module_pattern(call.module), call.cause)


def fold_schedule(calls: Sequence[Collective]) -> list[Line[Collective] | Repeat[Collective]]:
    """Fold along the model's layers first, so that a repeat starts where a layer does."""
    return fold(
        calls,
        lambda call: (call.signature, module_pattern(call.module)),
        lambda call: call.signature,
    )


def format_schedule(calls: Sequence[Collective], *, comments: bool = True) -> list[str]:
    """The folded lines of a schedule, as a golden has them."""

    def describe(same: Sequence[Collective]) -> list[str]:
        comment = one_line(common_module(call.module for call in same)) if comments else ""
        return [f"{same[0]}  # {comment}".rstrip() if comment else str(same[0])]

    return _layout(fold_schedule(calls), describe)


def explain_schedule(calls: Sequence[Collective]) -> list[str]:
    """The same for a reader, with each collective's line and cause below it."""

    def describe(same: Sequence[Collective]) -> list[str]:
        origin = format_origin(same, "\n").splitlines()
        return [str(same[0]), *(f"    {line}" for line in origin)]

    return _layout(fold(calls, place_of), describe)


def _layout(
    folded: Sequence[Line[Collective] | Repeat[Collective]],
    describe: Callable[[Sequence[Collective]], list[str]],
) -> list[str]:
    lines: list[str] = []
    phase = None

    def write(nodes: Sequence[Line[Collective] | Repeat[Collective]], indent: str) -> None:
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
