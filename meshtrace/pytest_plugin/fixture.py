"""What a test gets as ``golden``."""

import os
import shlex
from collections import Counter

import pytest

from meshtrace.api.programs import trace as trace_program
from meshtrace.config import load_config
from meshtrace.errors import MeshtraceError
from meshtrace.graph_checks.review import is_complete
from meshtrace.graph_checks.store import Slot, Update, check_goldens
from meshtrace.ir import Trace
from meshtrace.pytest_plugin.ledger import Ledger, golden_dir, stem_of_test
from meshtrace.reports.text import findings_text
from meshtrace.tracing.program import Program, Ranks


class GoldenFixture:
    def __init__(self, item: pytest.Item, ledger: Ledger) -> None:
        self._item, self._ledger = item, ledger
        self._unnamed: Counter[str] = Counter()

    def check(
        self,
        subject: Program | Trace,
        *,
        graphs: bool | None = None,
        name: str | None = None,
        ranks: Ranks | None = None,
    ) -> Trace:
        """Fail the test on any error finding, and return the trace for more assertions.

        The golden is named after the test, unless ``name`` is given. A test's further checks get
        the program's name as a suffix.
        """
        __tracebackhide__ = True
        try:
            trace = self._check(subject, graphs, name, ranks)
            failure = findings_text(trace) if trace.errors else None
        except MeshtraceError as error:
            failure = str(error)
        if failure is not None:
            pytest.fail(failure, pytrace=False)
        return trace

    def _check(
        self, subject: Program | Trace, graphs: bool | None, name: str | None, ranks: Ranks | None
    ) -> Trace:
        config, options = load_config(), self._item.config.option
        graphs = config.graphs if graphs is None else graphs
        is_trace = isinstance(subject, Trace)
        trace = (
            subject
            if isinstance(subject, Trace)
            else trace_program(subject, config.ranks if ranks is None else ranks)
        )
        if is_trace and ranks is not None:
            raise MeshtraceError("ranks= is for a program; this trace has chosen its ranks already")
        if name and name.lower().startswith("test"):
            name = f"named-{name}"  # Pruning takes a name that starts so for a test's own.
        path = self._item.path
        slot = Slot.of(golden_dir(path), path.stem, name or self._name(trace))
        self._ledger.claim(self._item, slot)
        if options.golden_update:
            if not trace.errors:
                update = Update()
                update.plan(trace, slot, graphs=graphs, variant=options.golden_variant)
                self._ledger.stage(self._item, update.files)
            return trace
        if not is_complete(trace):
            return trace
        test = f"{os.path.relpath(path)}::{self._item.nodeid.partition('::')[2]}"
        accept = shlex.join(["pytest", test, "--golden-update"])
        return trace.with_findings(check_goldens(trace, slot, graphs=graphs, accept=accept))

    def _name(self, trace: Trace) -> str:
        name = stem_of_test(self._item)
        if self._unnamed:
            name += f"+{trace.program}"
        self._unnamed[name] += 1
        return name if self._unnamed[name] == 1 else f"{name}+{self._unnamed[name]}"
