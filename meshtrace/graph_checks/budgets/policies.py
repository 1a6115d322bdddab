"""What policies ask of a trace: their budgets, and which warnings count."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import msgspec

from meshtrace.graph_checks.budgets.problems import BudgetBroken, Uncheckable
from meshtrace.ir import Finding, Trace
from meshtrace.ir.budget import MEMORY, Budget, Policy
from meshtrace.ir.finding import Problem
from meshtrace.ir.modules import module_matcher
from meshtrace.ir.rules import Rule
from meshtrace.ir.selection import Selection

Verdict = Literal["allow", "forbid"] | None


class Policies:
    """Several policies, the strongest first."""

    def __init__(self, *policies: Policy) -> None:
        budgets = [Budget.parse(text) for policy in policies for text in policy.budgets]
        self.budgets = [each for each in budgets if each.kind != MEMORY]
        self.memory_budgets = [each for each in budgets if each.kind == MEMORY]
        texts = (text for policy in policies for text in (*policy.forbid, *policy.allow))
        self.rules_with_files = [text for text in texts if Rule.parse(text).file]
        self._rules: list[Sequence[tuple[Rule, Verdict]]] = [
            [
                *((Rule.parse(text), "forbid") for text in policy.forbid),
                *((Rule.parse(text), "allow") for text in policy.allow),
            ]
            for policy in policies
        ]

    def verdict(self, code: str, module: str | None, *sources: str | None) -> Verdict:
        """Return whether a finding is allowed, forbidden or neither.

        The first policy that speaks of a finding decides, by its narrowest rule.
        """
        for rules in self._rules:
            fitting = [r for r in rules if any(r[0].covers(code, module, each) for each in sources)]
            if fitting:
                return max(fitting, key=lambda each: each[0].narrowness)[1]
        return None

    def allows_replicas_to_differ(self, module: str, source: str | None) -> bool:
        return self.verdict("replicas-diverge", module, source) == "allow"

    def allows_growth(self, source: str | None) -> bool:
        return self.verdict("memory-grows", None, source) == "allow"

    def applied_to(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        for each in findings:
            yield from judged(each, self.verdict(each.code, each.module, each.source))


def judged(finding: Finding, verdict: Verdict) -> list[Finding]:
    if verdict == "forbid":
        return [msgspec.structs.replace(finding, severity="error")]
    return [] if verdict == "allow" else [finding]


def check_budgets(trace: Trace, policies: Policies) -> Iterator[Problem]:
    disputed = {axis for each in trace.schedules for axis in each.disputed_axes}
    for budget in policies.budgets:
        if budget.axis in disputed:
            yield Uncheckable(budget.text, "axis of two meshes", budget.axis, trace.source)
            continue
        axes = trace.axis_sizes
        for schedule in trace.schedules:
            calls = Selection(schedule.of_step(), axes, schedule.modules)
            for breach, source in calls.breaches(budget):
                yield BudgetBroken(breach, schedule.ranks, source or trace.source)
    # Only the program's own rules are held to its modules, as the others serve many programs.
    modules = {name for schedule in trace.schedules for name in schedule.modules}
    for text in trace.policy.forbid:
        if (name := Rule.parse(text).module) and not any(map(module_matcher(name).match, modules)):
            yield Uncheckable(text, "no such module", name, trace.source)


def is_complete(trace: Trace) -> bool:
    """Whether the schedules are all that the ranks run. Otherwise a diff would only mislead."""
    gaps = ("rank-failed", "rank-timeout", "unknown-collective")
    finished = all(schedule.finished for schedule in trace.schedules)
    return finished and not any(finding.code in gaps for finding in trace.findings)
