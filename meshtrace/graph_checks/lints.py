"""Collectives that are probably waste or a mistake."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from meshtrace.ir import Collective, Finding, Schedule, Trace
from meshtrace.ir.cost import bytes_sent, format_bytes
from meshtrace.ir.finding import merge_findings
from meshtrace.ir.notation import format_call, format_origin, place_of

_FIXES = {
    "implicit-redistribute": "Give the op placements that it can work on, or call redistribute "
    "first to say that this is meant.",
    "dead-collective": "Remove it. If an in-place op caused it, that op wrote to a temporary copy "
    "and is lost: use an out-of-place op, or work on to_local().",
    "duplicate-collective": "Communicate once and reuse the result; for a module's input, "
    "PrepareModuleInput does that.",
    "cpu-fallback": 'Set device="cuda" on the program to trace what the GPU job runs.',
    "unwaited": "Wait on its handle or its result, or drop async_op=True.",
}


def _lints(
    schedule: Schedule, read_somewhere: set[Hashable]
) -> Iterator[tuple[str, str, Collective]]:
    for index, call in enumerate(schedule.collectives):
        cause = call.cause
        if cause and cause.recomputed:
            continue  # Its first run has been judged already.
        if cause and cause.cpu_fallback:
            yield "cpu-fallback", "GPUs would run an all_to_all in place of {}", call
        if cause and cause.kind == "implicit":
            yield (
                "implicit-redistribute",
                f"{(cause.op or '').removesuffix('.default')} forces {{}}",
                call,
            )
        if cause and cause.by in ("FSDP", "pipelining"):
            continue  # By design, one gathers again and ahead of need, and the other synchronises.
        if call.unused and place_of(call) not in read_somewhere:
            yield "dead-collective", "nothing reads the result of {}", call
        if call.repeats and call.repeats <= index:
            first = schedule.collectives[index - call.repeats]
            yield "duplicate-collective", f"{{}} sends again what {first.source} has sent", call
        if call.wait is None and schedule.finished:
            yield "unwaited", "nothing waits for {}", call


def lint(trace: Trace) -> tuple[Finding, ...]:
    """One finding for each place in the model, however many layers run it."""
    findings = []
    for schedule in trace.schedules:
        # A result that one rank logs is not waste on the others.
        others = (other for other in trace.schedules if other is not schedule)
        is_suspect = any(call.unused for call in schedule.collectives)
        read = (
            {place_of(c) for s in others for c in s.collectives if not c.unused}
            if is_suspect
            else set()
        )
        places: dict[tuple[str, str, Hashable], list[Collective]] = defaultdict(list)
        for code, headline, call in _lints(schedule, read):
            places[code, headline, place_of(call)].append(call)
        findings += [
            Finding.of(
                code,
                _message(code, headline, calls, trace),
                ranks=schedule.ranks,
                source=calls[0].source,
            )
            for (code, headline, _), calls in places.items()
        ]
    return merge_findings(findings)


def _message(code: str, headline: str, calls: Sequence[Collective], trace: Trace) -> str:
    sent = format_bytes(sum(bytes_sent(call, trace.mesh) or 0 for call in calls))
    times = f"  (times {len(calls):,})" if len(calls) > 1 else ""
    return "\n".join(
        [
            f"{headline.replace('{}', format_call(calls[0]), 1)}, {sent} a step",
            f"  {calls[0].phase}  {calls[0]}{times}",
            f"    {format_origin(calls)}",
            f"  {_FIXES[code]}",
        ]
    )
