"""Giving this process its GPUs. That cannot be undone, so only a fork ever does it."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from meshtrace._torch import patches
from meshtrace.errors import MeshtraceError
from meshtrace.machine.gpu import attention, bindings, collectives, graphs, kernels, native
from meshtrace.machine.gpu.memory import storages_of_ours
from meshtrace.machine.specs import Machine

_lifetime = ExitStack()


def plug_in(machine: Machine, count: int, capturing: graphs.Capturing, seed: int) -> None:
    """Give the process ``count`` GPUs, whose generators start from ``seed``.

    A later call changes the arguments, as when a rank is forked from warm imports. ``capturing``
    is entered while the script captures a CUDA graph.
    """
    # The server has hidden the real GPUs, and a fork cannot start their driver again.
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        del os.environ["CUDA_VISIBLE_DEVICES"]
    # transformers would fetch binaries for CUDA from the hub, in the place of its own layers.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    if not native.is_loaded():
        _install(machine)
    graphs.CUDAGraph.capturing, graphs.CUDAGraph.has_values = capturing, machine.has_data
    bindings.host.set_up(machine.gpu, count, seed)
    attention.prefer_as_on(machine.gpu)


def _install(machine: Machine) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A build with CUDA warns that its kernels are replaced.
        try:
            native.load(machine.device_library)
        except OSError as error:
            raise MeshtraceError(
                f"cannot load the cuda device: {error}. Delete {machine.device_library}, and it "
                "is compiled again."
            ) from None
        _lifetime.enter_context(kernels.registered())
        _lifetime.enter_context(collectives.registered())
    for patch in (bindings.installed(), storages_of_ours()):
        _lifetime.enter_context(patch)
    _lifetime.enter_context(patches.SLOW_ENCODER.applied(lambda _: False))
    _lifetime.enter_context(patches.BACKWARD_THREAD.applied(_on_the_calling_thread))
    _lifetime.enter_context(patches.HOST_PROFILES.applied(_of_the_host))


def _on_the_calling_thread(original: Callable[..., Any]) -> Callable[..., Any]:
    def _engine_run_backward(*args: object, **kwargs: object) -> object:
        with torch.autograd.set_multithreading_enabled(False):
            return original(*args, **kwargs)

    return _engine_run_backward


def _of_the_host(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(profile: object, *args: object, **kwargs: object) -> None:
        on_the_host = {name: value for name, value in kwargs.items() if name != "use_cuda"}
        original(profile, *args, **on_the_host | {"use_device": None, "use_cpu": True})

    return __init__
