"""The text of a collective golden (docs/goldens.md has the grammar)."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from meshtrace.errors import FormatError, not_one_of
from meshtrace.ir import KINDS, PHASES, Collective, TensorType, Trace
from meshtrace.ir.collective import SHORT_DTYPES
from meshtrace.ir.files import read_text
from meshtrace.ir.notation import format_schedule
from meshtrace.ir.trace_json import (
    MAX_WORLD,
    SYMBOL,
    WORD,
    newer_format,
    validate_collective,
    validate_mesh,
)
from meshtrace.ir.words import format_mesh, format_ranks

GOLDEN_FORMAT = 1
MAX_BYTES = 64 << 20
MAX_NESTING = 64
MAX_REPEAT = 1_000_000
#: Collectives after unfolding; ranks and tensors written as ranges or counts also count.
MAX_ITEMS = 10_000_000

_LONG_DTYPES = {short: long for long, short in SHORT_DTYPES.items()}
_NUMBER = r"[0-9]{1,19}"
_HEADER = re.compile(rf"#\s*meshtrace\s+golden\s+({_NUMBER})\s*(?:#.*)?")
_CALL = re.compile(rf"(\w+)(?:\(({WORD})\))?")
_TENSOR = re.compile(rf"(?:({_NUMBER})\*)?({WORD})\[([^\]]*)\]")
_SIZE = re.compile(rf"({SYMBOL})(?:=({_NUMBER}))?")


@dataclass(frozen=True, slots=True)
class Section:
    #: None when all ranks agree.
    ranks: tuple[int, ...] | None
    collectives: tuple[Collective, ...]


@dataclass(frozen=True, slots=True)
class Golden:
    """A mesh and its schedules. Compare two with ``diff.compare``: ``==`` also sees comments."""

    mesh: dict[str, int]
    sections: tuple[Section, ...]

    @classmethod
    def of(cls, trace: Trace, *, keep_ranks: bool = False) -> "Golden":
        """Merge the ranks of a trace that communicate alike."""
        merged: dict[Hashable, Section] = {}
        for schedule in trace.schedules:
            key = tuple(call.signature for call in schedule.collectives)
            first = merged.get(key, Section((), schedule.collectives))
            ranks = tuple(sorted((*(first.ranks or ()), *schedule.ranks)))
            merged[key] = Section(ranks, first.collectives)
        sections = tuple(merged.values())
        if len(sections) == 1 and not keep_ranks:
            sections = (Section(None, sections[0].collectives),)
        return cls(trace.mesh, sections)

    def body(self, *, comments: bool = True) -> str:
        lines = [f"mesh {format_mesh(self.mesh)}"]
        for section in self.sections:
            lines.append("")
            if section.ranks is not None:
                lines.append(f"ranks {format_ranks(section.ranks)}")
            lines += format_schedule(section.collectives, comments=comments)
        return "\n".join(lines) + "\n"

    def text(self) -> str:
        return f"# meshtrace golden {GOLDEN_FORMAT}\n{self.body()}"


def read_golden(path: Path) -> Golden:
    return parse_golden(read_text(path, MAX_BYTES), path)


def parse_golden(text: str, path: object = "<golden>", *, header: bool = True) -> Golden:
    parser = _Parser(versioned=not header)
    number = 0
    try:
        for number, line in enumerate(text.rstrip().split("\n"), 1):
            parser.feed(line.strip(), number)
        if parser.open_repeats:
            number = parser.open_repeats[-1].line
            raise ValueError("this `repeat` has no `end`")
        return parser.finish()
    except ValueError as error:
        raise FormatError(path, number, str(error)) from None


@dataclass(slots=True)
class _OpenRepeat:
    line: int
    count: int
    start: int


class _Parser:
    """Reads line by line. Indentation means nothing; a phase holds until the next is named."""

    def __init__(self, versioned: bool) -> None:
        self.versioned = versioned
        self.mesh: dict[str, int] | None = None
        self.sections: list[Section] = []
        self.ranks: tuple[int, ...] | None = None
        self.listed_ranks: set[int] = set()
        self.calls: list[Collective] = []
        self.said_empty = False
        self.phase: str | None = None
        self.open_repeats: list[_OpenRepeat] = []
        self.items = 0
        self.parsed: dict[tuple[str, str], Collective] = {}

    def feed(self, line: str, number: int) -> None:
        if not self.versioned and (header := _HEADER.fullmatch(line)):
            if int(header[1]) != GOLDEN_FORMAT:
                raise ValueError(newer_format("golden", int(header[1]), GOLDEN_FORMAT))
            self.versioned = True
        statement, _, comment = line.partition("#")
        if not (words := statement.split()):
            return
        if not self.versioned:
            raise ValueError(f"not a golden: expected `# meshtrace golden {GOLDEN_FORMAT}` first")
        keyword, rest = words[0], words[1:]
        if self.mesh is None:
            self.mesh = _parse_mesh(keyword, rest)
        elif keyword in PHASES and not rest:
            self.phase = keyword
        elif words == ["no", "collectives"]:
            self.said_empty = True
        elif keyword == "ranks":
            self.start_section("".join(rest), math.prod(self.mesh.values()))
        elif keyword == "repeat":
            self.start_repeat(" ".join(rest), number)
        elif words == ["end"]:
            self.end_repeat()
        else:
            self.add_collective(statement, comment.strip(), self.mesh)

    def count(self, items: int) -> None:
        self.items += items
        if self.items > MAX_ITEMS:
            raise ValueError(f"it unfolds to more than the limit of {MAX_ITEMS:,} items")

    def start_section(self, text: str, world: int) -> None:
        if self.open_repeats:
            raise ValueError(f"the `repeat` on line {self.open_repeats[-1].line} has no `end`")
        if self.ranks is not None:
            self.end_section()
        elif self.calls or self.said_empty:
            raise ValueError("`ranks` must come before the first collective")
        self.ranks = self.parse_ranks(text)
        if max(self.ranks) >= world:
            raise ValueError(f"rank {max(self.ranks)} is outside the mesh of {world} ranks")
        if twice := self.listed_ranks.intersection(self.ranks):
            raise ValueError(f"rank {min(twice)} already has a schedule")
        self.listed_ranks.update(self.ranks)

    def end_section(self) -> None:
        if self.said_empty == bool(self.calls):
            raise ValueError("a schedule needs either collectives or the line `no collectives`")
        self.sections.append(Section(self.ranks, tuple(self.calls)))
        self.calls, self.said_empty, self.phase = [], False, None

    def start_repeat(self, count: str, line: int) -> None:
        if not re.fullmatch(_NUMBER, count) or not 1 <= int(count) <= MAX_REPEAT:
            raise ValueError(f"`repeat` needs a count from 1 to {MAX_REPEAT:,}, not {count[:40]!r}")
        if len(self.open_repeats) == MAX_NESTING:
            raise ValueError(f"repeats nest deeper than the limit of {MAX_NESTING}")
        self.open_repeats.append(_OpenRepeat(line, int(count), len(self.calls)))

    def end_repeat(self) -> None:
        if not self.open_repeats:
            raise ValueError("this `end` has no `repeat`")
        repeat = self.open_repeats.pop()
        self.count((len(self.calls) - repeat.start) * (repeat.count - 1))
        if repeat.count > 1:
            self.calls += self.calls[repeat.start :] * (repeat.count - 1)

    def add_collective(self, statement: str, comment: str, mesh: dict[str, int]) -> None:
        key = (self.phase or "", statement.strip())
        if key not in self.parsed:
            self.parsed[key] = self.parse_collective(statement)
            validate_collective(self.parsed[key], mesh)
        self.count(1)
        self.calls.append(msgspec.structs.replace(self.parsed[key], module=comment or None))

    def parse_collective(self, statement: str) -> Collective:
        tight = re.sub(r" ?, ?", ",", " ".join(statement.replace("->", " -> ").split()))
        name, *words = tight.split()
        call = _CALL.fullmatch(name)
        if not call or call[1] not in KINDS:
            raise ValueError(not_one_of("collective", (call[1] if call else name)[:40], KINDS))
        if self.phase is None:
            raise ValueError("a collective needs a line `forward` or `backward` above it")
        if not words or "[" in words[0]:
            raise ValueError(f"{call[1]} needs a mesh axis")
        fields: dict[str, Any] = {"kind": call[1], "reduce": call[2], "phase": self.phase}
        if outside := re.fullmatch(r"ranks\((.*)\)", words[0]):
            fields.update(axes=(), ranks=self.parse_ranks(outside[1]))
        else:
            fields.update(axes=tuple(map(unquote, words[0].split("+"))))
        sides: list[list[TensorType]] = [[]]
        for word in words[1:]:
            if word == "->" and len(sides) == 1:
                sides.append([])
            elif position := re.fullmatch(rf"(root|peer)=({_NUMBER})", word):
                fields[position[1]] = int(position[2])
            elif splits := re.fullmatch(r"splits=([0-9,?]+)/([0-9,?]+)", word):
                fields["splits"] = tuple(map(_parse_splits, splits.groups()))
            elif tensor := _TENSOR.fullmatch(word):
                self.count(copies := int(tensor[1] or 1))
                sides[-1] += [_parse_tensor(tensor[2], tensor[3])] * copies
            else:
                raise ValueError(f"expected a tensor such as f32[4,8], not {word[:40]!r}")
        if sides[1:] == [[]]:
            raise ValueError("expected a tensor after `->`")
        outputs = tuple(sides[1]) if len(sides) > 1 else ()
        return Collective(inputs=tuple(sides[0]), outputs=outputs, **fields)

    def parse_ranks(self, text: str) -> tuple[int, ...]:
        ranks: list[int] = []
        for part in text.split(","):
            span = re.fullmatch(rf"({_NUMBER})(?:-({_NUMBER}))?", part)
            if not span or not int(span[1]) <= int(span[2] or span[1]) < MAX_WORLD:
                raise ValueError(f"expected ranks such as 0-3,8, not {text[:40]!r}")
            members = range(int(span[1]), int(span[2] or span[1]) + 1)
            self.count(len(members))
            ranks += members
        return tuple(ranks)

    def finish(self) -> Golden:
        if self.mesh is None:
            raise ValueError("not a golden: it has no `mesh` line")
        self.end_section()
        return Golden(self.mesh, tuple(self.sections))


def _parse_mesh(keyword: str, words: list[str]) -> dict[str, int]:
    pairs = [re.fullmatch(rf"([^=]+)=({_NUMBER})", word) for word in words]
    mesh = {unquote(pair[1]): int(pair[2]) for pair in pairs if pair}
    if keyword != "mesh" or len(mesh) != len(words):
        raise ValueError("expected a line such as `mesh dp=2 tp=4`, with each axis once")
    validate_mesh(mesh)
    return mesh


def _parse_splits(text: str) -> tuple[int | None, ...]:
    if not all(re.fullmatch(rf"\?|{_NUMBER}", part) for part in text.split(",")):
        raise ValueError(f"expected splits such as 1,2/2,1, not {text[:40]!r}")
    return tuple(None if part == "?" else int(part) for part in text.split(","))


def _parse_tensor(dtype: str, text: str) -> TensorType:
    shape: list[int | str] = []
    values: list[int | None] = []
    for part in text.split(",") if text else ():
        if re.fullmatch(_NUMBER, part):
            shape.append(int(part))
            values.append(int(part))
        elif (size := _SIZE.fullmatch(part)) and re.search(r"[su]\d|\?", part):
            shape.append(size[1])
            values.append(int(size[2]) if size[2] else None)
        else:
            raise ValueError(f"{part[:40]!r} is not a size")
    symbolic = any(isinstance(size, str) for size in shape)
    return TensorType(
        _LONG_DTYPES.get(dtype, dtype), tuple(shape), tuple(values) if symbolic else None
    )
