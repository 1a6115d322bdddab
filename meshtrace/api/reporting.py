"""``meshtrace report``: a page of traces, their differences from the goldens, and source lines."""

import linecache
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from meshtrace.api.running import Runner
from meshtrace.api.settings import Settings
from meshtrace.api.targets import find_targets
from meshtrace.errors import FormatError, MeshtraceError
from meshtrace.graph_checks.budgets.policies import is_complete
from meshtrace.graph_checks.goldens.store import Slot, check_goldens
from meshtrace.ir import Finding, Trace
from meshtrace.ir.files import write_files
from meshtrace.ir.finding import findings_of
from meshtrace.reports.page import Context, page, section
from meshtrace.reports.results import FileChanged, Result, Traced
from meshtrace.tracing.processes.children import Progress
from meshtrace.workloads.jobs import Job


def write_report(
    target: str | Job, output: Path, settings: Settings, progress: Progress
) -> Iterator[Result]:
    sections: list[Context] = []
    for each in Runner(settings, progress).of_targets(find_targets([target])):
        if isinstance(each, MeshtraceError):
            yield each
            continue
        found, trace = each
        changes = _changes(trace, settings.golden_dir)
        sections.append(section(trace, len(sections), changes, _SourceLines(found.path.parent)))
        # Failing on a golden is for ``check`` to do.
        warnings = (msgspec.structs.replace(each, severity="warning") for each in changes or ())
        yield Traced(trace.without_graphs().with_findings(warnings), "verdict", bool(changes))
    if sections:
        write_files({output: page(sections)})
        yield FileChanged(output)


def _changes(trace: Trace, golden_dir: Path) -> list[Finding] | None:
    slot = Slot.of(golden_dir, trace.origin, trace.program)
    if not slot.current(None, trace.torch).exists() or not is_complete(trace):
        return None
    try:
        return list(findings_of(check_goldens(trace, slot, graphs=False)))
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
