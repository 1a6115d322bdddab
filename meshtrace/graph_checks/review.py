"""The checks that every trace gets, and which of their warnings count."""

from collections.abc import Collection

import msgspec

from meshtrace.errors import require_one_of
from meshtrace.graph_checks.agreement import check_agreement
from meshtrace.ir import ERROR_CODES, WARNING_CODES, Trace


def check_codes(forbid: Collection[str], allow: Collection[str]) -> None:
    for code in forbid:
        if code not in ERROR_CODES:
            require_one_of("warning", code, WARNING_CODES)
    for code in allow:
        require_one_of("warning", code, WARNING_CODES)


def review(trace: Trace, *, forbid: Collection[str] = (), allow: Collection[str] = ()) -> Trace:
    """Add our findings, make forbidden warnings errors, and drop allowed ones."""
    if not any(finding.code in ("rank-mismatch", "deadlock") for finding in trace.findings):
        trace = trace.with_findings(check_agreement(trace))
    findings = tuple(
        msgspec.structs.replace(finding, severity="error") if finding.code in forbid else finding
        for finding in trace.findings
        if finding.code in forbid or finding.severity == "error" or finding.code not in allow
    )
    return msgspec.structs.replace(trace, findings=tuple(dict.fromkeys(findings)))


def is_complete(trace: Trace) -> bool:
    """Whether the schedules are all that the ranks run. Otherwise a diff would only mislead."""
    gaps = ("rank-failed", "rank-timeout", "unknown-collective")
    finished = all(schedule.finished for schedule in trace.schedules)
    return finished and not any(finding.code in gaps for finding in trace.findings)
