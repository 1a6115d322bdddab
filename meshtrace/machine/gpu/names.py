"""Wherever a script names a GPU, torch gets the CPU.

A torch function mode would be shorter, but it is off during backward, and Dynamo would trace it.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from meshtrace._torch import frames, patches
from meshtrace._torch.devices import constructors_replaced, put_on_gpu, tensor_constructors
from meshtrace._torch.patch_stack import standing_for

Function = Callable[..., Any]
_CPU = torch.device("cpu")


def is_gpu(device: object) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return device.type == "cuda" if isinstance(device, torch.device) else type(device) is int


def _taking_a_device(original: Function) -> Function:
    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        if "device" in kwargs and is_gpu(kwargs["device"]):
            kwargs["device"] = _CPU
            return put_on_gpu(original(*args, **kwargs))
        return original(*args, **kwargs)

    return call


def _device_at(position: int, keyword: str = "device") -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        @functools.wraps(original, updated=())
        def call(*args: object, **kwargs: object) -> object:
            if len(args) > position and is_gpu(args[position]):
                args = (*args[:position], "cpu", *args[position + 1 :])
            elif is_gpu(kwargs.get(keyword)):
                kwargs[keyword] = "cpu"
            else:
                return original(*args, **kwargs)
            return put_on_gpu(original(*args, **kwargs))

        return call

    return wrap


def _moving_to(device: str, original: Function) -> Function:
    @functools.wraps(original)
    def method(tensor: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        return tensor.to(device)

    return method


def _autocasting(original: Function) -> Function:
    @functools.wraps(original)
    def __init__(
        autocast: object, device_type: str, dtype: object = None, *args: object, **kwargs: object
    ) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        if dtype is torch.float32:  # GPUs take this for "off", and the CPU would warn.
            return original(autocast, device_type, enabled=False)
        original(autocast, device_type, dtype, *args, **kwargs)

    return __init__


def _asking_about_autocast(original: Function) -> Function:
    @functools.wraps(original)
    def ask(device_type: str = "cuda") -> object:
        is_script = device_type == "cuda" and not frames.is_called_by_torch()
        return original("cpu" if is_script else device_type)

    return ask


def _scaling(original: Function) -> Function:
    def __init__(scaler: object, device: str = "cuda", *args: object, **kwargs: object) -> None:
        original(scaler, "cpu", *args, **kwargs)

    return __init__


def _without_device_ids(original: Function) -> Function:
    @functools.wraps(original)
    def __init__(*args: object, **kwargs: object) -> None:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.arguments.update(device_ids=None, output_device=None)
        original(*bound.args, **bound.kwargs)

    return __init__


def _loading(original: Function) -> Function:
    def default_restore_location(storage: object, location: str) -> object:
        return original(storage, "cpu" if is_gpu(location) else location)

    return default_restore_location


def _claiming_a_gpu(original: Any) -> property:
    """Make ``is_cuda`` true for the user's own files alone.

    A library would go on to call its CUDA kernels.
    """

    def is_cuda(tensor: torch.Tensor) -> bool:
        file = sys._getframe(1).f_code.co_filename
        return frames.is_own_file(file) and tensor.device.type == "cpu"

    return property(is_cuda)


@contextmanager
def cuda_names() -> Iterator[None]:
    patch, first, second = patches.CUDA_DEVICES, _device_at(0), _device_at(1)
    wrappers: dict[str, Callable[[Any], object]] = {
        "Tensor.to": second,
        "Tensor.cuda": functools.partial(_moving_to, "cuda"),
        "Tensor.pin_memory": functools.partial(_moving_to, "cpu"),
        "Tensor.record_stream": lambda _: lambda tensor, stream: None,
        "Tensor.is_cuda": _claiming_a_gpu,
        "_parse_to": first,
        "Generator": lambda real: standing_for(real, first(real)),
        "DeviceContext.__init__": second,
        "FakeTensor.__new__": _device_at(3),
        "autocast.__init__": _autocasting,
        "is_autocast_enabled": _asking_about_autocast,
        "get_autocast_dtype": _asking_about_autocast,
        "GradScaler.__init__": _scaling,
        "DistributedDataParallel.__init__": _without_device_ids,
        "default_restore_location": _loading,
    }
    with ExitStack() as stack:
        for ending, wrap in wrappers.items():
            stack.enter_context(patch.applied_at(ending, wrap))
        for owner, name in tensor_constructors():
            stack.enter_context(patch.applied_to(owner, name, _taking_a_device))
        stack.enter_context(constructors_replaced())
        yield
