"""The checks that every trace gets, and the one comparison with its goldens."""

from typing import get_args

import msgspec

from meshtrace.errors import FormatError
from meshtrace.graph_checks.agreement import check_agreement
from meshtrace.graph_checks.goldens.store import Slot, Update, check_goldens
from meshtrace.graph_checks.lints import LintCode, lint
from meshtrace.graph_checks.policies import apply_policy, check_budgets, is_complete
from meshtrace.ir import Trace
from meshtrace.ir.budget import Policy
from meshtrace.ir.finding import Problem
from meshtrace.reports.wording import findings_of
from meshtrace.reports.wording.goldens import with_way_to_accept

#: Worked out afresh for a saved trace, whose policy may have changed since.
_RECOMPUTED = (*get_args(LintCode), "budget")


def review(trace: Trace, policy: Policy, problems: tuple[Problem, ...] = ()) -> Trace:
    """The trace with all its findings. ``problems`` are what went wrong while it was made."""
    kept = (finding for finding in trace.findings if finding.code not in _RECOMPUTED)
    trace = msgspec.structs.replace(trace, findings=(*findings_of(problems), *kept))
    found: list[Problem] = []
    if not any(finding.code in ("rank-mismatch", "deadlock") for finding in trace.findings):
        found += check_agreement(trace)
    found += lint(trace)
    if is_complete(trace):
        found += check_budgets(trace, policy)
    findings = apply_policy((*trace.findings, *findings_of(found)), policy)
    return msgspec.structs.replace(trace, findings=tuple(dict.fromkeys(findings)))


def hold_against_goldens(
    trace: Trace, slot: Slot, *, graphs: bool, accept: str, update: Update | None
) -> Trace:
    """Add a finding for each difference or, given an ``update``, plan there what to write.

    ``accept`` is the command that would update the goldens.
    """
    if update is not None:
        if not trace.errors:
            update.plan(trace, slot, graphs=graphs)
        return trace
    if not is_complete(trace):
        return trace
    try:
        problems = check_goldens(trace, slot, graphs=graphs)
    except FormatError as error:
        cause = f"{error.cause}\nTo replace it: {accept}"
        raise FormatError(error.path, error.line, cause) from None
    return trace.with_findings(with_way_to_accept(problems, accept))
