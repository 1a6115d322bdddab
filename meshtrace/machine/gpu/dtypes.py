"""The dtypes for which a GPU has no kernel. A meta kernel lets them pass, and often the CPU's too.

The table agrees with the dtypes that torch 2.13 and 2.16 declare for their own tests on GPUs, and
with the answers of an H100.
"""

from collections.abc import Sequence
from functools import cache

import torch

from meshtrace._torch.dispatch import OpOverload

_NAMES = {
    torch.bool: "Bool",
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float8_e4m3fn: "Float8_e4m3fn",
    torch.float8_e5m2: "Float8_e5m2",
}
HALVES = frozenset((torch.float16, torch.bfloat16))
_WHOLE = frozenset(each for each in _NAMES if not each.is_floating_point)
PRODUCTS = "mm addmm bmm baddbmm addbmm mv addmv dot vdot convolution"
#: By the dtypes that they lack, the ops. An op's in-place form lacks the same.
_LACKING = {
    _WHOLE: f"""
        {PRODUCTS} _trilinear _softmax _log_softmax logcumsumexp multinomial
        native_batch_norm native_group_norm native_layer_norm renorm
        avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d
        adaptive_max_pool3d max_pool2d_with_indices max_pool3d_with_indices
        grid_sampler_2d grid_sampler_3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
        upsample_trilinear3d celu elu gelu glu hardshrink hardsigmoid hardswish leaky_relu
        log_sigmoid_forward mish silu softplus softshrink frac hypot lerp logaddexp logaddexp2
        nextafter polar nll_loss_forward nll_loss2d_forward multi_margin_loss
        multilabel_margin_loss_forward binary_cross_entropy binary_cross_entropy_with_logits
        huber_loss smooth_l1_loss soft_margin_loss _prelu_kernel _fused_rms_norm var std uniform
        _upsample_bilinear2d_aa segment_reduce _native_batch_norm_legit
    """,
    _WHOLE - {torch.uint8}: """
        upsample_nearest1d upsample_nearest2d upsample_nearest3d
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    """,
    _WHOLE | HALVES: """
        _cdist_forward _pdist_forward _ctc_loss igamma igammac linalg_cholesky_ex
        _linalg_det _linalg_solve_ex _linalg_svd linalg_householder_product linalg_lu
        linalg_lu_factor_ex linalg_solve_triangular linalg_qr _linalg_eigh linalg_eig
        linalg_inv_ex cholesky cholesky_inverse cholesky_solve triangular_solve ormqr
        linalg_lu_solve linalg_ldl_factor_ex linalg_ldl_solve
    """,
    HALVES: "histc",
    frozenset([torch.bfloat16]): "_amp_foreach_non_finite_check_and_unscale",
    frozenset(_NAMES) - _WHOLE: "bitwise_and bitwise_or bitwise_xor bitwise_not gcd lcm",
    frozenset((torch.float8_e4m3fn, torch.float8_e5m2)): f"{PRODUCTS} add sub mul div abs",
    frozenset([torch.bool]): """
        argmax argmin topk kthvalue median nanmedian bucketize relu floor ceil round trunc
        reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d addcmul fmod remainder linalg_cross
    """,
}


@cache
def _lacked_by(op: OpOverload) -> frozenset[torch.dtype]:
    name = op._opname.removesuffix("_")
    return frozenset().union(*(own for own, names in _LACKING.items() if name in names.split()))


def check(op: OpOverload, tensors: Sequence[torch.Tensor]) -> None:
    """Raise as a GPU does, if it has no kernel of one of ATen's ops for these."""
    if lacked := _lacked_by(op):
        # A pointwise op works in the widest dtype of its operands.
        deciding = tensors if torch.Tag.pointwise in op.tags else tensors[:1]
        if deciding and all(each.dtype in lacked for each in deciding):
            kind = _NAMES[deciding[0].dtype]
            raise NotImplementedError(f"\"{op._opname}_cuda\" not implemented for '{kind}'")
