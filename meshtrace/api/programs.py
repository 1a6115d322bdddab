"""The functions that take a program object."""

from meshtrace.config import load_config
from meshtrace.graph_checks.review import review
from meshtrace.ir import Trace
from meshtrace.reports.progress import ProgressLine
from meshtrace.tracing.loading import load_packed, pack
from meshtrace.tracing.processes.client import Job
from meshtrace.tracing.program import Program, Ranks, require_program
from meshtrace.tracing.tracer import DEFAULT_TIMEOUT, trace_on_fake_ranks


def trace(program: Program, ranks: Ranks = "auto", *, timeout: float | None = None) -> Trace:
    """Trace a program on fake ranks, each in a process of its own.

    What goes wrong in the program comes back as findings, not as exceptions. ``timeout`` is the
    seconds that each rank may take.
    """
    outline = require_program(program).outline()
    config = load_config()
    limit = timeout or config.timeout or DEFAULT_TIMEOUT
    with (
        ProgressLine() as progress,
        Job(load_packed, outline.name, pack(program), label=outline.name, progress=progress) as job,
    ):
        (result,) = trace_on_fake_ranks(job, [outline], ranks, limit, progress)
    return review(result, forbid=config.forbid, allow=config.allow)
