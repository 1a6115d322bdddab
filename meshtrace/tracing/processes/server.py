"""The warm server: import torch, compile once, then fork a job for each request."""

import gc
import importlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

from meshtrace.errors import MeshtraceError
from meshtrace.tracing.processes.forker import Forker
from meshtrace.tracing.processes.warm_up import warm_up

_failure: MeshtraceError | None = None
#: In a job with real ranks: where they meet. It is bound before they fork, so no port is raced for.
store_socket: socket.socket | None = None


def main(descriptor: int) -> None:
    global _failure
    gc.disable()
    try:
        warm_up()
    except MeshtraceError as error:
        _failure = error
    except Exception as error:
        _failure = MeshtraceError(f"cannot start torch: {type(error).__name__}: {error}")
    # Collections in a fork would touch, and so copy, every page of torch's own objects.
    gc.freeze()
    gc.enable()
    os.set_inheritable(descriptor, False)
    Forker(socket.socket(fileno=descriptor), own_groups=True).serve()
    os._exit(0)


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
    # A compile makes little garbage for its many objects; on real ranks, garbage can hold data.
    gc.set_threshold(200_000 if real else 2_000_000, 20, 20)
    gc.enable()
    channel.send(result)
    try:
        Forker(socket.socket(fileno=channel.fileno()), own_groups=False).serve()
    finally:
        os.killpg(0, signal.SIGKILL)  # Whatever the user's code started goes with the job.
