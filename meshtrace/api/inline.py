"""A golden that lives in the test's own source."""

import contextlib

import expecttest

from meshtrace.api.programs import trace as trace_program
from meshtrace.errors import FormatError
from meshtrace.graph_checks.diff import compare
from meshtrace.graph_checks.golden_format import Golden, parse_golden
from meshtrace.ir import Trace
from meshtrace.reports.text import findings_text
from meshtrace.tracing.program import Program


def assert_inline(trace: Trace | Program, expected: str) -> None:
    """Compare with a golden given as a triple-quoted string; EXPECTTEST_ACCEPT=1 rewrites it."""
    __tracebackhide__ = True
    if not isinstance(trace, Trace):
        trace = trace_program(trace)
    if trace.errors:
        raise AssertionError(findings_text(trace))
    explanation = ""
    with contextlib.suppress(FormatError):
        old = parse_golden(expected, header=False)
        if not (changes := compare(old, Golden.of(trace, keep_ranks=True))):
            return
        explanation = findings_text(trace.with_findings(changes)) + "\n\n"
    try:
        expecttest.assert_expected_inline(Golden.of(trace).body(comments=False), expected, skip=1)
    except AssertionError as error:
        raise AssertionError(f"{explanation}{error}") from None
