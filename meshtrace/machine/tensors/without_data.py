"""Patches for the parts of torch that would fail on tensors without values."""

from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch

from meshtrace._torch import patches
from meshtrace._torch.patching import after_import, together
from meshtrace.machine.tensors.loaders import without_workers


def _drawn_once(tensor: torch.Tensor, *_: object, generator: Any = None) -> torch.Tensor:
    with torch.no_grad():
        return tensor if tensor.is_meta else tensor.normal_(generator=generator)


def _flex_on_any_device(module: ModuleType) -> AbstractContextManager[None]:
    return patches.FLEX_BACKWARD.applied(lambda _: lambda query, key, value: None)


def working_without_data() -> AbstractContextManager[None]:
    return together(
        patches.SKIP_TRUNC_NORMAL.applied(lambda _: _drawn_once),
        without_workers(),
        patches.SLOW_ENCODER.applied(lambda _: False),
        after_import("torch.nn.attention.flex_attention", _flex_on_any_device),
    )
