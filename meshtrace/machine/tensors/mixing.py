"""Letting real and fake tensors pass for each other where Python meets them, past any op."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from meshtrace._torch import patches
from meshtrace._torch.compiler import never_compile_alone
from meshtrace._torch.dispatch import (
    FakeTensor,
    disable_current_modes,
    disable_dynamo,
    fake_mode_is_on,
)
from meshtrace._torch.modes import in_new_threads
from meshtrace._torch.patching import together
from meshtrace.machine.tensors import marks, stand_ins
from meshtrace.machine.tensors.mode import ValuesMode
from meshtrace.machine.tensors.saving import saving_fakes
from meshtrace.machine.tensors.without_data import working_without_data

Method = Callable[..., Any]


class _Mixing:
    def __init__(self, mode: ValuesMode) -> None:
        self._mode = mode

    def _is_ours(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, FakeTensor):
            return tensor.fake_mode is self._mode.fakes and not fake_mode_is_on()
        return type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_meta

    def reading(self, original: Method) -> Method:
        """Let ``tolist`` and ``numpy`` read stand-ins."""

        base = getattr(torch.Tensor.__base__, original.__name__)

        @disable_dynamo
        def read(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
            if not self._is_ours(tensor):
                return original(tensor, *args, **kwargs)
            stand_ins.use(tensor)
            with disable_current_modes():
                values = self._mode.read(tensor)
                if isinstance(tensor, FakeTensor):
                    values = values.contiguous().requires_grad_(tensor.requires_grad)
                return base(values, *args, **kwargs)

        def method(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
            return read(tensor, *args, **kwargs)

        never_compile_alone(method.__code__)
        # Under that name Dynamo takes it for torch's own method, which it can trace.
        return functools.wraps(base)(method)

    def printing(self, original: Method) -> Method:
        """Let a fake tensor print its stand-in. Text decides nothing, so this counts as no read."""

        @disable_dynamo
        def text(tensor: FakeTensor, *args: object, **kwargs: object) -> object:
            if not self._is_ours(tensor):
                return original(tensor, *args, **kwargs)
            stand_ins.use(tensor)
            with disable_current_modes():
                return getattr(stand_ins.stand_in(tensor), original.__name__)(*args, **kwargs)

        return text

    def weights(self, original: Method) -> Method:
        """Make every new Parameter fake, however small, so that a model acts alike at any size."""

        def __new__(cls: type, data: Any = None, requires_grad: bool = True) -> object:
            local = data._local_tensor if isinstance(data, DTensor) else data
            is_weight = (
                cls is nn.Parameter
                and type(local) in (torch.Tensor, nn.Parameter)
                and marks.has_data(local)
                and marks.is_float(local)
                and (requires_grad or not marks.is_small(local))
                and local.numel() > 0
            )
            if is_weight:
                # The copy tells whoever watches where the weight has come from.
                fake = self._mode.without_values(local).copy_(local.detach())
                data = fake if local is data else DTensor(fake, data._spec, requires_grad=False)
            return original(cls, data, requires_grad)

        return __new__

    def assigning(self, original: Any) -> property:
        """Let ``x.data = y`` work when one is real and the other fake."""

        def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
            if self._is_ours(tensor) and self._is_ours(value):
                with disable_current_modes():
                    if isinstance(tensor, FakeTensor):
                        value = self._mode.fake_like(value)
                    elif isinstance(value, FakeTensor):
                        value = stand_ins.stand_in(value).contiguous()
                        marks.mark(value, marks.origin_here("value"))
            original.__set__(tensor, value)

        return property(original.__get__, assign)


@contextmanager
def known_values(mode: ValuesMode) -> Iterator[None]:
    mixing = _Mixing(mode)
    weightless = (
        working_without_data(mode.fakes),
        patches.FAKE_WEIGHTS.applied(mixing.weights),
        saving_fakes(mode),
    )
    with (
        together(*(() if mode.keeps_weights else weightless)),
        patches.READ_STAND_INS.applied_at("tolist", mixing.reading),
        patches.READ_STAND_INS.applied_at("numpy", mixing.reading),
        patches.READ_STAND_INS.applied_at("__format__", mixing.printing),
        patches.READ_STAND_INS.applied_at("__repr__", mixing.printing),
        patches.ASSIGN_DATA.applied(mixing.assigning),
        in_new_threads(mode),
        mode,
    ):
        yield
