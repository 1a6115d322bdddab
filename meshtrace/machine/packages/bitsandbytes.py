"""What bitsandbytes lacks here. Its ops have their own shapes, but for the number of outliers."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType

import torch
from torch import Tensor

from meshtrace._torch import patches
from meshtrace._torch.patching import after_import


def _by_row(A: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    scales = A.new_empty(A.numel() // A.size(-1), dtype=torch.float32)
    outliers = A.new_empty(0, dtype=torch.long) if threshold else None
    return A.new_empty(A.shape, dtype=torch.int8), scales, outliers


def _by_row_and_column(A: Tensor, threshold: float = 0.0) -> tuple[Tensor | None, ...]:
    rows, scales, outliers = _by_row(A, threshold)
    return rows, torch.empty_like(rows), scales, scales.new_empty(A.size(-1)), outliers


def _product(A: Tensor, CA: Tensor, CB: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    return A.new_empty(*CA.shape[:-1], len(CB)), A.new_empty(0)


def _get_paged(*shape: int, dtype: torch.dtype = torch.float32, **_: object) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda")


def _without_outliers(module: ModuleType) -> AbstractContextManager[None]:
    shapes: dict[str, Callable[..., object]] = {
        "vectorwise_quant": _by_row,
        "double_quant": _by_row_and_column,
        "mixed_scaled_mm": _product,
    }
    for name, function in shapes.items():
        if hasattr(torch.ops.bitsandbytes, f"int8_{name}"):
            torch.library.register_fake(f"bitsandbytes::int8_{name}", function, allow_override=True)
    return patches.CUDA_EXTENSIONS.applied_to(module.functional, "get_paged", lambda _: _get_paged)


def bitsandbytes_without_its_library() -> AbstractContextManager[None]:
    # It would log a traceback on each rank, for a library that no op of ours calls.
    logging.getLogger("bitsandbytes.cextension").disabled = True
    return after_import("bitsandbytes", _without_outliers)
