"""torch's functions that make a tensor on a device, and its tables that know them by identity."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch._dynamo import trace_rules
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._subclasses.fake_tensor import FakeTensor
from torch.jit._builtins import _register_builtin
from torch.utils._device import _device_constructors

from meshtrace._torch.patch_stack import wrapped_attribute

T = TypeVar("T")
_MORE = ("normal", "hann_window", "sparse_coo_tensor")
_ON_GPU = "_meshtrace_on_gpu"


def put_on_gpu(result: T) -> T:
    """Note that the script named a GPU for this tensor. A part says nothing of its storage."""
    if torch.compiler.is_compiling() or type(result) not in (torch.Tensor, FakeTensor):
        return result
    tensor: Any = result
    if tensor.layout is torch.strided and not tensor._is_view() and torch._C._has_storage(tensor):
        setattr(tensor.untyped_storage(), _ON_GPU, True)
    return result


def was_put_on_gpu(storage: torch.UntypedStorage | None) -> bool:
    return hasattr(storage, _ON_GPU)


def tensor_constructors() -> list[tuple[object, str]]:
    """Return the owner and the name of each function that makes a tensor."""
    known = _device_constructors()
    functions = [
        name
        for name, value in vars(torch).items()
        if callable(value) and (name.endswith("_like") or name in _MORE or value in known)
        if not name.startswith("_") and not isinstance(value, type)
    ]
    methods = [name for name in dir(torch.Tensor) if name.startswith("new_")]
    return [*((torch, name) for name in functions), *((torch.Tensor, name) for name in methods)]


@contextmanager
def constructors_replaced() -> Iterator[None]:
    """Make the default device, Dynamo and TorchScript take the replacements for torch's own."""
    known = _device_constructors()
    for name, value in list(vars(torch).items()):
        if (original := getattr(value, "__dict__", {}).get("__wrapped__")) and name[0] != "_":
            if original in known:
                known.add(value)
            if isinstance(original, type(torch.add)):
                _register_builtin(value, f"aten::{name}")
    trace_rules.clear_lru_cache()
    TorchInGraphFunctionVariable._get_handlers.cache_clear()
    yield


def cpu_as_other_accelerator() -> AbstractContextManager[None]:
    """Let the CPU pass for a third party's accelerator, for code that refuses the CPU."""
    return wrapped_attribute(torch._C, "_get_privateuse1_backend_name", lambda _: lambda: "cpu")
