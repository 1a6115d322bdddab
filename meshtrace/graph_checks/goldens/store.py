"""Goldens on disk: where they lie, and what a check or an update does with them.

``<golden folder>/<stem of the program's or test's file>/<name>.golden`` holds the collectives.
Graphs add a kind before the suffix, and a variant for one torch version adds ``.torch2.16``.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, get_args

from meshtrace.errors import FormatError
from meshtrace.graph_checks.goldens.diff import compare
from meshtrace.graph_checks.goldens.golden_format import (
    BACKEND_LINE,
    HEADER,
    MAX_BYTES,
    Golden,
    parse_golden,
    read_golden,
)
from meshtrace.graph_checks.goldens.graph_goldens import (
    GraphGolden,
    compare_graphs,
    read_graph_golden,
)
from meshtrace.graph_checks.goldens.old_formats import upgraded
from meshtrace.graph_checks.goldens.owners import OWNER_LINE, Owner, owner_in
from meshtrace.graph_checks.goldens.problems import GoldenMissing
from meshtrace.ir import Trace
from meshtrace.ir.files import read_text, safe_name
from meshtrace.ir.finding import Problem
from meshtrace.ir.traces import GraphKind

SUFFIX = ".golden"
GRAPH_KINDS: tuple[str, ...] = get_args(GraphKind)
_ENDING = re.compile(rf"(\.({'|'.join(GRAPH_KINDS)}))?(\.torch\d+\.\d+)?\{SUFFIX}$")
T = TypeVar("T", Golden, GraphGolden)


@dataclass(frozen=True, slots=True)
class Slot:
    """The goldens of one program or test."""

    folder: Path
    name: str

    @classmethod
    def of(cls, golden_dir: Path, origin: str | None, name: str) -> "Slot":
        # A name must not end like a kind or a variant, or it would pass for another's file.
        clear = name if _ENDING.sub("", name + SUFFIX) == name else f"{name} "
        return cls(golden_dir / safe_name(origin or "programs"), safe_name(clear))

    @classmethod
    def owning(cls, path: Path) -> "Slot":
        return cls(path.parent, _ENDING.sub("", path.name))

    def path(self, kind: str | None = None, torch: str | None = None) -> Path:
        parts = [self.name, kind, torch and f"torch{safe_name(torch)}"]
        return self.folder / (".".join(filter(None, parts)) + SUFFIX)

    def current(self, kind: str | None, torch: str | None) -> Path:
        variant = self.path(kind, torch)
        return variant if variant.exists() else self.path(kind)

    @property
    def key(self) -> str:
        """Equal for slots that would be one file where case is ignored."""
        return str(self.path().resolve()).casefold()


def check_goldens(trace: Trace, slot: Slot, *, graphs: bool) -> list[Problem]:
    problems: list[Problem] = []
    for kind in (None, *(GRAPH_KINDS if graphs else ())):
        path = slot.current(kind, trace.torch)
        if not path.exists():
            if not (kind and GraphGolden.of(trace, kind).is_empty):
                return [*problems, GoldenMissing(path)]
        elif kind is None:
            problems += compare(read_golden(path), Golden.of(trace, keep_ranks=True))
        else:
            problems += compare_graphs(read_graph_golden(path), GraphGolden.of(trace, kind), kind)
    return problems


@dataclass(slots=True)
class Update:
    """What must be written, or deleted for None, for a trace to pass."""

    #: Whether to keep the shared files, and write ones for this torch where they differ.
    variant: bool = False
    files: dict[Path, str | None] = field(default_factory=dict)

    def plan(self, trace: Trace, slot: Slot, *, graphs: bool, owner: Owner | None = None) -> None:
        """Plan the files for one trace.

        A golden that passes keeps its comments, and gets the newest format and its owner.
        """
        traced = Golden.of(trace, keep_ranks=True)
        shared, variant = slot.path(), slot.path(None, trace.torch)
        text = Golden.of(trace).text()
        self._plan_file(
            shared,
            variant,
            _with_owner(text, owner, shared),
            read_golden,
            same=lambda old: not compare(old, traced),
            keep=lambda old: self.variant,
        )
        current = variant if self.files.get(variant, variant.exists()) else shared
        if current not in self.files:
            new = old = read_text(current, MAX_BYTES)
            if parse_golden(old).format < traced.format:
                new = upgraded(
                    old, text, passes=lambda each: not compare(parse_golden(each), traced)
                )
            new = _with_backend(new, traced)
            if (new := _with_owner(new, owner, current)) != old:
                self.files[current] = new
        for kind in GRAPH_KINDS if graphs else ():
            self._plan_graphs(GraphGolden.of(trace, kind), slot, kind)

    def _plan_graphs(self, new: GraphGolden, slot: Slot, kind: str) -> None:
        if new.is_empty and not slot.current(kind, new.torch).exists():
            return
        self._plan_file(
            slot.path(kind),
            slot.path(kind, new.torch),
            new.text(),
            read_graph_golden,
            same=lambda old: old.statements() == new.statements(),
            keep=lambda old: self.variant or old.torch not in (None, new.torch),
        )

    def _plan_file(
        self,
        shared: Path,
        variant: Path,
        text: str,
        read: Callable[[Path], T],
        same: Callable[[T], bool],
        keep: Callable[[T], bool],
    ) -> None:
        def load(path: Path) -> T | None:
            try:
                return read(path)
            except FormatError:
                return None

        old = load(shared)
        has_variant = variant != shared and variant.exists()
        if old is not None and same(old):
            if has_variant:
                self.files[variant] = None
        elif has_variant:
            if (old_variant := load(variant)) is None or not same(old_variant):
                self.files[variant] = text
        else:
            self.files[variant if old is not None and keep(old) else shared] = text


def _with_backend(text: str, traced: Golden) -> str:
    """Return the text with the trace's backend.

    A golden that names no backend is of ``aot_eager``, or of code that is not compiled.
    """
    if BACKEND_LINE.search(text):
        return BACKEND_LINE.sub(lambda _: traced.backend_line, text, count=1)
    return _below_header(text, traced.backend_line * (traced.backend == "inductor"))


def _with_owner(text: str, owner: Owner | None, golden: Path) -> str:
    """Return the text with this owner.

    A saved trace does not take a golden over from its program.
    """
    if owner is None or (owner.kind == "trace" and owner_in(text, golden)):
        return text
    if OWNER_LINE.search(text):
        return OWNER_LINE.sub(lambda _: owner.line(golden), text, count=1)
    return _below_header(text, owner.line(golden))


def _below_header(text: str, line: str) -> str:
    header = HEADER.search(text)
    assert header is not None
    end = text.index("\n", header.end()) + 1
    return text[:end] + line + text[end:]
