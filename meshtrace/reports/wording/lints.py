"""The warnings about single collectives, and ``budget``."""

import msgspec

from meshtrace.graph_checks.lints import Lint
from meshtrace.graph_checks.policies import BudgetBroken, Uncheckable
from meshtrace.ir import Finding
from meshtrace.ir.collective import format_call
from meshtrace.ir.cost import bytes_sent, format_bytes
from meshtrace.ir.modules import common_module
from meshtrace.ir.notation import format_origin
from meshtrace.reports.wording.base import word

#: For each code, the headline and the remedy.
_TEXTS = {
    "implicit-redistribute": (
        "{op} forces {call}",
        "Give the op placements that it can work on, or call redistribute first to say that this "
        "is meant.",
    ),
    "dead-collective": (
        "nothing reads the result of {call}",
        "Remove it. If an in-place op caused it, that op wrote to a temporary copy and is lost: "
        "use an out-of-place op, or work on to_local().",
    ),
    "duplicate-collective": (
        "{call} sends again what {first} has sent",
        "Communicate once and reuse the result; for a module's input, PrepareModuleInput does "
        "that.",
    ),
    "cpu-fallback": (
        "GPUs would run an all_to_all in place of {call}",
        'Set device="cuda" on the program to trace what the GPU job runs.',
    ),
    "unwaited": (
        "nothing waits for {call}",
        "Wait on its handle or its result, or drop async_op=True.",
    ),
}
_REPLAY_REMEDY = (
    "Checkpointing replays it, and the replay stops as soon as it has what backward needs. Wait "
    "right after the call, or pass early_stop=False to checkpoint."
)


@word.register
def lint(problem: Lint) -> Finding:
    calls, first = problem.calls, problem.calls[0]
    headline, remedy = _TEXTS[problem.code]
    op = ((first.cause and first.cause.op) or "").removesuffix(".default")
    headline = headline.format(op=op, call=format_call(first), first=problem.first_sent_at)
    sent = format_bytes(sum(bytes_sent(call, problem.mesh) or 0 for call in calls))
    times = f"  (times {len(calls):,})" if len(calls) > 1 else ""
    lines = [
        f"{headline}, {sent} a step",
        f"  {first.phase}  {first}{times}",
        f"    {format_origin(calls)}",
        f"  {remedy}",
    ]
    if problem.code == "unwaited" and first.cause and first.cause.recomputed:
        lines[-1] = f"  {_REPLAY_REMEDY}"
    finding = Finding.of(problem.code, "\n".join(lines), ranks=problem.ranks, source=first.source)
    return msgspec.structs.replace(finding, module=common_module(call.module for call in calls))


@word.register
def uncheckable(problem: Uncheckable) -> Finding:
    why = {
        "no such module": f"there is no module {problem.name!r}",
        "axis of two meshes": f"the model has a mesh of its own, whose {problem.name!r} is not "
        "the program's",
    }[problem.because]
    return Finding.of("budget", f'"{problem.rule}" cannot be checked: {why}', source=problem.source)


@word.register
def budget(problem: BudgetBroken) -> Finding:
    return Finding.of("budget", problem.breach, ranks=problem.ranks, source=problem.source)
