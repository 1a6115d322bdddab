"""The warm server: import torch, compile once, then fork a job for each request."""

import gc
import importlib
import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

from meshtrace._compat.version import check_version
from meshtrace.errors import MeshtraceError
from meshtrace.tracing.processes.forker import Forker

_failure: MeshtraceError | None = None
#: In a job with real ranks: where they meet. It is bound before they fork, so no port is raced for.
store_socket: socket.socket | None = None


def main(descriptor: int) -> None:
    global _failure
    gc.disable()
    try:
        _warm_up()
    except MeshtraceError as error:
        _failure = error
    except Exception as error:
        _failure = MeshtraceError(f"cannot start torch: {type(error).__name__}: {error}")
    # Collections in a fork would touch, and so copy, every page of torch's own objects.
    gc.freeze()
    gc.set_threshold(200_000, 20, 20)
    gc.enable()
    os.set_inheritable(descriptor, False)
    Forker(socket.socket(fileno=descriptor), own_groups=True).serve()
    os._exit(0)


def _warm_up() -> None:
    import torch

    if warning := check_version(torch.__version__):
        print(f"meshtrace: warning: {warning}", file=sys.stderr)
    if not torch.distributed.is_available():
        raise MeshtraceError("this build of torch has no torch.distributed")
    # A thread pool does not survive a fork, and ranks already use the cores.
    torch.set_num_threads(1)
    for module in (
        "torch.distributed.fsdp",
        "torch.distributed.tensor.experimental",  # Dynamo imports it on its first DTensor.
        "torch.distributed.tensor.parallel",
        "meshtrace.tracing.loading",
        "meshtrace.tracing.verifying.rank",
    ):
        importlib.import_module(module)

    # No process group or DTensor here: their caches would hand one rank's graph to the next.
    # With accelerator support built in, a gradient starts autograd threads, which break forks.
    cpu_build = torch.__version__.endswith("+cpu")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()).requires_grad_(cpu_build)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.compile(model, backend="aot_eager")(torch.ones(2, 2))
    torch._dynamo.reset()


def serve_job(
    channel: Connection,
    cwd: str,
    path: list[str],
    environment: dict[str, str],
    real: bool,
    load: Callable[..., Any],
    args: tuple[Any, ...],
) -> None:
    """Become like the caller, load the user's code once, and fork ranks from then on."""
    global store_socket
    if real:
        store_socket = socket.create_server(("127.0.0.1", 0), backlog=256)
    os.chdir(cwd)
    sys.path[:] = path
    sys.argv[1:] = []
    os.environ.clear()
    os.environ.update(environment)
    importlib.invalidate_caches()
    lifetime = ExitStack()  # The process ends before this does.
    try:
        if _failure is not None:
            raise _failure
        gc.disable()
        from meshtrace.tracing.capture.hidden_calls import remembering_kernels

        lifetime.enter_context(remembering_kernels())
        result = load(*args)
    except MeshtraceError as error:
        channel.send(error)
        return
    gc.freeze()
    gc.enable()
    channel.send(result)
    try:
        Forker(socket.socket(fileno=channel.fileno()), own_groups=False).serve()
    finally:
        os.killpg(0, signal.SIGKILL)  # Whatever the user's code started goes with the job.
