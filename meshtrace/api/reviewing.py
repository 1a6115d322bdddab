"""The checks that every trace gets, and the one comparison with its goldens."""

from collections.abc import Mapping
from typing import get_args

import msgspec

from meshtrace.errors import FormatError
from meshtrace.estimating.allocator import reserved_for
from meshtrace.estimating.estimator import estimate_of
from meshtrace.estimating.hardware import Hardware
from meshtrace.graph_checks.agreement import check_agreement, find_stranded
from meshtrace.graph_checks.branches import check_branches
from meshtrace.graph_checks.goldens.owners import Owner
from meshtrace.graph_checks.goldens.store import Slot, Update, check_goldens
from meshtrace.graph_checks.lints import LintCode, lint
from meshtrace.graph_checks.memory import check_memory
from meshtrace.graph_checks.pairs import pairs_in
from meshtrace.graph_checks.policies import Policies, check_budgets, is_complete, judged
from meshtrace.graph_checks.replicas import check_replicas
from meshtrace.ir import Finding, Trace
from meshtrace.ir.finding import Problem, merge_findings, merge_modules
from meshtrace.ir.lineage import Lineage
from meshtrace.ir.tape import Tape
from meshtrace.reports.wording import findings_of, word
from meshtrace.reports.wording.goldens import with_way_to_accept

#: Worked out afresh for a saved trace, whose policy may have changed since.
_RECOMPUTED = (*get_args(LintCode), "budget", "out-of-memory")
#: With one of these, a replay would only find the same fault again.
_SETTLE_AGREEMENT = ("rank-mismatch", "deadlock", "invalid-call")
#: With one of these, calls do not pair up between ranks.
_SPOIL_VALUES = (*_SETTLE_AGREEMENT, "rank-failed", "rank-timeout", "unknown-collective")


def review(
    trace: Trace,
    policies: Policies,
    problems: tuple[Problem, ...] = (),
    lineages: Mapping[int, Lineage] | None = None,
) -> Trace:
    """The trace with all its findings. ``problems`` are what went wrong while it was made."""
    kept = (finding for finding in trace.findings if finding.code not in _RECOMPUTED)
    trace = msgspec.structs.replace(trace, findings=(*findings_of(problems), *kept))
    findings = list(policies.applied_to(trace.findings))
    if trace.from_dumps:  # Its calls lack most of what the checks compare.
        return msgspec.structs.replace(trace, findings=tuple(findings))
    if not any(finding.code in _SETTLE_AGREEMENT for finding in findings):
        findings += findings_of(check_agreement(trace))
    if not any(finding.severity == "error" for finding in findings):
        findings += findings_of(find_stranded(trace))
    if lineages and not any(finding.code in _SPOIL_VALUES for finding in findings):
        findings = _with_values_compared(findings, trace, policies, lineages)
    lints = (judged(word(each), each.verdict) for each in lint(trace, policies))
    findings += merge_findings(finding for kept in lints for finding in kept)
    if is_complete(trace):
        findings += findings_of(check_budgets(trace, policies))
    return msgspec.structs.replace(trace, findings=merge_modules(findings))


def with_memory_checked(
    trace: Trace, policies: Policies, tapes: Mapping[int, Tape], hardware: Hardware | None
) -> Trace:
    """For a reviewed trace. It gets an estimate if there is hardware, and its ranks all ended."""
    if not is_complete(trace) or any(each.code in _SPOIL_VALUES for each in trace.findings):
        return trace
    if tapes and hardware:
        trace = msgspec.structs.replace(trace, estimate=estimate_of(trace, tapes, hardware))
    budgets = policies.memory_budgets
    reserved = {rank: reserved_for(tape).bytes for rank, tape in tapes.items() if budgets}
    return trace.with_findings(findings_of(check_memory(trace, budgets, reserved)))


def _with_values_compared(
    findings: list[Finding], trace: Trace, policies: Policies, lineages: Mapping[int, Lineage]
) -> list[Finding]:
    def is_allowed(module: str, source: str | None) -> bool:
        return policies.verdict("replicas-diverge", module, source) == "allow"

    diverged = findings_of(check_replicas(pairs_in(trace, lineages), is_allowed))
    # Once weights differ, so does all that is computed from them.
    branches = () if diverged else findings_of(check_branches(trace, lineages))
    judged_reads = {finding.source for finding in branches}
    others = (f for f in findings if f.code != "value-dependent" or f.source not in judged_reads)
    return [*diverged, *policies.applied_to(branches), *others]


def hold_against_goldens(
    trace: Trace, slot: Slot, *, graphs: bool, accept: str, update: Update | None, owner: Owner
) -> Trace:
    """Add a finding for each difference or, given an ``update``, plan there what to write.

    ``accept`` is the command that would update the goldens.
    """
    if update is not None:
        if not trace.errors:
            update.plan(trace, slot, graphs=graphs, owner=owner)
        return trace
    if not is_complete(trace):
        return trace
    try:
        problems = check_goldens(trace, slot, graphs=graphs)
    except FormatError as error:
        cause = f"{error.cause}\nTo replace it: {accept}"
        raise FormatError(error.path, error.line, cause) from None
    return trace.with_findings(with_way_to_accept(problems, accept))
