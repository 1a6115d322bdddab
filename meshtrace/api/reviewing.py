"""The checks that every trace gets, and the one comparison with its goldens."""

from collections.abc import Sequence
from typing import get_args

import msgspec

from meshtrace.errors import FormatError
from meshtrace.estimating.allocator import reserved_for
from meshtrace.estimating.calibrating import calibrated
from meshtrace.estimating.estimator import estimate_of
from meshtrace.estimating.hardware import Hardware
from meshtrace.estimating.memory_check import check_memory
from meshtrace.graph_checks.budgets.policies import Policies, check_budgets, is_complete, judged
from meshtrace.graph_checks.goldens.owners import Owner
from meshtrace.graph_checks.goldens.problems import with_way_to_accept
from meshtrace.graph_checks.goldens.store import Slot, Update, check_goldens
from meshtrace.graph_checks.hangs.agreement import check_agreement, find_stranded
from meshtrace.graph_checks.hangs.later_steps import check_later_steps
from meshtrace.graph_checks.hangs.new_groups import check_new_groups
from meshtrace.graph_checks.hangs.shared_gpus import check_shared_gpus
from meshtrace.graph_checks.lints.check import lint
from meshtrace.graph_checks.lints.problems import Lint, LintCode
from meshtrace.ir import WARNING_CODES, Trace
from meshtrace.ir.finding import Problem, findings_of, merge_findings, merge_modules
from meshtrace.ir.lineage import Lineage
from meshtrace.ir.profiles import Profile
from meshtrace.loop_checks.branches.check import check_branches, check_later_branches
from meshtrace.loop_checks.branches.outcomes import LaterReads, TriedReads
from meshtrace.loop_checks.data.batches import Batches
from meshtrace.loop_checks.data.check import check_data
from meshtrace.loop_checks.memory.check import check_growth
from meshtrace.loop_checks.memory.running_out import with_growth
from meshtrace.loop_checks.memory.uncounted import sure_tapes, with_uncounted
from meshtrace.loop_checks.replicas.check import check_replicas
from meshtrace.loop_checks.replicas.inputs import Claims, check_inputs
from meshtrace.loop_checks.replicas.later import LaterReplicas, LaterWeights
from meshtrace.loop_checks.replicas.overwrites import Overwrites
from meshtrace.loop_checks.replicas.pairs import pairs_in
from meshtrace.loop_checks.replicas.rates import Rates, by_their_rates, check_rates
from meshtrace.loop_checks.unreached.check import with_unreached
from meshtrace.loop_checks.weights.check import check_untrained
from meshtrace.tracing.assembly import with_first_steps
from meshtrace.tracing.reach import later_failures, with_reach
from meshtrace.tracing.results import Run

#: Worked out afresh for a saved trace, whose policy may have changed since.
_RECOMPUTED = (*get_args(LintCode), "budget", "out-of-memory")
#: With one of these, a replay would only find the same fault again.
_SETTLE_AGREEMENT = {"rank-mismatch", "deadlock", "invalid-call"}
#: With one of these, calls do not pair up between ranks.
_SPOIL_VALUES = {*_SETTLE_AGREEMENT, "rank-failed", "rank-timeout", "unknown-collective"}


def review(run: Run, policies: Policies) -> Trace:
    """Return the run's trace with all its findings."""
    trace, reads = run.trace, run.reports(TriedReads)
    seen = [finding for finding in trace.findings if finding.code not in _RECOMPUTED]
    problems = [*run.problems, *check_new_groups(run), *check_shared_gpus(run)]

    def codes() -> set[str]:
        return {each.code for each in seen} | {each.code for each in problems}

    lints: list[Lint] = []
    is_partial = trace.from_dumps or trace.from_profiles
    if not is_partial:  # Its calls lack most of what these checks compare.
        if not codes() & _SETTLE_AGREEMENT:
            problems += check_agreement(trace)
        if codes() <= set(WARNING_CODES):
            problems += find_stranded(trace)
        later: list[Problem] = [*later_failures(run)]
        hangs = check_later_steps(run) if codes() <= set(WARNING_CODES) else ()
        later += hangs
        lineages = {} if codes() & _SPOIL_VALUES else run.reports(Lineage)
        pairs, may_differ = pairs_in(trace, lineages), policies.allows_replicas_to_differ
        diverged: Sequence[Problem] = list(check_inputs(pairs, run.reports(Claims), may_differ))
        afterwards = LaterReplicas(run.reports(LaterWeights), run.reports(Overwrites))
        diverged = diverged or [
            each for each in check_replicas(pairs, may_differ) if not afterwards.agree_again(each)
        ]
        diverged = by_their_rates(diverged, pairs, run.reports(Rates), may_differ)
        if lineages:
            later += check_data(trace, pairs, run.reports(Batches))
            later += (*check_untrained(run), *check_growth(run))
        # Once weights differ, so does all that is computed from them.
        problems[:0] = (*diverged, *check_branches(trace, reads, {} if diverged else lineages))
        if codes() | {each.code for each in later} <= set(WARNING_CODES):
            later += (
                check_rates(pairs, run.reports(Rates), may_differ)
                or afterwards.problems(pairs, may_differ)
                or check_later_branches(trace, run.reports(LaterReads), lineages, may_differ)
            )
        if codes() <= set(WARNING_CODES):
            trace = with_first_steps(trace, run.steps)
        lints += lint(trace, policies)
        problems += later
        trace = with_unreached(with_reach(trace, run, findings_of(hangs)), run)

    findings = list(policies.applied_to((*findings_of(problems), *seen)))
    findings += merge_findings(
        kept for each in lints for kept in judged(each.finding(), each.verdict)
    )
    balanced = {each.chosen_at: each for own in reads.values() for each in own.balanced}
    trace = msgspec.structs.replace(
        trace, findings=tuple(findings), stand_ins=tuple(balanced.values()) or trace.stand_ins
    )
    if is_complete(trace) and not is_partial:
        findings += findings_of(check_budgets(trace, policies))
    return msgspec.structs.replace(trace, findings=merge_modules(findings))


def with_memory_checked(
    trace: Trace,
    policies: Policies,
    run: Run,
    hardware: Hardware | None,
    profile: Profile | None = None,
) -> Trace:
    """Add an estimate to a reviewed trace whose ranks all ended, and check its memory."""
    if not is_complete(trace) or any(each.code in _SPOIL_VALUES for each in trace.findings):
        return trace
    tapes, may_grow = sure_tapes(run), policies.allows_growth
    if tapes and hardware:
        estimate = (
            calibrated(trace, tapes, hardware, profile)
            if profile
            else estimate_of(trace, tapes, hardware)
        )
        estimate = with_growth(with_uncounted(estimate, run), run, may_grow)
        trace = msgspec.structs.replace(trace, estimate=estimate)
    budgets = policies.memory_budgets
    reserved = {rank: reserved_for(tape).bytes for rank, tape in tapes.items() if budgets}
    return trace.with_findings(findings_of(check_memory(trace, budgets, reserved, may_grow)))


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
