"""The warnings about single collectives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from meshtrace.graph_checks.budgets.policies import Verdict
from meshtrace.ir import Collective, Finding
from meshtrace.ir.collective import format_call
from meshtrace.ir.cost import bytes_sent, format_bytes
from meshtrace.ir.finding import Problem
from meshtrace.ir.modules import common_module
from meshtrace.ir.notation import format_origin
from meshtrace.ir.remedies import fitted

LintCode = Literal[
    "implicit-redistribute", "dead-collective", "duplicate-collective", "unwaited", "cpu-fallback"
]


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
        "To see what the GPUs run, {a GPU}.",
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


@dataclass(frozen=True, slots=True)
class Lint(Problem):
    """One place in the model, with the calls that it makes in all layers."""

    code: LintCode
    calls: Sequence[Collective]
    ranks: tuple[int, ...]
    mesh: Mapping[str, int]
    #: For a duplicate: the line of the call that it repeats.
    first_sent_at: str | None
    verdict: Verdict
    is_job: bool = False

    def finding(self) -> Finding:
        calls, first = self.calls, self.calls[0]
        headline, remedy = _TEXTS[self.code]
        op = ((first.cause and first.cause.op) or "").removesuffix(".default")
        headline = headline.format(op=op, call=format_call(first), first=self.first_sent_at)
        sent = format_bytes(sum(bytes_sent(call, self.mesh) or 0 for call in calls))
        times = f"  (times {len(calls):,})" if len(calls) > 1 else ""
        lines = [
            f"{headline}, {sent} a step",
            f"  {first.phase}  {first}{times}",
            f"    {format_origin(calls)}",
            f"  {fitted(remedy, is_job=self.is_job)}",
        ]
        if self.code == "unwaited" and first.cause and first.cause.recomputed:
            lines[-1] = f"  {_REPLAY_REMEDY}"
        finding = Finding.of(self.code, "\n".join(lines), ranks=self.ranks, source=first.source)
        return msgspec.structs.replace(finding, module=common_module(call.module for call in calls))
