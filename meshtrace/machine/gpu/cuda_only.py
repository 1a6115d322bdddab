"""Kernels for ops that only GPUs have, or in which GPUs do more. They work on CPU tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshtrace._torch.dispatch import tree_map_only
from meshtrace.machine.gpu import attention_kernels, batch_norm

aten = torch.ops.aten
_NARROW = (torch.float16, torch.bfloat16, torch.complex32)
_WITHOUT_HALVES = """
    avg_pool3d avg_pool3d_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward
    _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward multi_margin_loss
    multi_margin_loss_backward multilabel_margin_loss_forward multilabel_margin_loss_backward
    _fft_r2c _fft_c2c _fft_c2r
"""


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _dropout(
    x: Tensor, p: float, train: bool | None, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    mask = torch.ones_like(x, dtype=torch.bool)
    if train is False:
        return x.clone(), mask
    mask.bernoulli_(1 - p, generator=generator)
    return x * mask * (0 if p == 1 else 1 / (1 - p)), mask


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    wide = _wide(x)
    mean = wide.square().mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (mean + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(x.dtype).contiguous(), scale


def _rms_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    scale: Tensor,
    weight: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    normalised, inner = _wide(x) * scale, _wide(gradient) * (1 if weight is None else weight)
    along = (inner * normalised).mean(list(range(-len(shape), 0)), keepdim=True)
    of_x = ((inner - normalised * along) * scale).to(x.dtype) if wanted[0] else None
    if weight is None or not wanted[1]:
        return of_x, None
    return of_x, (gradient * normalised).reshape(-1, *shape).sum(0).to(weight.dtype)


def _widening(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A GPU's softmax can read halves and write floats."""
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def _narrowing(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda gradient, out, dim, dtype: op(gradient, out, dim, out.dtype).to(dtype)


def _with_out_dtype(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(*args: Any, **kwargs: object) -> Tensor:
        return op(*map(_wide, args[:-1]), **kwargs).to(args[-1])

    return kernel


def _in_floats(op: Callable[..., Any]) -> Callable[..., Any]:
    """The CPU's kernel takes no halves."""

    def kernel(*args: Any) -> Any:
        narrow = next((e.dtype for e in args if isinstance(e, Tensor) and e.dtype in _NARROW), None)
        if narrow is None:
            return op(*args)
        result = op(
            *(_wide(e) if isinstance(e, Tensor) and e.dtype in _NARROW else e for e in args)
        )
        real = narrow.to_real()
        return tree_map_only(
            Tensor, lambda e: e.to(torch.chalf if e.is_complex() else real), result
        )

    return kernel


def _histogram(x: Tensor, *args: object) -> Tensor:
    """A GPU counts integers too, as routers of experts do."""
    return aten.histc(x if x.is_floating_point() else x.double(), *args).to(x.dtype)


def _lstm_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    gates = _biased(of_input, input_bias) + _biased(of_hidden, hidden_bias)
    keep, forget, new, show = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    ours, theirs = (
        _biased(*each).chunk(3, 1) for each in ((of_input, input_bias), (of_hidden, hidden_bias))
    )
    reset, update = ((ours[n] + theirs[n]).sigmoid() for n in range(2))
    new = (ours[2] + reset * theirs[2]).tanh()
    return new + update * (hidden - new), of_input


def _ctc_loss(scores: Tensor, targets: Tensor, *args: Any) -> Tensor:
    """Under a dispatch mode, torch would divide by the lengths without moving them."""
    lengths = (each.to(scores.device) for each in args[:2])
    return aten.ctc_loss.Tensor.decompose(scores, targets, *lengths, *args[2:])


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


_KERNELS: dict[str, Callable[..., object]] = {
    "native_dropout": _dropout,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_softmax": _widening(aten._softmax),
    "_log_softmax": _widening(aten._log_softmax),
    "_softmax_backward_data": _narrowing(aten._softmax_backward_data),
    "_log_softmax_backward_data": _narrowing(aten._log_softmax_backward_data),
    "histc": _histogram,
    **{f"{n}.dtype": _with_out_dtype(getattr(aten, n)) for n in ("mm", "bmm", "addmm", "baddbmm")},
    **{name: _in_floats(getattr(aten, name).default) for name in _WITHOUT_HALVES.split()},
    **attention_kernels.KERNELS,
    **batch_norm.KERNELS,
}
#: These are written with other ops of the device, so that autograd finds their backward.
COMPOSITES: dict[str, Callable[..., object]] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "ctc_loss.Tensor": _ctc_loss,
    **{
        f"_use_{library}_ctc_loss{overload}": lambda *args: False
        for library in ("cudnn", "miopen")
        for overload in ("", ".Tensor")
    },
}
KERNELS = {f"aten::{name}": kernel for name, kernel in (_KERNELS | COMPOSITES).items()}
