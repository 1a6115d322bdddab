"""The functions of device.cpp."""

import ctypes
import enum
from collections.abc import Callable
from typing import Any

import torch

from meshtrace._torch.dispatch import sparse_parts, sparse_tensor_like
from meshtrace.errors import NotSimulated

_Listener = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
#: The result and the arguments of each function.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "install": (None,),
    "set_gpus": (None, ctypes.c_int, ctypes.c_size_t),
    "set_listener": (None, _Listener),
    "generator_of": (ctypes.py_object, ctypes.c_int),
    "share_cpu_kernel": (None, ctypes.c_char_p, ctypes.c_bool),
    "relabel": (ctypes.py_object, ctypes.c_void_p, ctypes.c_int),
}
_functions: dict[str, Any] = {}
#: C++ holds no reference to its listener.
_listeners: list[Callable[[int, int, int], None]] = []


class Signal(enum.IntEnum):
    """What a rank asks of its GPU without an op. device.cpp sends the first five."""

    RECORD = 0
    AWAIT = 1
    HOST_AWAITS_EVENT = 2
    HOST_AWAITS_STREAM = 3
    HOST_AWAITS_ALL = 4
    EMPTY_CACHE = 5


def load(path: str) -> None:
    """Give torch the device. That lasts as long as the process."""
    library = ctypes.PyDLL(path)
    for name, (result, *arguments) in _SIGNATURES.items():
        _functions[name] = function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    _functions["install"]()


def is_loaded() -> bool:
    return bool(_functions)


def set_gpus(count: int, memory: int) -> None:
    _functions["set_gpus"](count, memory)


def default_generator(gpu: int) -> torch.Generator:
    return _functions["generator_of"](gpu)


def share_cpu_kernel(name: str, *, is_sparse: bool = False) -> None:
    _functions["share_cpu_kernel"](name.encode(), is_sparse)


def listen(listener: Callable[[int, int, int], None]) -> None:
    """Call ``listener(signal, event, stream)`` for each signal from now on."""
    _listeners.append(_Listener(listener))
    _functions["set_listener"](_listeners[-1])


def send(signal: Signal) -> None:
    for listener in _listeners[-1:]:
        listener(signal, 0, 0)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor that is on the CPU, and shares this one's memory."""
    return _relabelled(tensor, -1) if tensor.is_cuda else tensor


def on_gpu(tensor: torch.Tensor, index: int) -> torch.Tensor:
    """Return a tensor that is on this GPU, and shares this one's memory."""
    return _relabelled(tensor, index)


def _relabelled(tensor: torch.Tensor, index: int) -> torch.Tensor:
    if tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized):
        return _functions["relabel"](tensor._cdata, index)
    if not tensor.is_sparse:
        raise NotSimulated("a tensor on a GPU that is neither dense nor sparse COO")
    return sparse_tensor_like(tensor, *(_relabelled(part, index) for part in sparse_parts(tensor)))
