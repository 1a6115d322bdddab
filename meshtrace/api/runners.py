"""The three ways to run a job's programs: on fake ranks, on gloo, and against a reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from meshtrace.errors import UsageError
from meshtrace.graph_checks.agreement import check_agreement
from meshtrace.ir import Trace
from meshtrace.tracing.processes.client import Job, Progress
from meshtrace.tracing.program import Outline, Ranks
from meshtrace.tracing.real import RealRun
from meshtrace.tracing.tracer import DEFAULT_TIMEOUT, trace_on_fake_ranks
from meshtrace.tracing.verifying.verifier import Verifier

#: Inductor on a cold cache can take much of this.
REAL_TIMEOUT = 300.0


@dataclass(frozen=True)
class Runner:
    #: A program that cannot run gives its error in place of a trace, so that the others still do.
    run: Callable[[Job, Sequence[Outline]], Iterator[Trace | UsageError]]
    real: bool
    #: What to say of a saved trace, if this runner cannot take one.
    needs_program: str | None = None


def check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise UsageError(f"the timeout must be a number of seconds above 0; got {timeout!r}")


def tracing(ranks: Ranks, real: bool, timeout: float | None, progress: Progress) -> Runner:
    check_timeout(timeout)
    if not real:
        limit = timeout or DEFAULT_TIMEOUT
        return Runner(
            lambda job, each: trace_on_fake_ranks(job, each, ranks, limit, progress), False
        )
    if ranks not in ("auto", "all"):
        raise UsageError("a real run needs all its ranks, so it takes no list of them")
    return _on_gloo(RealRun.trace, timeout, progress, "--real")


def verifying(verifier: Verifier, timeout: float | None, progress: Progress) -> Runner:
    check_timeout(timeout)
    return _on_gloo(verifier.verify, timeout, progress, "verify")


def _on_gloo(
    action: Callable[[RealRun, Outline], Trace],
    timeout: float | None,
    progress: Progress,
    name: str,
) -> Runner:
    def run(job: Job, outlines: Sequence[Outline]) -> Iterator[Trace | UsageError]:
        real = RealRun(job, check_agreement, timeout or REAL_TIMEOUT, progress)
        for outline in outlines:
            try:
                yield action(real, outline)
            except UsageError as error:
                yield error

    return Runner(run, True, f"{name} runs a program, and this is a saved trace")
