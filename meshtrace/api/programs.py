"""The functions that take a program object."""

import math
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from meshtrace.api import runners
from meshtrace.config import load_config
from meshtrace.errors import RankError, UsageError
from meshtrace.graph_checks.review import review
from meshtrace.ir import Trace
from meshtrace.reports.progress import ProgressLine
from meshtrace.tracing.loading import load_packed, pack
from meshtrace.tracing.processes import gang
from meshtrace.tracing.processes.client import Job, Progress
from meshtrace.tracing.processes.supervision import failure_findings
from meshtrace.tracing.program import Program, Ranks, check_mesh, require_program
from meshtrace.tracing.verifying.verifier import Verifier

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


def trace(
    program: Program, ranks: Ranks = "auto", *, real: bool = False, timeout: float | None = None
) -> Trace:
    """Trace a program, each rank in a process of its own: fake ones, or with ``real`` on gloo.

    What goes wrong in the program comes back as findings, not as exceptions. ``timeout`` is the
    seconds that a rank may take.
    """
    return _run_program(program, timeout, partial(runners.tracing, ranks, real))


def verify(
    program: Program,
    backend: str = "aot_eager",
    *,
    timeout: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Trace:
    """Run a program on gloo ranks, and compare its outputs and gradients with its reference."""
    return _run_program(program, timeout, partial(runners.verifying, Verifier(backend, rtol, atol)))


def _run_program(
    program: Program,
    timeout: float | None,
    choose: Callable[[float | None, Progress], runners.Runner],
) -> Trace:
    outline, config = require_program(program).outline(), load_config()
    with ProgressLine() as progress:
        runner = choose(config.timeout if timeout is None else timeout, progress)
        name, packed = outline.name, pack(program)
        with Job(load_packed, name, packed, label=name, progress=progress, real=runner.real) as job:
            (result,) = runner.run(job, [outline])
    if isinstance(result, UsageError):
        raise result
    return review(result, settings=config.policy)


def run(
    fn: Callable[["DeviceMesh"], T], mesh: Mapping[str, int], timeout: float = gang.DEFAULT_TIMEOUT
) -> list[T]:
    """Call ``fn(mesh)`` on real gloo ranks over loopback, and return the results by rank.

    If a rank raises, dies or is not done after ``timeout`` seconds, RankError names it.
    """
    if not callable(fn):
        raise UsageError(f"run takes a function of the mesh, not a {type(fn).__name__}")
    check_mesh(mesh)
    runners.check_timeout(timeout)
    name, world_size = getattr(fn, "__name__", "the function"), math.prod(mesh.values())
    gang.require_room(name, mesh, world_size)
    with (
        ProgressLine() as progress,
        Job(load_packed, name, pack(fn), label=name, progress=progress, real=True) as job,
    ):
        ranks = gang.run_gang(
            job,
            "meshtrace.tracing.gloo_rank:call_function",
            (name, dict(mesh)),
            world_size=world_size,
            timeout=timeout,
            progress=progress,
        )
    if findings := failure_findings({n: rank.outcome for n, rank in enumerate(ranks)}, None):
        raise RankError(findings)
    return [pickle.loads(rank.outcome) for rank in ranks]
