"""The public functions that take a program object, or a function of the mesh."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from meshtrace.api.resuming import Resumer
from meshtrace.api.running import Runner
from meshtrace.api.settings import Given, Settings, check_timeout, resolve
from meshtrace.errors import RankError, UsageError
from meshtrace.ir import Trace
from meshtrace.ir.finding import findings_of
from meshtrace.reports.progress import ProgressLine
from meshtrace.tracing.choosing.chooser import RankChoice
from meshtrace.tracing.supervisor import Supervisor
from meshtrace.workloads.jobs import Job
from meshtrace.workloads.launchers.commands import split_command
from meshtrace.workloads.programs import Program, check_mesh
from meshtrace.workloads.starting import function_on_gloo
from meshtrace.workloads.workload import require_workload

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


def trace(
    program: Program | Job,
    ranks: RankChoice = "auto",
    *,
    real: bool = False,
    timeout: float | None = None,
) -> Trace:
    """Trace a program or a job, each rank in a process of its own.

    Args:
        program: What ``@meshtrace.program`` or ``meshtrace.job`` made.
        ranks: ``"auto"`` for the first, the last and those that could differ; ``"all"``; or a list.
        real: Run all ranks on gloo, for communication that depends on values.
        timeout: The seconds that a rank may take.

    Returns:
        The trace. What goes wrong in the program is among its findings, and is not raised.

    Example:
        >>> trace = meshtrace.trace(tp_mlp)
        >>> trace.traced_ranks, [str(call) for call in trace.collectives(phase="forward")]
        ((0, 3), ['all_reduce(sum) tp  f32[4,8] -> f32[4,8]'])
    """
    return run_program(program, resolve(Given(ranks=ranks, real=real, timeout=timeout)))


def verify(
    program: Program | Job,
    backend: str = "aot_eager",
    *,
    timeout: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Trace:
    """Run a program or a job on gloo ranks, and compare its numbers with a single process's.

    Args:
        program: What ``@meshtrace.program`` or ``meshtrace.job`` made.
        backend: The compiler on the ranks: ``"eager"``, ``"aot_eager"`` or ``"inductor"``.
        timeout: The seconds that a rank may take.
        rtol: The relative tolerance; by default the program's, or else the dtype's.
        atol: The absolute tolerance, with the same defaults.

    Returns:
        The trace of the real run, with an error finding for each tensor that is wrong.

    Example:
        >>> meshtrace.verify(tp_mlp, "eager").errors
        ()
    """
    settings = resolve(Given(backend=backend, timeout=timeout, rtol=rtol, atol=atol))
    return run_program(program, settings, verifies=True)


def estimate(
    workload: Program | Job,
    hardware: str | os.PathLike[str],
    ranks: RankChoice = "auto",
    *,
    timeout: float | None = None,
    calibrate: str | os.PathLike[str] | None = None,
) -> Trace:
    """Trace a program or a job, and estimate its memory and the time of a steady step.

    Args:
        workload: What ``@meshtrace.program`` or ``meshtrace.job`` made.
        hardware: A built-in name such as ``"h100-sxm"``, or the path of a TOML file.
        ranks: As for ``trace``.
        timeout: The seconds that a rank may take.
        calibrate: A Kineto profile from that hardware, whose rates replace the built-in ones.

    Returns:
        The trace with its ``estimate``, and with an ``out-of-memory`` finding if it does not fit.
        The estimate is None if a rank failed or would hang, which the findings then say.

    Example:
        >>> trace = meshtrace.estimate(tp_mlp, "h100-sxm")
        >>> trace.errors, trace.estimate.peak_bytes <= trace.estimate.reserved_bytes
        ((), True)
    """
    given = Given(
        hardware="" if hardware is None else hardware,
        calibrate=calibrate,
        only_estimates=True,
        ranks=ranks,
        timeout=timeout,
    )
    return run_program(workload, resolve(given))


def resume(
    job: Job,
    with_: str | Sequence[str] | None = None,
    *,
    ranks: RankChoice = "auto",
    timeout: float | None = None,
) -> Trace:
    """Run a job until it has saved, start it again on its checkpoint, and compare the two runs.

    Args:
        job: What ``meshtrace.job`` made.
        with_: The restart's command; by default the job's own.
        ranks: As for ``trace``.
        timeout: The seconds that a rank may take.

    Returns:
        The trace of the restart, with a ``wrong-resume`` finding for each thing that is lost.

    Raises:
        UsageError: If the job never saves, or its restart never loads.

    Example:
        >>> job = meshtrace.job("torchrun --nproc-per-node 8 train.py")
        >>> restart = "torchrun --nproc-per-node 4 train.py --resume"
        >>> meshtrace.resume(job, with_=restart).errors  # doctest: +SKIP
        ()
    """
    command = None if with_ is None else split_command(with_)
    with ProgressLine() as progress:
        settings = resolve(Given(ranks=ranks, timeout=timeout))
        return Resumer(settings, progress, restart_command=command).of_workload(
            require_workload(job)
        )


def run_program(program: object, settings: Settings, *, verifies: bool = False) -> Trace:
    with ProgressLine() as progress:
        return Runner(settings, progress, verifies).of_workload(require_workload(program))


def run(fn: Callable[["DeviceMesh"], T], mesh: Mapping[str, int], timeout: float = 60.0) -> list[T]:
    """Call a function on real gloo ranks, which talk over loopback.

    Args:
        fn: Takes the DeviceMesh. It is pickled to the ranks, and its result is pickled back.
        mesh: Axis names to sizes.
        timeout: The seconds that the ranks may take.

    Returns:
        The result of each rank, in order.

    Raises:
        RankError: If a rank raises, dies or hangs. It names that rank and not its waiting peers.

    Example:
        >>> meshtrace.run(lambda mesh: mesh.get_local_rank("tp"), {"dp": 2, "tp": 2})
        [0, 1, 0, 1]
    """
    if not callable(fn):
        raise UsageError(f"run takes a function of the mesh, not a {type(fn).__name__}")
    check_mesh(mesh)
    check_timeout(timeout)
    with ProgressLine() as progress, function_on_gloo(fn, mesh, progress) as ranks:
        done = Supervisor(progress, timeout).run(*ranks)
    if done.problems:
        raise RankError(findings_of(done.problems))
    return [result.value.unpack() for result in done.results.values()]
