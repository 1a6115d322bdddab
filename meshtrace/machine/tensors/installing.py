"""Turning the values mode on, for ops and for the reads of Python that pass ops by."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from meshtrace._torch import patches
from meshtrace._torch.compiler import never_compile_alone
from meshtrace._torch.dispatch import (
    disable_current_modes,
    disable_dynamo,
    fake_mode_is_on,
    is_plain,
    without_torch_functions,
)
from meshtrace._torch.modes import in_new_threads
from meshtrace._torch.patch_stack import wrapped_attribute
from meshtrace._torch.storages import is_blank
from meshtrace.machine.gpu import kernels, native
from meshtrace.machine.tensors import orders, stand_ins
from meshtrace.machine.tensors.blanks import resizing_blanks
from meshtrace.machine.tensors.mode import ValuesMode
from meshtrace.machine.tensors.saving import saving_blanks
from meshtrace.machine.tensors.without_data import working_without_data

Method = Callable[..., Any]


def _reading(mode: ValuesMode, original: Method) -> Method:
    """Let ``tolist`` and ``numpy`` read stand-ins."""
    base = getattr(torch.Tensor.__base__, original.__name__)

    @disable_dynamo
    def read(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
        is_refused = base.__name__ == "numpy" and tensor.is_cuda and not kwargs.get("force")
        if is_refused or tensor.is_meta or not is_plain(tensor) or fake_mode_is_on():
            return original(tensor, *args, **kwargs)
        stand_ins.use(tensor)
        if tensor.is_cuda:
            native.send(native.Signal.HOST_AWAITS_ALL)
        with disable_current_modes(), without_torch_functions():
            values = mode.read(tensor)
            if base.__name__ == "tolist" and orders.is_too_long_to_list(tensor):
                return orders.as_list(values)
            if is_blank(tensor):
                values = values.contiguous().requires_grad_(tensor.requires_grad)
            return base(values, *args, **kwargs)

    def method(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
        return read(tensor, *args, **kwargs)

    never_compile_alone(method.__code__)
    # Under that name Dynamo takes it for torch's own method, which it can trace.
    return functools.wraps(base)(method)


def _printing(original: Method) -> Method:
    """Let a blank tensor print its stand-in. Text decides nothing, so this counts as no read."""

    @disable_dynamo
    def text(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
        if not is_blank(tensor) or tensor.is_sparse or fake_mode_is_on():
            return original(tensor, *args, **kwargs)
        stand_ins.use(tensor)
        with disable_current_modes():
            return original(stand_ins.stand_in(tensor), *args, **kwargs)

    def method(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
        return text(tensor, *args, **kwargs)

    never_compile_alone(method.__code__)
    return functools.wraps(original)(method)


@contextmanager
def known_values(mode: ValuesMode) -> Iterator[None]:
    @disable_dynamo
    def withhold(module: object, name: str, weight: torch.Tensor | None) -> None:
        if weight is not None and not torch.nn.parameter.is_lazy(weight):
            mode.withhold(weight)

    with ExitStack() as stack:
        if not mode.keeps_weights:
            stack.enter_context(working_without_data())
            stack.enter_context(saving_blanks(lambda: mode.files))
            # A LongList is pickled as a call of `list`.
            stack.enter_context(torch.serialization.safe_globals([list]))
            # The mode sees a plain weight at its first op, and no DTensor's.
            stack.enter_context(register_module_parameter_registration_hook(withhold))
        stack.enter_context(resizing_blanks())
        stack.enter_context(wrapped_attribute(kernels, "on_blanks", lambda _: mode.answer))
        for name in ("tolist", "numpy"):
            reading = functools.partial(_reading, mode)
            stack.enter_context(patches.READ_STAND_INS.applied_at(name, reading))
        for name in ("__format__", "__repr__"):
            stack.enter_context(patches.READ_STAND_INS.applied_at(name, _printing))
        stack.enter_context(in_new_threads(mode))
        stack.enter_context(mode)
        yield
