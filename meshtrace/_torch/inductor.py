"""Private names of Inductor. Importing this loads all of Inductor, which takes seconds."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch._inductor import config, config_comms
from torch._inductor.codegen import common
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._inductor.ir import TensorBox
from torch._inductor.lowering import fallback_handler, lowerings
from torch._inductor.utils import GPU_TYPES
from torch._inductor.virtualized import V

from meshtrace._torch.patch_stack import replaced_entry

FLEX_OPS = (flex_attention, flex_attention_backward)

__all__ = [
    "FLEX_OPS",
    "GraphLowering",
    "TensorBox",
    "V",
    "compile_fx",
    "compile_fx_inner",
    "config",
    "config_comms",
    "fallback_handler",
    "lowerings",
]


@contextmanager
def cpp_for_cuda() -> Iterator[None]:
    """Inside the block, Inductor takes ``cuda`` for a device that gets C++ kernels."""
    common.init_backend_registration()
    with replaced_entry(
        common.device_codegens,
        "cuda",
        dataclasses.replace(common.device_codegens["cuda"], scheduling=CppScheduling),
    ):
        GPU_TYPES.remove("cuda")
        try:
            yield
        finally:
            GPU_TYPES.insert(0, "cuda")
