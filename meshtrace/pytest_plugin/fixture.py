"""What a test gets as ``golden``."""

import os
import shlex
from collections import Counter

import pytest

from meshtrace.api.programs import run_program
from meshtrace.api.reviewing import hold_against_goldens
from meshtrace.api.settings import Given, resolve
from meshtrace.errors import MeshtraceError
from meshtrace.graph_checks.goldens.owners import Owner
from meshtrace.graph_checks.goldens.store import Slot, Update
from meshtrace.ir import Trace
from meshtrace.pytest_plugin.ledger import Ledger, flag, golden_dir, stem_of_test
from meshtrace.reports.text import findings_text
from meshtrace.tracing.choosing.chooser import RankChoice
from meshtrace.workloads.jobs import Job
from meshtrace.workloads.programs import Program


class GoldenFixture:
    """Compares programs with goldens that lie beside the test's file.

    A test gets it as ``meshtrace_golden``, and as ``golden`` unless another plugin has that name.

    Example:
        >>> def test_step(golden):
        ...     golden.check(tp_mlp)
    """

    def __init__(self, item: pytest.Item, ledger: Ledger) -> None:
        self._item, self._ledger = item, ledger
        self._unnamed: Counter[str] = Counter()

    def check(
        self,
        subject: Program | Job | Trace,
        *,
        graphs: bool | None = None,
        name: str | None = None,
        ranks: RankChoice | None = None,
    ) -> Trace:
        """Compare a program's collectives with this test's golden, and fail on any error finding.

        Args:
            subject: A program or a job to trace, or a trace.
            graphs: Whether to compare the graphs too; by default as ``[tool.meshtrace]`` says.
            name: The golden's name. By default it is the test's, and a test's further checks
                get the program's name as a suffix.
            ranks: As for ``meshtrace.trace``; by default as ``[tool.meshtrace]`` says.

        Returns:
            The trace, for further assertions.

        Example:
            >>> def test_step(golden):
            ...     golden.check(tp_mlp).collectives(kind="all_gather").assert_none()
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
        self,
        subject: Program | Job | Trace,
        graphs: bool | None,
        name: str | None,
        ranks: RankChoice | None,
    ) -> Trace:
        path, options = self._item.path, self._item.config.option
        settings = resolve(Given(golden_dir=golden_dir(path), graphs=graphs, ranks=ranks))
        if isinstance(subject, Trace) and ranks is not None:
            raise MeshtraceError("ranks= is for a program; this trace has chosen its ranks already")
        trace = subject if isinstance(subject, Trace) else run_program(subject, settings)
        if name and name.lower().startswith("test"):
            name = f"named-{name}"  # Pruning takes a name that starts so for a test's own.
        slot = Slot.of(settings.golden_dir, path.stem, name or self._name(trace))
        self._ledger.claim(self._item, slot)
        test = f"{os.path.relpath(path)}::{self._item.nodeid.partition('::')[2]}"
        update = Update(variant=options.meshtrace_variant)
        trace = hold_against_goldens(
            trace,
            slot,
            graphs=settings.graphs,
            accept=shlex.join(["pytest", test, flag(self._item.config, "update")]),
            update=update if options.meshtrace_update else None,
            owner=Owner("test", path),
        )
        self._ledger.stage(self._item, update.files)
        return trace

    def _name(self, trace: Trace) -> str:
        name = stem_of_test(self._item)
        if self._unnamed:
            name += f"+{trace.program}"
        self._unnamed[name] += 1
        return name if self._unnamed[name] == 1 else f"{name}+{self._unnamed[name]}"
