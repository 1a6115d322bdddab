"""Run the reference, then the ranks, and turn their comparisons into findings."""

import pickle
from collections import defaultdict
from dataclasses import dataclass, replace

import msgspec

from meshtrace.errors import require_one_of
from meshtrace.ir import Finding, Trace
from meshtrace.ir.notation import name_ranks, plural
from meshtrace.tracing.program import Outline, check_tolerance
from meshtrace.tracing.real import RealRun
from meshtrace.tracing.verifying.results import Comparison, Difference

BACKENDS = ("eager", "aot_eager", "inductor")
_TASKS = "meshtrace.tracing.verifying.rank"
_MAX_FINDINGS = 10
_Wrong = dict[str, dict[int, Difference]]


@dataclass(frozen=True)
class Verifier:
    backend: str
    rtol: float | None = None
    atol: float | None = None
    #: Whether the backward starts from random gradients instead of ones.
    varied: bool = False

    def __post_init__(self) -> None:
        require_one_of("backend", self.backend, BACKENDS)
        check_tolerance(self.rtol, self.atol)

    def verify(self, run: RealRun, outline: Outline) -> Trace:
        run.require_room(outline, with_reference=True)
        trace, has_backward = self._pass(run, outline)
        if trace.errors or not has_backward:
            return trace
        return trace.with_findings(replace(self, varied=True)._pass(run, outline)[0].errors)

    def _pass(self, run: RealRun, outline: Outline) -> tuple[Trace, bool]:
        single = replace(outline, mesh=dict.fromkeys(outline.mesh, 1))
        failed, (reference,) = run.gang(single, f"{_TASKS}:run_reference", self.varied)
        if failed.errors:
            # The ranks come first: the same fault in them is the one to show, with its ranks.
            trace, _, _ = self._compare(run, outline, self.backend, pickle.dumps({}))
            hint = "\n  Unless reference= is given, that is this program on a mesh of one rank."
            (error,) = failed.errors
            message = error.message.replace("rank 0", "the reference", 1) + hint
            own = msgspec.structs.replace(error, message=message, ranks=())
            return trace if trace.errors else trace.with_findings([own]), False

        trace, wrong, has_backward = self._compare(run, outline, self.backend, reference)
        if not wrong:
            return trace, has_backward
        eager = None if self.backend == "eager" else self._compare(run, outline, "eager", reference)
        findings = [
            self._finding(name, ranks, self._blame(name, eager), trace.source)
            for name, ranks in wrong.items()
        ]
        if rest := list(wrong)[_MAX_FINDINGS:]:
            last = findings[_MAX_FINDINGS - 1]
            note = f"\n  {plural(len(rest), 'more tensor')} wrong, starting with {rest[0]}."
            findings[_MAX_FINDINGS - 1 :] = [
                msgspec.structs.replace(last, message=last.message + note)
            ]
        return trace.with_findings(findings), has_backward

    def _compare(
        self, run: RealRun, outline: Outline, backend: str, reference: bytes
    ) -> tuple[Trace, _Wrong, bool]:
        tolerance = (self.rtol, self.atol)
        trace, outcomes = run.gang(
            outline, f"{_TASKS}:compare_rank", backend, self.varied, reference, tolerance
        )
        if trace.errors:
            return trace, {}, False
        results = [msgspec.json.decode(outcome, type=Comparison) for outcome in outcomes]
        wrong: _Wrong = defaultdict(dict)
        for rank, result in enumerate(results):
            for name, difference in result.differences.items():
                wrong[name][rank] = difference
        compared = {name for result in results for name in result.compared}
        for rank, result in enumerate(results):
            for name in (name for name in result.absent if name not in compared):
                wrong[name][rank] = Difference(None, "None", "a value")
        if not compared and not wrong:
            nothing = Difference(None, "empty", "nothing either, so nothing was compared")
            wrong["output"] = dict.fromkeys(range(len(results)), nothing)
        return (
            msgspec.structs.replace(trace, torch=results[0].torch),
            wrong,
            any(r.has_backward for r in results),
        )

    def _blame(self, name: str, eager: tuple[Trace, _Wrong, bool] | None) -> str:
        if eager is None:
            return "This was the eager distributed run, so the fault is in the sharding."
        if eager[0].errors:
            return (
                f"The eager distributed run fails ({eager[0].errors[0].code}), so it cannot tell."
            )
        if name in eager[1]:
            return "The eager distributed run is wrong too, so the fault is in the sharding."
        return (
            f"The eager distributed run is right, so the fault is the compiler's ({self.backend})."
        )

    def _finding(
        self, name: str, ranks: dict[int, Difference], blame: str, source: str | None
    ) -> Finding:
        alike: dict[Difference, list[int]] = defaultdict(list)
        for rank, difference in ranks.items():
            alike[difference].append(rank)
        lines = [f"{name} is wrong on {name_ranks(sorted(ranks))}"]
        for each in sorted(alike, key=lambda each: each.index or ())[:4]:
            where = "" if each.index is None else f"at {list(each.index)} "
            got = "missing" if each.got == "None" else each.got
            values = f"it is {got}; the reference has {each.expected}"
            lines.append(f"  {name_ranks(alike[each])}: {where}{values}")
            lines += [f"    wrong there: {each.detail}"] if each.detail and len(lines) == 2 else []
        if self.varied:
            lines.append("  It is right for all-ones output gradients, and wrong for random ones.")
        code = "wrong-gradient" if name.startswith("the gradient") else "wrong-value"
        return Finding.of(code, "\n".join([*lines, f"  {blame}"]), ranks=ranks, source=source)
