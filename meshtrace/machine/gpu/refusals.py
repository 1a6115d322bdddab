"""The calls that a GPU's kernels refuse, although a meta kernel or the CPU's would take them."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch

from meshtrace._torch import frames
from meshtrace._torch.dispatch import OpOverload
from meshtrace._torch.modes import Args
from meshtrace.machine.gpu import dtypes

Tensors = Sequence[torch.Tensor]
#: Gets an op's name, its arguments and the tensors among them, and raises if a GPU would.
Rule = Callable[[str, Args, Tensors], None]
_LONG, _INTEGERS = (torch.int64,), (torch.int64, torch.int32)


def _one_dtype(name: str, operands: Sequence[object]) -> None:
    kinds = dict.fromkeys(each.dtype for each in operands if isinstance(each, torch.Tensor))
    if len(kinds) > 1:
        found = " and ".join(map(str, kinds))
        raise RuntimeError(f"the operands of {name} must have the same dtype, but got {found}")


def _all_alike(name: str, args: Args, tensors: Tensors) -> None:
    _one_dtype(name, tensors)


def _alike_at(places: Sequence[int], name: str, args: Args, tensors: Tensors) -> None:
    _one_dtype(name, [args[place] for place in places if place < len(args)])


def _indices_at(
    place: int, taken: Sequence[torch.dtype], name: str, args: Args, tensors: Tensors
) -> None:
    if (found := args[place].dtype) not in taken:
        raise RuntimeError(f"{name} takes indices of {' or '.join(map(str, taken))}, not {found}")


def _index_put(name: str, args: Args, tensors: Tensors) -> None:
    """With ``accumulate``, or with a single value from the host, the dtypes may differ."""
    if not any(args[3:4]) and not (args[2].is_cpu and args[2].numel() == 1):
        _one_dtype(name, (args[0], args[2]))


def _batch_norm(name: str, args: Args, tensors: Tensors) -> None:
    """Its weights may be in float32 for an input in half precision."""
    weight = args[1]
    if weight is not None and not (
        args[0].dtype in dtypes.HALVES and weight.dtype is torch.float32
    ):
        _one_dtype(name, args[:2])


def _fused_adam(name: str, args: Args, tensors: Tensors) -> None:
    """Its state may be in bfloat16 for weights in float32."""
    for weight, average in zip(args[0], args[2], strict=True):
        if (weight.dtype, average.dtype) != (torch.float32, torch.bfloat16):
            _one_dtype(name, (weight, average))


def _transform(name: str, args: Args, tensors: Tensors) -> None:
    if tensors[0].dtype in (torch.float16, torch.complex32):
        sizes = [tensors[0].size(dim) for dim in args[1]]
        sizes[-1] = args[3] if name == "_fft_c2r" else sizes[-1]
        if any(size & (size - 1) for size in sizes):
            raise RuntimeError(f"in half precision, cuFFT takes only powers of two, not {sizes}")


def _joined(name: str, args: Args, tensors: Tensors) -> None:
    if (place := next((n for n, each in enumerate(args[0]) if not each.dim()), None)) is not None:
        raise RuntimeError(f"zero-dimensional tensor (at position {place}) cannot be concatenated")


def _not_deterministic(name: str, args: Args, tensors: Tensors) -> None:
    if torch.are_deterministic_algorithms_enabled():
        text = (
            f"{name}_cuda does not have a deterministic implementation, but you set "
            "'torch.use_deterministic_algorithms(True)'"
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(text)
        warnings.warn(text, stacklevel=1)


def _loss_of_images(name: str, args: Args, tensors: Tensors) -> None:
    if args[3]:  # Only the reduction is not deterministic.
        _not_deterministic(name, args, tensors)


_BY_ATOMICS = """
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward avg_pool3d_backward
    adaptive_max_pool2d_backward fractional_max_pool2d_backward fractional_max_pool3d_backward
    grid_sampler_2d_backward grid_sampler_3d_backward upsample_linear1d_backward
    upsample_bicubic2d_backward reflection_pad1d_backward reflection_pad3d_backward
"""
#: Each rule, and the ops that it holds for. So it does for their in-place forms.
_RULES: list[tuple[Rule, str]] = [
    (_all_alike, dtypes.PRODUCTS),
    (_all_alike, "native_layer_norm native_group_norm grid_sampler_2d grid_sampler_3d"),
    (_all_alike, "_cdist_forward linalg_cross heaviside complex polar binary_cross_entropy"),
    (partial(_alike_at, (0, 2)), "put nll_loss_forward nll_loss2d_forward"),
    (partial(_alike_at, (0, 3)), "index_add index_copy index_reduce"),
    (partial(_alike_at, (0, 4)), "multi_margin_loss"),
    (partial(_alike_at, (0, 6)), "_embedding_bag _embedding_bag_forward_only"),
    (partial(_indices_at, 1, (torch.int64, torch.uint8)), "nll_loss_forward"),
    (partial(_indices_at, 1, _LONG), "put nll_loss2d_forward multi_margin_loss"),
    (partial(_indices_at, 2, _LONG), "index_copy index_fill"),
    (partial(_indices_at, 2, _INTEGERS), "index_add index_reduce index_select"),
    (_joined, "cat"),
    (_index_put, "index_put _index_put_impl"),
    (_batch_norm, "native_batch_norm _native_batch_norm_legit _batch_norm_with_update"),
    (_fused_adam, "_fused_adam _fused_adamw"),
    (_transform, "_fft_r2c _fft_c2c _fft_c2r"),
    (_not_deterministic, _BY_ATOMICS),
    (_loss_of_images, "nll_loss2d_forward"),
]


@cache
def _rules_of(op: OpOverload) -> tuple[Rule, ...]:
    name = op._opname.removesuffix("_")
    if op._overloadname not in ("default", "int_Scalar", "int_Tensor", "tensor_lr"):
        return ()
    return tuple(rule for rule, names in _RULES if name in names.split())


def check(op: OpOverload, args: Args, tensors: Tensors) -> None:
    """Raise as a GPU does, if it cannot run an op on these."""
    if op.namespace != "aten":
        return
    try:
        for rule in _rules_of(op):
            rule(op._opname, args, tensors)
        dtypes.check(op, tensors)
    except RuntimeError:
        # Inductor leaves products to cuBLAS. Its own kernels cast what they read.
        if op._opname in dtypes.PRODUCTS.split() or not frames.is_in_a_graph():
            raise
