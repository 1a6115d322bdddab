"""What a policy asks of a trace: its budgets, and which warnings count."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec

from meshtrace.ir import Finding, Trace
from meshtrace.ir.budget import Budget, Policy
from meshtrace.ir.finding import Problem
from meshtrace.ir.selection import Selection


@dataclass(frozen=True, slots=True)
class BudgetBroken(Problem):
    #: As ``Selection.breaches`` puts it, so that a test's assertion and a finding read alike.
    breach: str
    ranks: tuple[int, ...]
    source: str | None


def check_budgets(trace: Trace, policy: Policy) -> Iterator[BudgetBroken]:
    for budget in map(Budget.parse, policy.budgets):
        for schedule in trace.schedules:
            calls = Selection(schedule.collectives, trace.mesh, schedule.modules)
            for breach, source in calls.breaches(budget):
                yield BudgetBroken(breach, schedule.ranks, source or trace.source)


def apply_policy(findings: Iterable[Finding], policy: Policy) -> Iterator[Finding]:
    """Drop the warnings that are allowed, and make errors of those that are forbidden."""
    for finding in findings:
        if finding.code in policy.forbid:
            yield msgspec.structs.replace(finding, severity="error")
        elif finding.code not in policy.allow:
            yield finding


def is_complete(trace: Trace) -> bool:
    """Whether the schedules are all that the ranks run. Otherwise a diff would only mislead."""
    gaps = ("rank-failed", "rank-timeout", "unknown-collective")
    finished = all(schedule.finished for schedule in trace.schedules)
    return finished and not any(finding.code in gaps for finding in trace.findings)
