"""The dtypes for which a GPU has no kernel. A meta kernel lets them pass, and often the CPU's too.

The table agrees with the dtypes that torch 2.13 and 2.16 declare for their own tests on GPUs.
"""

from collections.abc import Sequence
from functools import cache

import torch

from meshtrace._torch.dispatch import OpOverload
from meshtrace._torch.modes import Args

_NAMES = {
    torch.bool: "Bool",
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
}
_HALVES = frozenset((torch.float16, torch.bfloat16))
_WHOLE = frozenset(_NAMES) - _HALVES
_PRODUCTS = "mm addmm bmm baddbmm addbmm mv addmv dot vdot convolution"
#: By the dtypes that they lack, the ops. An op's in-place form lacks the same.
_LACKING = {
    _WHOLE: f"""
        {_PRODUCTS} _trilinear _softmax _log_softmax logcumsumexp multinomial
        native_batch_norm native_group_norm native_layer_norm renorm
        avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d
        adaptive_max_pool3d max_pool2d_with_indices max_pool3d_with_indices
        grid_sampler_2d grid_sampler_3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
        upsample_trilinear3d celu elu gelu glu hardshrink hardsigmoid hardswish leaky_relu
        log_sigmoid_forward mish silu softplus softshrink frac hypot lerp logaddexp logaddexp2
        nextafter polar nll_loss_forward nll_loss2d_forward multi_margin_loss
    """,
    _WHOLE - {torch.uint8}: """
        upsample_nearest1d upsample_nearest2d upsample_nearest3d
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    """,
    _WHOLE | _HALVES: """
        _cdist_forward _pdist_forward _ctc_loss igamma igammac linalg_cholesky_ex
        _linalg_det _linalg_solve_ex _linalg_svd linalg_householder_product linalg_lu
        linalg_lu_factor_ex linalg_solve_triangular linalg_qr _linalg_eigh linalg_eig
        linalg_inv_ex
    """,
    _HALVES: "histc",
    frozenset([torch.bool]): """
        argmax argmin topk kthvalue median nanmedian bucketize relu floor ceil round trunc
        reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d
    """,
}
_TRANSFORMS = ("_fft_r2c", "_fft_c2c", "_fft_c2r")
#: All operands of these must have one dtype.
_UNMIXED = {getattr(torch.ops.aten, name).default for name in _PRODUCTS.split()}


@cache
def _lacked_by(op: OpOverload) -> frozenset[torch.dtype]:
    name = op._opname.removesuffix("_") if op.namespace == "aten" else None
    return next((own for own, names in _LACKING.items() if name in names.split()), frozenset())


def check(op: OpOverload, args: Args, tensors: Sequence[torch.Tensor]) -> None:
    """Raise as a GPU does, if it cannot run an op on these."""
    if op in _UNMIXED and len(dtypes := dict.fromkeys(each.dtype for each in tensors)) > 1:
        found = " and ".join(map(str, dtypes))
        raise RuntimeError(
            f"the operands of {op._opname} must have the same dtype, but got {found}"
        )
    if op._opname in _TRANSFORMS and tensors[0].dtype in (torch.float16, torch.complex32):
        sizes = [tensors[0].size(dim) for dim in args[1]]
        sizes[-1] = args[3] if op._opname == "_fft_c2r" else sizes[-1]
        if any(size & (size - 1) for size in sizes):
            raise RuntimeError(f"in half precision, cuFFT takes only powers of two, not {sizes}")
    if lacked := _lacked_by(op):
        # A pointwise op works in the widest dtype of its operands.
        deciding = tensors if torch.Tag.pointwise in op.tags else tensors[:1]
        if len({each.dtype for each in deciding}) == 1 and deciding[0].dtype in lacked:
            kind = _NAMES[deciding[0].dtype]
            raise NotImplementedError(f"\"{op._opname}_cuda\" not implemented for '{kind}'")
