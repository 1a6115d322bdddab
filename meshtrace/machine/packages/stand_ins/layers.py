"""The fused layers that come with flash-attn: norms, rotary embeddings, SwiGLU and the loss."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from meshtrace.errors import NotSimulated


def normalised(
    x: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: float, *, is_rms: bool
) -> Tensor:
    """torch's fused kernels keep what these do: the input, and a statistic or two for each row."""
    weight, bias = (each if each is None else each.to(x.dtype) for each in (weight, bias))
    with torch.autocast("cuda", enabled=False):
        if not is_rms:
            return F.layer_norm(x, shape, weight, bias, eps)
        out = F.rms_norm(x, shape, weight, eps)
        return out if bias is None else out + bias


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    *,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    **others: Any,
) -> Any:
    for name in (
        name for name, value in others.items() if value is not None and value is not False
    ):
        raise NotSimulated(f"the argument {name} of flash-attn's layer_norm_fn")
    total = F.dropout(x, dropout_p) if dropout_p else x
    total = total.float() if residual_in_fp32 else total
    total = total if residual is None else (total + residual).to(residual.dtype)
    weight = weight + 1 if zero_centered_weight else weight
    out = normalised(total, x.shape[-1:], weight, bias, eps, is_rms=is_rms_norm).to(x.dtype)
    return (out, total) if prenorm else out


def rms_norm_fn(*args: Any, **kwargs: Any) -> Any:
    return layer_norm_fn(*args, **kwargs, is_rms_norm=True)


class RMSNorm(nn.Module):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, **where: Any
    ) -> None:
        super().__init__()
        self.eps, self.dropout_p = eps, dropout_p
        self.weight = nn.Parameter(torch.ones(hidden_size, **where))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        options = {"eps": self.eps, "prenorm": prenorm, "residual_in_fp32": residual_in_fp32}
        return rms_norm_fn(
            x, self.weight, None, residual, dropout_p=self.dropout_p * self.training, **options
        )


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Autograd keeps only the cosines and the sines, as the kernel does."""
    if cu_seqlens is None and isinstance(seqlen_offsets, int):
        places: Any = slice(seqlen_offsets, seqlen_offsets + x.size(-3))
    elif cu_seqlens is None:
        places = torch.arange(x.size(1), device=x.device) + torch.as_tensor(seqlen_offsets)[:, None]
    else:
        rows = torch.arange(len(x), device=x.device)
        places = (
            rows - cu_seqlens[torch.bucketize(rows, cu_seqlens, right=True) - 1] + seqlen_offsets
        )
    cos, sin, width = cos[places].unsqueeze(-2), sin[places].unsqueeze(-2), 2 * cos.size(-1)
    side = -1 if interleaved else -2
    first, second = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(side)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], side)
    out = torch.cat([turned.flatten(-2).to(x.dtype), x[..., width:]], -1)
    return x.copy_(out) if inplace else out


class RotaryEmbedding(nn.Module):
    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False, **others: Any
    ) -> None:
        super().__init__()
        if others.get("scale_base") is not None:
            raise NotSimulated("the argument scale_base of flash-attn's RotaryEmbedding")
        self.dim, self.base, self.interleaved = dim, base, interleaved

    def forward(
        self, qkv: Tensor, kv: Tensor | None = None, seqlen_offset: int = 0, **_: object
    ) -> Any:
        rates = self.base ** -(torch.arange(0, self.dim, 2, device=qkv.device) / self.dim)
        angles = torch.arange(qkv.size(1) + seqlen_offset, device=qkv.device)[:, None] * rates
        how = (
            angles.cos().to(qkv.dtype),
            angles.sin().to(qkv.dtype),
            self.interleaved,
            False,
            seqlen_offset,
        )
        *turned, values = (qkv if kv is None else kv).unbind(2)
        packed = torch.stack([*(apply_rotary_emb(each, *how) for each in turned), values], 2)
        return packed if kv is None else (apply_rotary_emb(qkv, *how), packed)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradient * up, gate), gradient * F.silu(gate)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up)


@torch.library.custom_op("meshtrace_kernels::logsumexp", mutates_args=())
def _logsumexp(logits: Tensor, scale: float) -> Tensor:
    """It is one op, since the kernel makes no copy of the logits in single precision."""
    return (logits.float() * scale).logsumexp(-1)


@torch.library.custom_op("meshtrace_kernels::cross_entropy_backward", mutates_args=())
def _loss_gradient(
    logits: Tensor,
    totals: Tensor,
    labels: Tensor,
    of_total: Tensor,
    of_label: Tensor,
    of_all: Tensor,
    scale: float,
) -> Tensor:
    is_label = torch.arange(logits.size(1), device=logits.device) == labels[:, None]
    shares = (logits.float() * scale - totals[:, None]).exp()
    gradient = shares * of_total[:, None] - is_label * of_label[:, None] - of_all[:, None]
    return (gradient * scale).to(logits.dtype)


_logsumexp.register_fake(lambda logits, scale: logits.new_empty(len(logits), dtype=torch.float32))
_loss_gradient.register_fake(lambda logits, *_: torch.empty_like(logits))


class _CrossEntropy(torch.autograd.Function):
    """It keeps the logits and a logsumexp for each row. A group shares out the classes."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        smoothing, scale, square, ignored, group = options
        ranks, width = 1 if group is None else dist.get_world_size(group), logits.size(1)
        own = labels - (dist.get_rank(group) * width if ranks > 1 else 0)
        picked = logits.gather(1, own.clamp(0, width - 1)[:, None])[:, 0] * (
            (own >= 0) & (own < width)
        )
        losses = -scale * (1 - smoothing) * picked.float()
        if smoothing:
            losses -= scale * smoothing * logits.sum(-1, dtype=torch.float32) / (width * ranks)
        totals = _logsumexp(logits, scale)
        if ranks > 1:
            dist.all_gather_into_tensor(
                parts := totals.new_empty(ranks, len(totals)), totals[None], group
            )
            summing = dist.all_reduce(losses, group=group, async_op=True)
            totals = parts.logsumexp(0)
            summing.wait()
        counts = labels != ignored
        z_losses = square * totals.square() * counts
        ctx.save_for_backward(logits, totals, own, counts)
        ctx.options = (smoothing, scale, square, width * ranks)
        ctx.mark_non_differentiable(z_losses)
        return (losses + totals) * counts + z_losses, z_losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (logits, totals, own, counts), (smoothing, scale, square, classes) = (
            ctx.saved_tensors,
            ctx.options,
        )
        gradient = gradient * counts
        factors = (1 + 2 * square * totals, 1 - smoothing, smoothing / classes)
        return _loss_gradient(
            logits, totals, own, *(gradient * each for each in factors), scale
        ), *[None] * 6


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    options = (label_smoothing, float(logit_scale), lse_square_scale, ignore_index, process_group)
    return _CrossEntropy.apply(logits, labels, *options)


class CrossEntropyLoss(nn.Module):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        return_z_loss: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.ignore_index, self.reduction, self.return_z_loss = (
            ignore_index,
            reduction,
            return_z_loss,
        )
        self._options = options

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        both: Any = cross_entropy_loss(
            input, target, ignore_index=self.ignore_index, **self._options
        )
        if self.reduction != "none":
            count = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
            both = tuple(each.sum() / count for each in both)
        return both if self.return_z_loss else both[0]
