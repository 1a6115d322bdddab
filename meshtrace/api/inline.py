"""A golden that lives in the test's own source."""

import contextlib

import expecttest

from meshtrace.api.programs import trace as trace_program
from meshtrace.errors import FormatError
from meshtrace.graph_checks.goldens.diff import compare
from meshtrace.graph_checks.goldens.golden_format import Golden, parse_golden
from meshtrace.ir import Trace
from meshtrace.ir.finding import findings_of
from meshtrace.reports.text import findings_text
from meshtrace.workloads.jobs import Job
from meshtrace.workloads.programs import Program


def assert_inline(trace: Trace | Program | Job, expected: str) -> None:
    """Compare a schedule with a golden that stands in the test's own source.

    Args:
        trace: A trace, or a program or job to trace.
        expected: The golden, as a triple-quoted string; without a header it has format 1. A run
            with ``EXPECTTEST_ACCEPT=1`` rewrites it.

    Raises:
        AssertionError: If the trace has an error finding, or communicates otherwise.

    Example:
        >>> meshtrace.assert_inline(tp_mlp, '''
        ...     mesh dp=2 tp=2
        ...     forward
        ...       all_reduce(sum) tp  f32[4,8] -> f32[4,8]
        ...     backward
        ...       all_reduce(sum) tp  f32[4,8] -> f32[4,8]
        ... ''')
    """
    __tracebackhide__ = True
    if not isinstance(trace, Trace):
        trace = trace_program(trace)
    if trace.errors:
        raise AssertionError(findings_text(trace))
    explanation = ""
    with contextlib.suppress(FormatError):
        old = parse_golden(expected, needs_header=False)
        if not (changes := compare(old, Golden.of(trace, keep_ranks=True))):
            return
        explanation = findings_text(trace.with_findings(findings_of(changes))) + "\n\n"
    try:
        expecttest.assert_expected_inline(Golden.of(trace).text(comments=False), expected, skip=1)
    except AssertionError as error:
        raise AssertionError(f"{explanation}{error}") from None
