"""What ATen's and cuDNN's kernels cost beyond reading their operands and writing their results.

The figures were measured on an H100, with tools/gpu/layers.py. A kernel that is bound by something
other than memory is given the bytes that a plain copy would move in its time. Such a kernel mostly
takes as long in bfloat16 as in float32, so those bytes go by the number of elements.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from meshtrace._torch.comm_ops import tensors_in
from meshtrace._torch.dispatch import suggest_memory_format
from meshtrace._torch.modes import Args, Kwargs, operands
from meshtrace.estimating.taping import op_work
from meshtrace.estimating.taping.op_work import Op, bytes_of
from meshtrace.estimating.taping.sizes import concrete
from meshtrace.estimating.taping.tape import Work
from meshtrace.machine.tensors.blanks import span_of

Tensors = Sequence[torch.Tensor]


class Cost(NamedTuple):
    work: Work
    #: The bytes that the kernel needs only while it runs.
    workspace: int = 0


#: For each element of the largest tensor: with the channels first, and with the channels last.
_PER_ELEMENT = {
    "native_batch_norm": (20, 14),
    "native_batch_norm_backward": (30, 12),
    "native_group_norm": (15, 36),
    "native_group_norm_backward": (21, 42),
    "max_pool2d_with_indices": (12, 12),
    "max_pool2d_with_indices_backward": (34, 28),
    "avg_pool2d": (9, 18),
    "avg_pool2d_backward": (53, 53),
    "upsample_nearest2d": (7, 18),
    "upsample_nearest2d_backward": (5, 10),
    "upsample_bilinear2d": (75, 26),
    "upsample_bilinear2d_backward": (50, 37),
    "cumsum": (13, 13),
    "embedding_dense_backward": (19, 19),
    "sort": (100, 100),
}
#: Ops of several kernels: how often they move the op's own bytes, and how many temporaries they
#: have of the size of their first operand.
_IN_PASSES = {
    "native_layer_norm_backward": (2.1, 0),
    "_fused_rms_norm_backward": (2.1, 0),
    "_softmax_backward_data": (2, 1),
    "logsumexp": (7, 1),
    "binary_cross_entropy_with_logits": (6.5, 2),
    "mse_loss": (1.6, 1),
}
#: For each element of a copy or an elementwise op that cannot load whole vectors, and of one that
#: also reads or writes across the rows.
_UNVECTORISED, _TRANSPOSED = 8.5, 24
#: For each element that is written by its index, and the same for ``index_put``.
_PER_INDEXED, _PER_PUT = 20, 6
#: One thread walks through all classes of a softmax that is not over the last dimension. These
#: are for each class, in the forward. The backward takes half.
_PER_CLASS = 3_500_000
#: A sort of longer rows than this sorts pairs of indices, in memory of its own.
_SHORT_ROW = 4096
#: cuDNN is no faster for the three channels of an image than for so many.
_LEAST_CHANNELS = 32
#: For each product of a depthwise convolution, with the channels first and last, and the factor on
#: that for each gradient.
_PER_TAP, _TAPS_BACKWARDS = (2.1, 0.55), 1.6
#: The dimension of the heads, in torch's attention and in the stand-ins for other libraries'.
_HEADS_AT = {"aten": 1, "meshtrace_kernels": 2}


def cost_of(
    op: Op, args: Args, kwargs: Kwargs, result: object, work: Work, *, is_in_place: bool = False
) -> Cost:
    """Add to an op's plain ``work``. With ``is_in_place``, it stands for its in-place form."""
    name = op_work.name_of(op).removesuffix("_")
    given, made = operands(args, kwargs), tensors_in(result)
    dense = [
        each for each in (*given, *made) if each.layout is torch.strided and not each.is_nested
    ]
    if not given or len(dense) < len(given) + len(made):
        return Cost(work)
    if work.kind == "attention":
        return Cost(work, _for_attention(op, made) if "backward" in name and made[1:] else 0)
    if work.kind == "convolution" and name.startswith("convolution"):
        return _of_convolution(work, args, made, is_backward=name.endswith("backward"))
    if work.flops:
        return Cost(work)
    if op_work.writes_by_index(op):
        copied = 0 if is_in_place or name != op_work.name_of(op) else 2 * bytes_of(given[0])
        per_element = _PER_PUT if name == "index_put" else _PER_INDEXED
        written = max(_count(given[-1]) * per_element, sum(map(bytes_of, given[1:])))
        return Cost(msgspec.structs.replace(work, bytes=copied + written))
    size, workspace = _of_other(name, args, given, dense, work.bytes)
    if size == work.bytes and (name in ("_to_copy", "copy", "clone") or op_work.is_pointwise(op)):
        size = _of_elementwise(dense)
    return Cost(_moving(work, size), workspace)


def _moving(work: Work, size: float) -> Work:
    return work if size <= work.bytes else msgspec.structs.replace(work, bytes=int(size))


def _count(tensor: torch.Tensor) -> int:
    return concrete(tensor.numel())


def _has_channels_last(tensor: torch.Tensor) -> bool:
    return suggest_memory_format(tensor) is not torch.contiguous_format


def _of_other(
    name: str, args: Args, given: Tensors, every: Tensors, size: int
) -> tuple[float, int]:
    """Return the bytes and the workspace of an op that multiplies no matrices."""
    first, workspace = given[0], 0
    if name in _PER_ELEMENT:
        size = max(map(_count, every)) * _PER_ELEMENT[name][any(map(_has_channels_last, given))]
    elif name in _IN_PASSES:
        passes, temporaries = _IN_PASSES[name]
        size, workspace = int(size * passes), temporaries * _count(first) * first.element_size()
    if name == "embedding_dense_backward":
        workspace = _count(first) * 4
    elif name == "sort" and first.dim():
        is_long = concrete(first.size(args[1] if len(args) > 1 else -1)) > _SHORT_ROW
        workspace = _count(first) * (16 + first.element_size()) if is_long else 0
    elif name == "topk" and first.dim():
        size = _of_topk(first, args[2] if len(args) > 2 else -1)
    elif name in ("_softmax", "_log_softmax") and first.dim():
        workspace = 0 if first.is_contiguous() else bytes_of(first)
        size = max(size + 2 * workspace, _walked(first, args[1]))
    elif name.endswith("softmax_backward_data") and first.dim():
        size = max(size, _walked(first, args[2]) // 2)
    return size, workspace


def _of_topk(scores: torch.Tensor, dim: int) -> int:
    """A row takes at least a warp of 32 threads, and a long one is split among blocks."""
    width = concrete(scores.size(dim)) or 1
    return _count(scores) // width * min(max(width, 32) * 160, 40_000 + width * 50)


def _walked(scores: torch.Tensor, dim: int) -> int:
    sizes = list(map(concrete, scores.shape))
    return sizes[dim] * _PER_CLASS if math.prod(sizes[dim % len(sizes) + 1 :]) > 64 else 0


def _of_elementwise(tensors: Tensors) -> float:
    tensors = [each for each in tensors if each.dim()]
    if not tensors:
        return 0
    count = max(map(_count, tensors))
    if count < 1 << 16:
        return 0
    layouts = {_layout(each) for each in tensors}
    whole = (_layout(each) for each in tensors if bytes_of(each) == count * each.element_size())
    if len({layout[0] for layout in whole if layout[0][1] == 1}) > 1:
        return count * _TRANSPOSED
    is_cast = len({each.dtype for each in tensors if each.is_floating_point()}) > 1
    is_narrowed = len(tensors) == 2 and tensors[0].dtype is torch.float32
    has_gaps = len(layouts) > 1 or any(bytes_of(each) != _span(each) for each in tensors)
    return count * _UNVECTORISED if has_gaps or (is_cast and not is_narrowed) else 0


def _layout(tensor: torch.Tensor) -> tuple[tuple[int, int], ...]:
    """Return each dimension that a tensor walks along, counted from the end, with its stride."""
    steps = zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True)
    walked = ((dim, concrete(step)) for dim, (size, step) in enumerate(steps) if concrete(size) > 1)
    return tuple(sorted((each for each in walked if each[1]), key=lambda each: each[1]))


def _span(tensor: torch.Tensor) -> int:
    shape, stride = (list(map(concrete, each)) for each in (tensor.shape, tensor.stride()))
    return span_of(shape, stride) * tensor.element_size()


def _for_attention(op: Op, gradients: Tensors) -> int:
    """Return the workspace of attention's backward.

    It sums the queries' gradient in float32. If several query heads share a key head, it also makes
    the gradients of keys and values for each query head, before it sums them.
    """
    query, key = gradients[:2]
    dim = _HEADS_AT.get(getattr(op, "namespace", ""))
    repeats = 1 if dim is None else concrete(query.size(dim)) // max(concrete(key.size(dim)), 1)
    return _count(query) * 4 + (2 * repeats * bytes_of(key) if repeats > 1 else 0)


def _of_convolution(work: Work, args: Any, made: Tensors, *, is_backward: bool) -> Cost:
    """cuDNN copies the images to put their channels last, unless it can use a plain product."""
    output, (images, weight) = (args[0], args[1:3]) if is_backward else (made[0], args[:2])
    stride, groups = (args[4], args[9]) if is_backward else (args[3], args[8])
    passes = sum(args[10][:2]) if is_backward else 1
    channels, taps = concrete(weight.size(1)), math.prod(map(concrete, weight.shape[2:]))
    is_last = _has_channels_last(images) or _has_channels_last(weight)
    if groups > 1 and channels == 1:
        size = _count(output) * taps * _PER_TAP[is_last]
        return Cost(_moving(work, size * _TAPS_BACKWARDS * passes if is_backward else size))
    pixels = math.prod(map(concrete, images.shape[2:]))
    is_a_product = taps == 1 and set(stride) == {1} and pixels % 8 == 0
    is_copied = not (is_last or is_a_product or work.precision == "full")
    copies = bytes_of(images) + bytes_of(output) if is_copied else 0
    slowdown = max(_LEAST_CHANNELS / channels, 1) if groups == 1 else 1
    work = msgspec.structs.replace(work, slowdown=slowdown)
    return Cost(_moving(work, work.bytes + 2 * copies * passes), copies)
