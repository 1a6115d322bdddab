"""What only a build of torch with CUDA can answer, and what FSDP1 asks of a GPU."""

import functools
import inspect
import itertools
import linecache
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import CodeType, FrameType
from typing import Any

import torch

from meshtrace._torch import frames, patches
from meshtrace._torch.patch_stack import seen_by_caller, wrapped_attribute

Function = Callable[..., Any]
_CUDA_VERSION, _CUDNN_VERSION = "12.8", 91002
_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


@functools.cache
def _is_called(code: CodeType, offset: int) -> bool:
    """Whether the attribute that this instruction loads is followed by its arguments."""
    _, line, _, column = next(itertools.islice(code.co_positions(), offset // 2, None))
    return linecache.getline(code.co_filename, line or 0).encode()[column:].startswith(b"(")


def _device(frame: FrameType, real: Any) -> object:
    """Return what ``torch.device`` is for the frame that asks.

    The class itself cannot be replaced, since annotations and type checks name it.
    """
    if not (frames.is_user_file(frames.file_of(frame)) and _is_called(frame.f_code, frame.f_lasti)):
        return real

    def device(*args: object, **kwargs: object) -> object:
        return real(*["cuda"] * (len(args) == 1 and type(args[0]) is int), *args, **kwargs)

    return device


def _cuda_version(frame: FrameType, real: str | None) -> str | None:
    """Return what ``torch.version.cuda`` is for the frame that asks.

    A library that got one would load its CUDA kernels.
    """
    return real or (_CUDA_VERSION if frames.is_own_file(frames.file_of(frame)) else None)


def _with_a_cuda_version(original: Function) -> Function:
    def check(*args: object) -> object:
        with wrapped_attribute(torch.version, "cuda", lambda real: real or _CUDA_VERSION):
            return original(*args)

    return check


def _cudnn_version(original: Function) -> Function:
    return lambda: original() if frames.is_called_by_torch() else _CUDNN_VERSION


def _sharding_on_cpu(original: Function) -> Function:
    @functools.wraps(original)
    def __init__(*args: object, **kwargs: object) -> None:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.arguments.update(device_id=torch.device("cpu"))
        original(*bound.args, **bound.kwargs)

    return __init__


@contextmanager
def cuda_build() -> Iterator[None]:
    patch = patches.CUDA_BUILD
    wrappers: dict[str, Callable[[Any], object]] = {
        "version": _cudnn_version,
        "_check_comm_hook": _with_a_cuda_version,
        "UntypedStorage.cuda": lambda _: lambda storage, *args, **kwargs: storage,
        "FullyShardedDataParallel.__init__": _sharding_on_cpu,
        "to_cpu": lambda _: lambda handle: nullcontext(),
        "_check_module_states_for_sync_module_states": lambda _: lambda states: None,
    }
    with ExitStack() as stack:
        for ending, wrap in wrappers.items():
            stack.enter_context(patch.applied_at(ending, wrap))
        for name in (f"{kind}Tensor" for kind in _TYPES):
            on_cpu = functools.partial(lambda name, _: getattr(torch, name), name)
            stack.enter_context(patch.applied_to(torch.cuda, name, on_cpu))
        if not patch.is_skipped:
            stack.enter_context(seen_by_caller(torch, "device", _device))
            stack.enter_context(seen_by_caller(torch.version, "cuda", _cuda_version))
        yield
