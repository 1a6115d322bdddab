"""Patches for the parts of torch that would fail on tensors without data."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from meshtrace._torch import frames, patches
from meshtrace._torch.dispatch import (
    FakeTensor,
    disable_current_modes,
    fake_mode_is_on,
)
from meshtrace._torch.patching import together
from meshtrace.machine.tensors.fakes import Fakes
from meshtrace.machine.tensors.loaders import without_workers


def _swapping(fakes: Fakes, swap: Callable[..., None]) -> Callable[..., None]:
    """Let ``Module.to`` convert fake parameters.

    It swaps them, which any other reference to them forbids.
    """

    def swap_tensors(*pair: torch.Tensor) -> None:
        fakes.fake_tensor_converter.tensor_memo.clear()
        if type(pair[0]) is type(pair[1]) is FakeTensor and frames.CONVERT.runs(sys._getframe(1)):
            pair[0].data = pair[1]  # It converts real ones so.
        else:
            swap(*pair)

    return swap_tensors


def _drawn_once(tensor: torch.Tensor, *_: object, generator: Any = None) -> torch.Tensor:
    with torch.no_grad():
        return tensor if isinstance(tensor, DTensor) else tensor.normal_(generator=generator)


def _checking_fakes(original: Callable[..., object]) -> Callable[..., object]:
    def process_runtime_tangent(
        tangent: object, meta: object, *args: object, **kwargs: object
    ) -> object:
        is_wrong = type(tangent) is FakeTensor and hasattr(meta, "original_subclass_type")
        if is_wrong and not fake_mode_is_on():
            with disable_current_modes():
                tangent = torch.empty(0)  # torch refuses a real one, and says what to do.
        return original(tangent, meta, *args, **kwargs)

    return process_runtime_tangent


def working_without_data(fakes: Fakes) -> AbstractContextManager[None]:
    return together(
        patches.SWAP_FAKES.applied(partial(_swapping, fakes)),
        patches.SKIP_TRUNC_NORMAL.applied(lambda _: _drawn_once),
        without_workers(),
        patches.SLOW_ENCODER.applied(lambda _: False),
        patches.FAKE_TANGENTS.applied(_checking_fakes),
    )
