"""Collectives that are probably waste or a mistake."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from meshtrace.ir import Collective, Schedule, Trace
from meshtrace.ir.finding import Problem
from meshtrace.ir.notation import place_of

LintCode = Literal[
    "implicit-redistribute", "dead-collective", "duplicate-collective", "unwaited", "cpu-fallback"
]


@dataclass(frozen=True, slots=True)
class Lint(Problem):
    """One place in the model, with the calls that it makes in all layers."""

    code: LintCode
    calls: Sequence[Collective]
    ranks: tuple[int, ...]
    mesh: Mapping[str, int]
    #: For a duplicate: the line of the call that it repeats.
    first_sent_at: str | None


def _suspects(
    schedule: Schedule, read_elsewhere: set[Hashable]
) -> Iterator[tuple[LintCode, str | None, Collective]]:
    for index, call in enumerate(schedule.collectives):
        cause = call.cause
        if cause and cause.recomputed:
            continue  # Its first run has been judged already.
        if cause and cause.cpu_fallback:
            yield "cpu-fallback", None, call
        if cause and cause.kind == "implicit":
            yield "implicit-redistribute", None, call
        if cause and cause.by in ("FSDP", "pipelining"):
            continue  # FSDP gathers again and ahead of need by design, and stages only synchronise.
        if call.unused and place_of(call) not in read_elsewhere:
            yield "dead-collective", None, call
        if call.repeats and call.repeats <= index:
            yield "duplicate-collective", schedule.collectives[index - call.repeats].source, call
        if call.wait is None and schedule.finished:
            yield "unwaited", None, call


def lint(trace: Trace) -> Iterator[Lint]:
    for schedule in trace.schedules:
        # A result that one rank logs is not waste on the others.
        has_unused = any(call.unused for call in schedule.collectives)
        others = [other for other in trace.schedules if has_unused and other is not schedule]
        read = {place_of(c) for other in others for c in other.collectives if not c.unused}
        places: dict[tuple[LintCode, str | None, Hashable], list[Collective]] = defaultdict(list)
        for code, first_sent_at, call in _suspects(schedule, read):
            places[code, first_sent_at, place_of(call)].append(call)
        for (code, first_sent_at, _), calls in places.items():
            yield Lint(code, calls, schedule.ranks, trace.mesh, first_sent_at)
