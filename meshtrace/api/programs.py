"""The functions that take a program object."""

import math
import pickle
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

from meshtrace.config import load_config
from meshtrace.errors import RankError, UsageError
from meshtrace.graph_checks.review import review
from meshtrace.ir import Trace
from meshtrace.reports.progress import ProgressLine
from meshtrace.tracing.loading import load_packed, pack
from meshtrace.tracing.processes import gang
from meshtrace.tracing.processes.client import Job
from meshtrace.tracing.processes.supervision import failure_findings
from meshtrace.tracing.program import Program, Ranks, check_mesh, require_program
from meshtrace.tracing.tracer import DEFAULT_TIMEOUT, trace_on_fake_ranks

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


def trace(program: Program, ranks: Ranks = "auto", *, timeout: float | None = None) -> Trace:
    """Trace a program on fake ranks, each in a process of its own.

    What goes wrong in the program comes back as findings, not as exceptions. ``timeout`` is the
    seconds that each rank may take.
    """
    outline = require_program(program).outline()
    _check_timeout(timeout)
    config = load_config()
    limit = timeout or config.timeout or DEFAULT_TIMEOUT
    with (
        ProgressLine() as progress,
        Job(load_packed, outline.name, pack(program), label=outline.name, progress=progress) as job,
    ):
        (result,) = trace_on_fake_ranks(job, [outline], ranks, limit, progress)
    return review(result, forbid=config.forbid, allow=config.allow)


def run(
    fn: Callable[["DeviceMesh"], T], mesh: Mapping[str, int], timeout: float = gang.DEFAULT_TIMEOUT
) -> list[T]:
    """Call ``fn(mesh)`` on real gloo ranks over loopback, and return the results by rank.

    If a rank raises, dies or is not done after ``timeout`` seconds, RankError names it.
    """
    if not callable(fn):
        raise UsageError(f"run takes a function of the mesh, not a {type(fn).__name__}")
    check_mesh(mesh)
    _check_timeout(timeout)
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


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise UsageError(f"timeout must be a number of seconds above 0; got {timeout!r}")
