"""Inductor's real kernels for the simulated GPU, which ``verify`` runs.

Triton's kernels need a GPU. Those in C++ only need addresses, and the device uses host memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from meshtrace._torch import patches
from meshtrace._torch.inductor import config, cpp_for_cuda
from meshtrace._torch.patching import together


def _called_as_on_the_cpu(original: Callable[..., None]) -> Callable[..., None]:
    def generate_kernel_call(*args: object, **kwargs: object) -> None:
        original(*args, **{**kwargs, "device": torch.device("cpu")})

    return generate_kernel_call


def _allocate(shape: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device="cuda")


@contextmanager
def cpp_kernels() -> Iterator[None]:
    patch = patches.INDUCTOR_CPP
    with together(
        cpp_for_cuda(),
        config.patch(cuda_backend="cpp", shape_padding=False, compile_threads=1),
        patch.applied_at("generate_kernel_call", _called_as_on_the_cpu),
        patch.applied_at("is_cpu", lambda _: lambda node: True),
        patch.applied_at("_empty_strided_cuda", lambda _: _allocate),
        patch.applied_at("cudagraphify", lambda _: lambda model, *args, **kwargs: model),
    ):
        yield
