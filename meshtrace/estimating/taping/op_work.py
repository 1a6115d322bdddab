"""The bytes and the FLOPs of one op."""

import math
import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.utils import flop_counter

from meshtrace._torch.comm_ops import bind, role_of, tensors_in
from meshtrace._torch.dispatch import (
    HigherOrderOperator,
    OpOverload,
    reads_only_shapes,
    written_tensors,
)
from meshtrace._torch.modes import Args, Kwargs, operands
from meshtrace._torch.version import torch_version
from meshtrace.estimating.taping.sizes import concrete
from meshtrace.estimating.taping.tape import AttentionKernel, KernelKind, Precision, Work

Op = OpOverload | HigherOrderOperator
#: These read no more of their first operand than they give.
_LOOK_UPS = ("embedding", "index", "index_select", "gather", "nll_loss_forward")
_WRITING_BY_INDEX = ("scatter", "scatter_add", "index_put", "index_add", "index_copy")
#: These do not read what they write.
_OVERWRITING = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")
_WITHOUT_KERNEL = ("_unsafe_view", "_local_scalar_dense", "set_", "resize_", "record_stream")
#: ATen's ops that do far more than they read.
_HEAVY = re.compile(
    r"mm(_|$)|matmul|convolution|attention|rnn|lstm|gru|linalg_(?!vector)|fft|cdist|linear$"
)
_ATTENTION = re.compile("attention|^flash_fwd$")
_REDUCTION = re.compile(r"norm|softmax|loss")
_COPY = re.compile(r"(^|_)(copy|cat|clone|stack|embedding|index|gather|scatter|repeat)(_|$)")
#: The host must learn the size of their result from the GPU.
_SYNCHRONISING = re.compile(r"_local_scalar_dense|equal|nonzero|masked_select|bincount|_?unique.*")
_TORCHS_OWN = ("aten", "prims", "prim", "fsdp", "inductor", "profiler", "meshtrace", "_dtensor")


@cache
def name_of(op: Op) -> str:
    return str(op.overloadpacket.__name__ if isinstance(op, OpOverload) else op.name())


def bytes_of(tensor: torch.Tensor) -> int:
    """Return the bytes that a kernel reads of a tensor. What is broadcast is read once."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return 0
    sizes = (
        size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if concrete(step)
    )
    return math.prod(map(concrete, sizes)) * tensor.element_size()


@cache
def runs_no_kernel(op: Op) -> bool:
    if not isinstance(op, OpOverload):
        return False
    name = name_of(op)
    is_idle = op.is_view or "empty" in name or name in _WITHOUT_KERNEL
    return is_idle or torch.Tag.inplace_view in op.tags or role_of(op) is not None


@cache
def writes_by_index(op: Op) -> bool:
    return name_of(op).removesuffix("_") in _WRITING_BY_INDEX


def is_look_up(op: Op) -> bool:
    return name_of(op) in _LOOK_UPS


@cache
def synchronises(op: Op) -> bool:
    return bool(_SYNCHRONISING.fullmatch(name_of(op)))


@cache
def kind_of(op: Op) -> KernelKind:
    """Return the kind of an op that multiplies no matrices."""
    tags = {tag.name for tag in getattr(op, "tags", ())}
    if "reduction" in tags or _REDUCTION.search(name_of(op)):
        return "reduction"
    return "copy" if _COPY.search(name_of(op)) else "elementwise"


@cache
def is_pointwise(op: Op) -> bool:
    return torch.Tag.pointwise in getattr(op, "tags", ())


def tokens_of(op: object, given: Sequence[torch.Tensor]) -> tuple[int, int] | None:
    """For an embedding of sequences, return how many tokens it looks up, and its rows."""
    if op is not torch.ops.aten.embedding.default:
        return None
    return concrete(given[1].numel()), concrete(given[0].size(0))


def least_result(op: Op, args: Args) -> int:
    """Return the fewest bytes that an op's result takes.

    Before 2.16 these losses are reduced in place, and keep the storage of all their terms.
    """
    keeps_terms = name_of(op) in ("mse_loss", "smooth_l1_loss") and torch_version() < (2, 16)
    return bytes_of(args[0]) if keeps_terms else 0


def is_uncounted(op: Any, work: Work) -> bool:
    """Whether it may do arithmetic that is not counted, or is counted by a guess."""
    if not isinstance(op, OpOverload):
        return True
    is_suspect = op.namespace not in _TORCHS_OWN or _HEAVY.search(name_of(op))
    return bool(is_suspect) and not work.flops


def work_of(op: Op, args: Args, kwargs: Kwargs, result: object) -> Work:
    given, made = operands(args, kwargs), tensors_in(result)
    read = list(map(bytes_of, given))
    written = sum(map(bytes_of, made))
    if isinstance(op, OpOverload) and op._schema.is_mutable:
        written = sum(map(bytes_of, written_tensors(op, args, kwargs)))
        if name_of(op) in _OVERWRITING or "out" in kwargs:
            read.append(-written)
    if len(given) == 2 and given[0] is given[1] and is_pointwise(op):
        read[1] = 0
    if isinstance(op, OpOverload) and reads_only_shapes(op):
        read = []
    elif is_look_up(op):
        read[0] = min(read[0], written)
    is_attention = bool(_ATTENTION.search(name_of(op))) and len(given) >= 3 and given[0].dim() == 4
    flops = (is_attention and _attention_flops(op, args, kwargs)) or _flops(
        op, args, kwargs, result
    )
    size = sum(read) + written
    if not flops:
        return Work(size, kind=kind_of(op))
    work = partial(Work, size, concrete(flops), _precision(op, given))
    if is_attention:
        query = given[0].shape
        length, head = max(map(concrete, query[1:3])), concrete(query[3])
        length *= 2 if _attends_to_all(op, args, kwargs) else 1
        return work("attention", length, _attention_kernel(op), head)
    if "convolution" in name_of(op):
        return work("convolution")
    depth = concrete(flops) // (2 * concrete(made[0].numel()) or 1) if made else 0
    is_plain = name_of(op) in ("mm", "addmm", "bmm", "baddbmm")
    return work("matmul", depth, alignment=_alignment([*given, *made]) if is_plain else 16)


def _alignment(tensors: Sequence[torch.Tensor]) -> int:
    """Return the greatest power of two, up to 16, that divides the bytes of all matrices' rows."""
    matrices = (each for each in tensors if each.layout is torch.strided and each.dim() > 1)
    rows = (
        max(map(concrete, each.stride()[-2:])) * each.element_size()
        for each in matrices
        if min(map(concrete, each.shape[-2:])) > 1
    )
    return math.gcd(16, *rows)


def _attends_to_all(op: Op, args: Args, kwargs: Kwargs) -> bool:
    named = bind(op, args, kwargs) if isinstance(op, OpOverload) else {}
    return "key" in named and not named.get("is_causal") and named.get("attn_bias") is None


def _attention_kernel(op: Op) -> AttentionKernel:
    name = name_of(op)
    if "cudnn" in name:
        return "fastest"
    return "efficient" if "efficient" in name else "flash"


def _flops(op: Op, args: Args, kwargs: Kwargs, result: object) -> int:
    if name_of(op) == "convolution_backward":  # torch's formula forgets the groups.
        gradient, images, weight = args[:3]
        each = concrete((images if args[7] else gradient).numel()) * concrete(weight.numel())
        return 2 * each // concrete(weight.size(0)) * sum(args[10][:2])
    if name_of(op) in ("_grouped_mm", "_scaled_grouped_mm"):
        return int(2 * concrete(args[0].numel()) * concrete(args[1].size(-1)))
    packet = getattr(op, "overloadpacket", None)
    if isinstance(op, OpOverload) and op.namespace == "aten":
        packet = getattr(
            torch.ops.aten, name_of(op).removeprefix("_int_").removesuffix("_"), packet
        )
    if (formula := flop_counter.flop_registry.get(packet)) is None:
        return 0
    try:
        return formula(*(a for a in args if type(a) is not torch.dtype), **kwargs, out_val=result)
    except Exception:
        return 0  # The op itself has run, and is then named among the estimate's caveats.


def _attention_flops(op: Op, args: Args, kwargs: Kwargs) -> int:
    """Return the FLOPs of an attention kernel.

    torch's formulas know neither shared heads nor that kernels skip what a mask hides.
    """
    named = bind(op, args, kwargs) if isinstance(op, OpOverload) else {}
    if not named and name_of(op).startswith("flex_attention"):
        named = {"query": args[0], "key": args[1], "value": args[2], "is_causal": True}
    if not {"query", "key", "value"} <= named.keys():
        return 0
    query, key, value = (named[name].shape for name in ("query", "key", "value"))
    shapes = (query, (*query[:2], *key[2:]), (*query[:2], *value[2:]))
    if "backward" in name_of(op):
        flops = flop_counter.sdpa_backward_flop_count((*query[:3], value[3]), *shapes)
    else:
        flops = flop_counter.sdpa_flop_count(*shapes)
    return flops // 2 if named.get("is_causal") else flops


def _precision(op: Op, given: Sequence[torch.Tensor]) -> Precision:
    width = min((each.element_size() for each in given if each.dim() > 1), default=4)
    if "attention" in name_of(op):
        width = given[0].element_size()
    if width <= 2:
        return "8-bit" if width == 1 else "16-bit"
    # cuDNN takes TF32 unless it is told not to. Attention builds float32 products from TF32 ones.
    allows_tf32 = "convolution" in name_of(op) or "attention" in name_of(op)
    allows_tf32 |= torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if width == 4 and allows_tf32 else "full"
