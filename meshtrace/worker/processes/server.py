"""What each process of the tree does: the server, a loader, and a rank."""

import gc
import importlib
import os
import signal
import socket
import sys
import threading
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection

from meshtrace.errors import MeshtraceError
from meshtrace.worker.advice import Diagnosis
from meshtrace.worker.failures import Failure
from meshtrace.worker.performing import Process, perform
from meshtrace.worker.processes.forker import Forker
from meshtrace.worker.processes.warm_up import warm_up
from meshtrace.worker.protocol import Done, LoaderRequest


def main(descriptor: int) -> None:
    """Import torch, compile once, and then fork a loader for each request."""
    gc.disable()
    failure = None
    try:
        warm_up()
    except MeshtraceError as error:
        failure = error
    except Exception as error:
        failure = MeshtraceError(f"cannot start torch: {type(error).__name__}: {error}")
    # Collections in a fork would touch, and so copy, every page of torch's own objects.
    gc.freeze()
    gc.enable()
    os.set_inheritable(descriptor, False)
    control = socket.socket(fileno=descriptor)
    Forker(
        control, partial(_serve_loader, failure), own_groups=True, prepare=_load_inductor
    ).serve()
    os._exit(0)


def _load_inductor() -> None:
    from meshtrace.worker.inductor.preloading import preload_inductor

    preload_inductor()
    gc.freeze()


def _serve_loader(server_failure: MeshtraceError | None, channel: Connection) -> None:
    """Become like the caller, load the user's code once, and fork ranks from then on."""
    request: LoaderRequest = channel.recv()
    if server_failure is not None:
        channel.send(server_failure)
        return
    from meshtrace.capture.custom_ops import remembering_kernels

    process = Process()
    if request.for_real_ranks:
        process.store_socket = socket.create_server(("127.0.0.1", 0), backlog=256)
    os.chdir(request.cwd)
    sys.path[:] = request.path
    sys.argv[1:] = []
    os.environ.clear()
    os.environ.update(request.environment)
    importlib.invalidate_caches()
    lifetime = ExitStack()  # The process ends before this does.
    gc.disable()
    try:
        lifetime.enter_context(remembering_kernels())
        result = perform(request.task, process)
    except MeshtraceError as error:
        channel.send(error)
        return
    gc.freeze()
    # A compile makes little garbage for its many objects; on real ranks, garbage can hold data.
    gc.set_threshold(200_000 if request.for_real_ranks else 2_000_000, 20, 20)
    gc.enable()
    channel.send(Done(result))
    try:
        control = socket.socket(fileno=channel.fileno())
        Forker(control, partial(_serve_rank, process), own_groups=False).serve()
    finally:
        os.killpg(0, signal.SIGKILL)  # Whatever the user's code started goes with the loader.


def _serve_rank(process: Process, channel: Connection) -> None:
    import torch

    lock = threading.Lock()

    def send(message: object) -> None:
        with lock:
            channel.send(message)

    process.send, process.receive = send, channel.recv
    task = channel.recv()
    # torch rebuilds its thread pool on first use after a fork, and aborts if two threads race to.
    torch.set_num_threads(1)
    try:
        outcome: Done | Failure = Done(perform(task, process))
    except BaseException as error:
        outcome = Failure.of(error, _diagnosis(error))
    send(outcome)
    channel.recv()  # Peers may still need this process; the caller ends it.


def _diagnosis(error: BaseException) -> Diagnosis | None:
    from meshtrace.worker.diagnoses import diagnose

    try:
        return diagnose(error)
    except Exception:
        return None  # The rank's objects may be half built, and its own error is what counts.
