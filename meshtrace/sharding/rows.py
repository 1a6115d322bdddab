"""One row of a sharding rule, such as ``S(1), S(0) -> P``: inputs, an arrow, outputs."""

import re
from dataclasses import dataclass

from meshtrace.errors import UsageError

REDUCTIONS = ("sum", "avg", "max", "min", "product")
_ENTRY = re.compile(r"(R|_)|(S)\(\s*(-?\d{1,3})\s*\)|(P)(?:\(\s*(\w+)\s*\))?")


@dataclass(frozen=True, slots=True)
class RowItem:
    #: "R", "S", "P", or "_" for an output that is None.
    kind: str
    dim: int = 0
    reduction: str = "sum"

    def __str__(self) -> str:
        if self.kind == "S":
            return f"S({self.dim})"
        return self.kind if self.reduction == "sum" else f"P({self.reduction})"


@dataclass(frozen=True, slots=True)
class Row:
    inputs: tuple[RowItem, ...]
    outputs: tuple[RowItem, ...]

    def __str__(self) -> str:
        return " -> ".join(
            ", ".join(map(str, side)) for side in (self.inputs, self.outputs)
        ).strip()


def row_error(text: str, column: int, problem: str) -> UsageError:
    return UsageError(f"{problem}\n  {text}\n  {' ' * column}^")


def parse_row(text: str) -> Row:
    if not isinstance(text, str):
        raise UsageError(f'a row is a string such as "S(0), R -> S(0)"; got {text!r}')
    left, arrow, right = text.partition("->")
    if not arrow:
        raise row_error(text, len(text), "a row needs `->` between its inputs and its outputs")
    outputs = _entries(text, len(left) + 2, len(text), is_output=True) if right.strip() else ()
    return Row(_entries(text, 0, len(left), is_output=False), outputs)


def _entries(text: str, start: int, end: int, *, is_output: bool) -> tuple[RowItem, ...]:
    entries = []
    for part in text[start:end].split(","):
        column = start + len(part) - len(part.lstrip())
        start += len(part) + 1
        found = _ENTRY.match(part.strip())
        if not found or found.end() < len(part.strip()) or (found[1] == "_" and not is_output):
            column += found.end() if found and found[1] != "_" else 0
            raise row_error(
                text, column, "expected R, S(dim), P or P(reduction), with commas between"
            )
        if found[5] not in (None, *REDUCTIONS):
            problem = f"unknown reduction {found[5]!r}; choose from {', '.join(REDUCTIONS)}"
            raise row_error(text, column + found.start(5), problem)
        if is_output and int(found[3] or 0) < 0:
            problem = (
                "an output's dimension counts from 0; a rule that is a function can work it out"
            )
            raise row_error(text, column + found.start(3), problem)
        entries.append(
            RowItem(found[1] or found[2] or found[4], int(found[3] or 0), found[5] or "sum")
        )
    return tuple(entries)
