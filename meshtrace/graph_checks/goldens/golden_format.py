"""The text of a collective golden (docs/reference/formats.md has the grammar)."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from meshtrace.errors import FormatError, not_one_of
from meshtrace.graph_checks.goldens.waits import (
    PENDING,
    wait_points,
    with_wait_lines,
    without_wait_lines,
)
from meshtrace.ir import KINDS, PHASES, Collective, TensorType, Trace
from meshtrace.ir.collective import SHORT_DTYPES
from meshtrace.ir.files import read_text
from meshtrace.ir.notation import format_schedule, write_steps
from meshtrace.ir.trace_json import (
    MAX_STEPS,
    MAX_WORLD,
    SYMBOL,
    WORD,
    newer_format,
    validate_collective,
    validate_mesh,
)
from meshtrace.ir.traces import GOLDEN_FORMAT
from meshtrace.ir.words import format_mesh, format_name, format_ranks

MAX_BYTES = 64 << 20
MAX_NESTING = 64
MAX_REPEAT = 1_000_000
#: Collectives after unfolding; ranks and tensors written as ranges or counts also count.
MAX_ITEMS = 10_000_000

_LONG_DTYPES = {short: long for long, short in SHORT_DTYPES.items()}
_ANY_BYTES = TensorType("uint8", ("?",), (None,))
_NUMBER = r"[0-9]{1,19}"
HEADER = re.compile(rf"^[ \t]*#\s*meshtrace\s+golden\s+({_NUMBER})(?=[ \t]*(#|$))", re.MULTILINE)
BACKEND_LINE = re.compile(r"^# backend (\w{1,40})\r?\n", re.MULTILINE)
_STEP_WORDS = ("set-up", "step", "steps", "afterwards")
_CALL = re.compile(rf"(\w+)(?:\(({WORD})\))?")
_TENSOR = re.compile(rf"(?:({_NUMBER})\*)?({WORD})\[([^\]]*)\]")
_SIZE = re.compile(rf"({SYMBOL})(?:=({_NUMBER})|<=({_NUMBER}))?")


@dataclass(frozen=True, slots=True)
class Section:
    #: None when all ranks agree.
    ranks: tuple[int, ...] | None
    collectives: tuple[Collective, ...]
    #: In a job, how many optimizer steps these ranks take.
    steps: int | None = None


@dataclass(frozen=True, slots=True)
class Golden:
    """A mesh and its schedules. Compare two with ``diff.compare``: ``==`` also sees comments."""

    mesh: dict[str, int]
    sections: tuple[Section, ...]
    format: int = GOLDEN_FORMAT
    #: It stands in a comment, and is never compared: only the collectives are.
    backend: str | None = None

    @classmethod
    def of(cls, trace: Trace, *, keep_ranks: bool = False) -> "Golden":
        """Merge the ranks of a trace that communicate alike."""
        merged: dict[Hashable, Section] = {}
        version = min(max(trace.golden_format, 1), GOLDEN_FORMAT)
        for schedule in trace.schedules:
            calls = tuple(map(_without_pickles, schedule.collectives))
            meaning = tuple((call.step, call.signature) for call in calls)
            key = (meaning, tuple(wait_points(calls)), schedule.steps)
            first = merged.get(key, Section((), calls))
            ranks = tuple(sorted((*(first.ranks or ()), *schedule.ranks)))
            merged[key] = Section(ranks, first.collectives, schedule.steps)
        sections = tuple(merged.values())
        if len(sections) == 1 and not keep_ranks:
            sections = (replace(sections[0], ranks=None),)
        return cls(trace.mesh, sections, version, trace.backend)

    def body(self, *, comments: bool = True) -> str:
        lines = [f"mesh {format_mesh(self.mesh)}"]
        calls = (call for section in self.sections for call in section.collectives)
        for axis, (size, stride) in {c.axes[0]: c.layout for c in calls if c.layout}.items():
            lines.append(f"axis {format_name(axis)}={size} stride={stride}")
        for section in self.sections:
            lines.append("")
            if section.ranks is not None:
                lines.append(f"ranks {format_ranks(section.ranks)}")
            items = list(with_wait_lines(section.collectives))
            lines += write_steps(items, section.steps, partial(format_schedule, comments=comments))
        return "\n".join(lines) + "\n"

    def text(self, *, comments: bool = True) -> str:
        header = f"# meshtrace golden {self.format}\n{self.backend_line * comments}"
        return header + self.body(comments=comments)

    @property
    def backend_line(self) -> str:
        return f"# backend {format_name(self.backend)}\n" if self.backend else ""


def _without_pickles(call: Collective) -> Collective:
    """Return a call without the sizes of its pickled objects.

    The size of a pickle changes with any path or host name in it.
    """
    if not call.pickled:
        return call
    inputs, outputs = (
        tuple(_ANY_BYTES if tensor.dtype == "uint8" else tensor for tensor in side)
        for side in (call.inputs, call.outputs)
    )
    return msgspec.structs.replace(call, inputs=inputs, outputs=outputs)


def read_golden(path: Path) -> Golden:
    return parse_golden(read_text(path, MAX_BYTES), path)


def parse_golden(text: str, path: object = "<golden>", *, needs_header: bool = True) -> Golden:
    """Parse a golden's text. Where no header is needed, a text without one has format 1."""
    parser = _Parser(needs_header)
    number = 0
    try:
        for number, line in enumerate(text.rstrip().split("\n"), 1):
            parser.feed(line.strip(), number)
        if parser.open_repeats:
            number = parser.open_repeats[-1].line
            raise ValueError("this `repeat` has no `end`")
        backend = BACKEND_LINE.search(text)
        return replace(parser.finish(), backend=backend and backend[1])
    except ValueError as error:
        raise FormatError(path, number, str(error)) from None


@dataclass(slots=True)
class _OpenRepeat:
    line: int
    count: int
    start: int


class _Parser:
    """Reads line by line. Indentation means nothing; a phase holds until the next is named."""

    def __init__(self, needs_header: bool) -> None:
        self.needs_header = needs_header
        self.format: int | None = None
        self.mesh: dict[str, int] | None = None
        self.sections: list[Section] = []
        self.ranks: tuple[int, ...] | None = None
        self.listed_ranks: set[int] = set()
        #: The calls of this section, unfolded. A number stands for a `wait` line.
        self.calls: list[Collective | int] = []
        self.said_empty = False
        #: The axes of other meshes, each with its size and stride.
        self.axes: dict[str, tuple[int, int]] = {}
        #: In a job: the steps that the lines now describe, and where their calls begin.
        self.steps: range | None = None
        self.step_start = 0
        self.steps_taken: int | None = None
        self.phase: str | None = None
        self.open_repeats: list[_OpenRepeat] = []
        self.items = 0
        self.parsed: dict[tuple[str, str], Collective] = {}

    def feed(self, line: str, number: int) -> None:
        if self.format is None and (header := HEADER.match(line)):
            self.format = int(header[1])
            if not 1 <= self.format <= GOLDEN_FORMAT:
                raise ValueError(newer_format("golden", self.format, GOLDEN_FORMAT))
        statement, _, comment = line.partition("#")
        if not (words := statement.split()):
            return
        if self.format is None and self.needs_header:
            raise ValueError(
                "not a golden: expected `# meshtrace golden 1` or a later format first"
            )
        self.format = self.format or 1
        keyword, rest = words[0], words[1:]
        if self.mesh is None:
            self.mesh = _parse_mesh(keyword, rest)
        elif keyword in PHASES and not rest:
            self.phase = keyword
        elif words == ["no", "collectives"]:
            self.said_empty = True
        elif keyword == "ranks":
            self.start_section("".join(rest), math.prod(self.mesh.values()))
        elif keyword == "axis":
            self.add_axis(" ".join(rest), self.mesh)
        elif keyword in _STEP_WORDS:
            self.start_steps(" ".join(words))
        elif keyword == "repeat":
            self.start_repeat(" ".join(rest), number)
        elif keyword == "wait":
            if not re.fullmatch(r"[1-9][0-9]{0,8}", which := " ".join(rest) or "1"):
                raise ValueError(f"`wait` takes a number from 1, or none; not {which[:40]!r}")
            self.count(1)
            self.calls.append(int(which))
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
        elif self.calls or self.said_empty or self.steps:
            raise ValueError("`ranks` must come before the first collective")
        self.ranks = self.parse_ranks(text)
        if max(self.ranks) >= world:
            raise ValueError(f"rank {max(self.ranks)} is outside the mesh of {world} ranks")
        if twice := self.listed_ranks.intersection(self.ranks):
            raise ValueError(f"rank {min(twice)} already has a schedule")
        self.listed_ranks.update(self.ranks)

    def end_section(self) -> None:
        self.end_steps()
        self.sections.append(Section(self.ranks, without_wait_lines(self.calls), self.steps_taken))
        self.calls, self.steps, self.step_start, self.steps_taken = [], None, 0, None

    def add_axis(self, text: str, mesh: dict[str, int]) -> None:
        axis = re.fullmatch(rf"([^=]+)=({_NUMBER}) stride=({_NUMBER})", text)
        if not axis or unquote(axis[1]) in {*mesh, *self.axes}:
            raise ValueError("expected a line such as `axis ep=8 stride=1`, with a new name")
        self.axes[unquote(axis[1])] = (int(axis[2]), int(axis[3]))

    def start_steps(self, text: str) -> None:
        if self.open_repeats:
            raise ValueError(f"the `repeat` on line {self.open_repeats[-1].line} has no `end`")
        if self.steps is None:
            if text != "set-up" or self.calls or self.said_empty:
                raise ValueError("a job's schedule must start with the line `set-up`")
            self.steps, self.steps_taken, self.phase = range(1), 0, "forward"
            return
        self.end_steps()
        first = self.steps.stop
        if self.steps_taken != first - 1:
            raise ValueError("no step can follow `afterwards`")
        span = re.fullmatch(rf"step {first}|steps {first}-({_NUMBER})", text)
        last = int(span[1] or first) if span else first
        if not (span or text == "afterwards") or not first <= last <= MAX_STEPS:
            raise ValueError(f"expected `step {first}`, `steps {first}-N` or `afterwards`")
        self.steps, self.steps_taken = range(first, last + 1), last if span else first - 1

    def end_steps(self) -> None:
        lines = self.calls[self.step_start :]
        if self.said_empty == bool(lines):
            raise ValueError("a schedule needs either collectives or the line `no collectives`")
        if self.steps is not None:
            self.count(len(lines) * (len(self.steps) - 1))
            self.calls[self.step_start :] = (
                each if isinstance(each, int) else msgspec.structs.replace(each, step=step)
                for step in self.steps
                for each in lines
            )
        self.step_start, self.said_empty, self.phase = len(self.calls), False, None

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
            axes = tuple(map(unquote, words[0].split("+")))
            fields.update(axes=axes, layout=self.axes.get(axes[0]))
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
            elif attributes := _parse_attribute(word):
                fields |= attributes
            else:
                raise ValueError(f"expected a tensor such as f32[4,8], not {word[:40]!r}")
        if sides[1:] == [[]]:
            raise ValueError("expected a tensor after `->`")
        if fields.get("asynchronous"):
            fields.setdefault("wait", PENDING)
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
        return Golden(self.mesh, tuple(self.sections), self.format or 1)


def _parse_mesh(keyword: str, words: list[str]) -> dict[str, int]:
    pairs = [re.fullmatch(rf"([^=]+)=({_NUMBER})", word) for word in words]
    mesh = {unquote(pair[1]): int(pair[2]) for pair in pairs if pair}
    if keyword != "mesh" or len(mesh) != len(words):
        raise ValueError("expected a line such as `mesh dp=2 tp=4`, with each axis once")
    validate_mesh(mesh)
    return mesh


def _parse_attribute(word: str) -> dict[str, object]:
    """Return the fields for a word after the tensors; none if it is no such word."""
    if number := re.fullmatch(rf"(tag|own)=(-?{_NUMBER})", word):
        return {"tag" if number[1] == "tag" else "position": int(number[2])}
    if scale := re.fullmatch(r"scale=(-?[0-9]+(\.[0-9]+)?(e[+-]?[0-9]+)?)", word):
        return {"scale": float(scale[1])}
    flags: dict[str, dict[str, object]] = {
        "async": {"asynchronous": True},
        "deferred": {"wait": PENDING},
        "unwaited": {"wait": None},
        "batch": {"batch": "starts"},
        "+batch": {"batch": "joins"},
    }
    return flags.get(word, {})


def _parse_splits(text: str) -> tuple[int | None, ...]:
    if not all(re.fullmatch(rf"\?|{_NUMBER}", part) for part in text.split(",")):
        raise ValueError(f"expected splits such as 1,2/2,1, not {text[:40]!r}")
    return tuple(None if part == "?" else int(part) for part in text.split(","))


def _parse_tensor(dtype: str, text: str) -> TensorType:
    shape: list[int | str] = []
    values: list[int | None] = []
    bounds: dict[int, int] = {}
    for part in text.split(",") if text else ():
        if re.fullmatch(_NUMBER, part):
            shape.append(int(part))
            values.append(int(part))
        elif (size := _SIZE.fullmatch(part)) and re.search(r"[su]\d|\?", part):
            shape.append(size[1])
            values.append(int(size[2]) if size[2] else None)
            bounds |= {len(shape) - 1: int(size[3])} if size[3] else {}
        else:
            raise ValueError(f"{part[:40]!r} is not a size")
    symbolic = any(isinstance(size, str) for size in shape)
    return TensorType(
        _LONG_DTYPES.get(dtype, dtype),
        tuple(shape),
        tuple(values) if symbolic else None,
        tuple(map(bounds.get, range(len(shape)))) if bounds else None,
    )
