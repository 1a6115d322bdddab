"""``meshtrace report``: gather what the page shows besides the trace."""

import linecache
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from meshtrace.api.targets import Target
from meshtrace.errors import FormatError
from meshtrace.graph_checks.diff import compare
from meshtrace.graph_checks.golden_format import Golden, read_golden
from meshtrace.graph_checks.review import is_complete
from meshtrace.graph_checks.store import Slot
from meshtrace.ir import Finding, Trace
from meshtrace.reports.page import page, section


def report_page(traces: Sequence[tuple[Target, Trace]], golden_dir: Path) -> str:
    sections = [
        section(trace, number, _changes(trace, golden_dir), _SourceLines(target.path.parent))
        for number, (target, trace) in enumerate(traces)
    ]
    return page(sections, ", ".join(trace.program for _, trace in traces))


def _changes(trace: Trace, golden_dir: Path) -> list[Finding] | None:
    path = Slot.of(golden_dir, trace.origin, trace.program).current(None, trace.torch)
    if not path.exists() or not is_complete(trace):
        return None
    try:
        return compare(read_golden(path), Golden.of(trace, keep_ranks=True))
    except FormatError as error:
        return [Finding.of("golden-changed", f"the golden cannot be read: {error}")]


class _SourceLines:
    def __init__(self, folder: Path) -> None:
        self.roots = [".", str(folder), *sys.path]

    def __call__(self, source: str) -> str:
        file, _, line = source.rpartition(":")
        paths = (os.path.abspath(os.path.join(root, file)) for root in self.roots)
        path = next(filter(os.path.isfile, paths), None) if file.endswith(".py") else None
        if path is None or not line.isdecimal():
            return ""
        linecache.checkcache(path)
        return linecache.getline(path, int(line)).strip()[:200]
