"""How meshes, ranks, tensors and schedules are written, in goldens and in messages."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from urllib.parse import quote

from meshtrace.ir.collective import Cause, Collective, TensorType
from meshtrace.ir.folding import Line, Repeat, fold, lines_of

SHORT_DTYPES = {
    "bfloat16": "bf16",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"complex{bits}": f"c{bits}" for bits in (32, 64, 128)},
}


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def one_line(text: str) -> str:
    """Users' text with line breaks and terminal controls spelt out, so that it stays text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_name(name: str) -> str:
    """An axis name as one word: other characters are percent-encoded."""
    return re.sub(r"[^\w.-]", lambda match: quote(match[0], safe=""), name)


def format_mesh(mesh: Mapping[str, int]) -> str:
    return " ".join(f"{format_name(axis)}={size}" for axis, size in mesh.items())


def format_ranks(ranks: Iterable[int]) -> str:
    """
    >>> format_ranks([0, 1, 2, 3, 6, 7])
    '0-3,6,7'
    """
    parts: list[str] = []
    for _, pairs in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return ",".join(parts)


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'' if len(ranks) == 1 else 's'} {format_ranks(ranks)}"


def format_group_of(axes: Iterable[str], ranks: Iterable[int] | None) -> str:
    return "+".join(map(format_name, axes)) if ranks is None else f"ranks({format_ranks(ranks)})"


def format_group(call: Collective) -> str:
    return format_group_of(call.axes, call.ranks)


def format_tensor(tensor: TensorType) -> str:
    sizes = (
        str(size) if isinstance(size, int) or value is None else f"{size}={value}"
        for size, value in zip(tensor.shape, tensor.sizes, strict=True)
    )
    return f"{SHORT_DTYPES.get(tensor.dtype, tensor.dtype)}[{','.join(sizes)}]"


def _format_tensors(tensors: Iterable[TensorType]) -> str:
    runs = ((text, len(list(run))) for text, run in itertools.groupby(map(format_tensor, tensors)))
    return " ".join(text if count == 1 else f"{count}*{text}" for text, count in runs)


def format_call(call: Collective) -> str:
    """The part of a collective before its tensors."""
    words = [call.kind + (f"({call.reduce})" if call.reduce else ""), format_group(call)]
    if call.root is not None:
        words.append(f"root={call.root}")
    if call.peer is not None:
        words.append(f"peer={call.peer}")
    if call.splits is not None:
        sides = (",".join("?" if n is None else str(n) for n in side) for side in call.splits)
        words.append(f"splits={'/'.join(sides)}")
    return " ".join(words)


def format_payload(call: Collective) -> str:
    inputs, outputs = _format_tensors(call.inputs), _format_tensors(call.outputs)
    return f"{inputs} -> {outputs}".strip() if outputs else inputs


def format_collective(call: Collective) -> str:
    return f"{format_call(call)}  {format_payload(call)}".rstrip()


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
