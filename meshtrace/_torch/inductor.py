"""Private names of Inductor. Importing this loads all of Inductor, which takes seconds."""

from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch._inductor import config, config_comms
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._inductor.ir import TensorBox
from torch._inductor.lowering import fallback_handler, lowerings
from torch._inductor.virtualized import V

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
