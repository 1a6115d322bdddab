"""What each process of the tree does: the server, a warm server, a loader, and a rank."""

import gc
import importlib
import inspect
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import TypeVar

from meshtrace._torch.frames import is_own_file
from meshtrace.errors import MeshtraceError
from meshtrace.machine.files.views import View
from meshtrace.tracing.fence.inside import Fence
from meshtrace.tracing.processes.forker import Forker
from meshtrace.tracing.processes.process import this_process
from meshtrace.tracing.processes.protocol import (
    RANK,
    Done,
    LoaderRequest,
    RankRequest,
    Stale,
    Stamps,
    WarmRequest,
    has_changed,
    stamp_of,
)
from meshtrace.tracing.processes.reads import log_reads, without_stale_bytecode
from meshtrace.tracing.processes.warm_up import warm_up

F = TypeVar("F", bound=Callable[..., object])
#: How many slots the server's outermost frame asks for.
_STACK_SLOTS = 2**17


def _with_room_for_frames(function: F) -> F:
    """Make a function's frame so large that the block which Python maps for it holds all below.

    Otherwise frames come in blocks of 16 KiB, and a call that crosses into a new one maps and
    unmaps it. A compile does that thousands of times.
    """
    function.__code__ = function.__code__.replace(co_stacksize=_STACK_SLOTS)
    return function


@_with_room_for_frames
def main(descriptor: int, gatekeeper: socket.socket) -> None:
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
    _fork_loaders(control, gatekeeper, failure, {})


def _fork_loaders(
    control: socket.socket,
    fencing: socket.socket | Fence,
    failure: MeshtraceError | None,
    stamps: Stamps,
) -> None:
    """Fork a loader or a warm server for each request.

    ``fencing`` is the socket to the gatekeeper, or the fence that is already up.
    """
    serve = partial(_serve_request, fencing, failure, stamps)
    Forker(control, serve, own_groups=True, prepare=_load_inductor).serve()
    os._exit(0)


def _load_inductor() -> None:
    from meshtrace.machine.compiler.inductor.preloading import preload_inductor

    preload_inductor()
    gc.freeze()


def _serve_request(
    fencing: socket.socket | Fence,
    failure: MeshtraceError | None,
    stamps: Stamps,
    channel: Connection,
) -> None:
    request: LoaderRequest | WarmRequest = channel.recv()
    if failure is not None:
        channel.send(failure)
        return
    if has_changed(stamps):
        channel.send(Stale())
        return
    os.chdir(request.cwd)
    sys.path[:] = request.path
    sys.argv[1:] = []
    os.environ.clear()
    os.environ.update(request.environment)
    importlib.invalidate_caches()
    gc.disable()
    _watch_imports()
    if isinstance(request, WarmRequest):
        _serve_warm(request, _fenced(request.view, fencing), channel)
    else:
        fence = None if request.view is None else _fenced(request.view, fencing)
        _serve_loader(request, fence, channel)


def _fenced(view: View, fencing: socket.socket | Fence) -> Fence:
    if not isinstance(fencing, Fence):
        return Fence(view, fencing)
    fencing.enter(view)
    return fencing


@cache
def _watch_imports() -> ExitStack:
    """Install the hooks on imports.

    They stay while the process lives, since the cache keeps their stack.
    """
    from meshtrace.capture.custom_ops import remembering_kernels

    lifetime = ExitStack()
    lifetime.enter_context(remembering_kernels())
    lifetime.enter_context(without_stale_bytecode())
    return lifetime


def _serve_warm(request: WarmRequest, fence: Fence, channel: Connection) -> None:
    """Run a file's imports, and then fork loaders.

    It declines imports whose effects a loader could not inherit.
    """
    before = set(sys.modules)
    try:
        # These are import statements of installed packages, which the workload would run anyway.
        with request.around() if request.around else nullcontext():
            exec(request.imports, {})
    except BaseException:
        return
    modules = (sys.modules[name] for name in sys.modules.keys() - before)
    files = (inspect.getattr_static(module, "__file__", None) for module in modules)
    stamps = {file: stamp_of(file) for file in files if isinstance(file, str)}
    if any(is_own_file(file) for file, stamp in stamps.items() if stamp):
        return
    if sys.path != request.path or threading.active_count() > 1:
        return
    gc.freeze()
    # Like the server, it must outlive its loaders to end them, so it leaves its parent's care.
    if child := os.fork():
        os.setpgid(child, child)
        return
    os.setpgid(0, 0)
    changed = os.environ.items() - request.environment.items()
    channel.send(dict(changed))
    _fork_loaders(socket.socket(fileno=channel.fileno()), fence, None, stamps)


def _serve_loader(request: LoaderRequest, fence: Fence | None, channel: Connection) -> None:
    """Load the user's code once, and fork ranks from then on."""
    this_process.fence = fence
    if request.view and request.logs_reads:
        log_reads(request.view)
    try:
        answer = request.load()
    except MeshtraceError as error:
        channel.send(error)
        return
    gc.freeze()
    gc.enable()
    channel.send(Done(answer))
    try:
        Forker(socket.socket(fileno=channel.fileno()), _serve_rank, own_groups=False).serve()
    finally:
        os.killpg(0, signal.SIGKILL)  # Whatever the user's code started goes with the loader.


def _serve_rank(channel: Connection) -> None:
    import torch

    this_process.connect(channel)
    request: RankRequest = channel.recv()
    if this_process.fence and request.view:
        this_process.fence.enter(request.view)
    # torch rebuilds its thread pool on first use after a fork, and aborts if two threads race to.
    torch.set_num_threads(1)
    try:
        RANK(request.spec, this_process).run()
    except BaseException as error:
        this_process.fail(error)
    channel.recv()  # Peers may still need this process; the caller ends it.
