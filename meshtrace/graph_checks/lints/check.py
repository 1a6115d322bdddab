"""Collectives that are probably waste or a mistake."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from meshtrace.graph_checks.budgets.policies import Policies, Verdict
from meshtrace.graph_checks.lints.problems import Lint, LintCode
from meshtrace.ir import Collective, Schedule, Trace
from meshtrace.ir.collective import unbucketed
from meshtrace.ir.notation import format_line, place_of

#: These gather again or ahead of need by design, or only synchronise.
_MANAGERS = ("FSDP", "pipelining", "DDP", "checkpoint")


def _suspects(
    schedule: Schedule, read_elsewhere: set[Hashable]
) -> Iterator[tuple[LintCode, str | None, Collective]]:
    for index, call in enumerate(schedule.collectives):
        if call.step == 0:
            continue  # A job's set-up runs once, and costs nothing next to its steps.
        cause = call.cause
        is_managed = cause is not None and cause.by in _MANAGERS
        # A job is stopped after its last step, and might have waited in the next.
        had_its_chance = schedule.steps is None or call.step < schedule.steps
        if call.wait is None and schedule.finished and had_its_chance and not is_managed:
            yield "unwaited", None, call
        for part in unbucketed(call):
            if part.cause and not part.cause.recomputed:
                if part.cause.cpu_fallback:
                    yield "cpu-fallback", None, part
                if part.cause.kind == "implicit":
                    yield "implicit-redistribute", None, part
        # The first run of a recomputed one has been judged already.
        if is_managed or (cause and cause.recomputed):
            continue
        if call.unused and place_of(call) not in read_elsewhere:
            yield "dead-collective", None, call
        back = call.repeats or 0
        first = schedule.collectives[index - back] if 0 < back <= index else None
        # A frozen weight is sharded to save memory, and so has to be gathered in each step.
        if first and (first.step == call.step or call.kind != "all_gather"):
            yield "duplicate-collective", format_line(first), call


def lint(trace: Trace, policies: Policies) -> Iterator[Lint]:
    """Yield a warning for each place in the model that has a suspect call.

    Layers for which the policies decide differently are told apart.
    """
    for schedule in trace.schedules:
        is_job = schedule.steps is not None
        # A result that one rank logs is not waste on the others.
        has_unused = any(call.unused for call in schedule.collectives)
        others = [other for other in trace.schedules if has_unused and other is not schedule]
        read = {place_of(c) for other in others for c in other.collectives if not c.unused}
        places = defaultdict[tuple[LintCode, str | None, Verdict, Hashable], list[Collective]](list)
        for code, first_sent_at, call in _suspects(schedule, read):
            verdict = policies.verdict(code, call.module, call.source, call.library)
            places[code, first_sent_at, verdict, place_of(call)].append(call)
        for (code, first_sent_at, verdict, _), calls in places.items():
            latest = [call for call in calls if call.step == calls[-1].step]
            yield Lint(code, latest, schedule.ranks, trace.mesh, first_sent_at, verdict, is_job)
