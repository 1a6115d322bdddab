"""Holds our stand-ins for CUDA packages against plain torch. Each argument names a function."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

REAL = "--real" in sys.argv


def drawn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def agree(ours, plain, *tensors, kept=None, tolerance=0.04):
    """``kept`` is the bytes that the forward may keep for the backward, beside its inputs."""
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        out = ours(*tensors)
    for tensor in tensors:
        saved.pop(tensor.untyped_storage().data_ptr(), None)
    assert kept is None or sum(each.nbytes() for each in saved.values()) == kept
    weights, sides = torch.randn(out.shape, device="cuda"), []
    for result in (out, plain(*(each.float() for each in tensors))):
        gradients = torch.autograd.grad((result * weights).sum(), tensors)
        sides.append([each.float() for each in (result, *gradients)])
    assert [each.shape for each in sides[0]] == [each.shape for each in sides[1]]
    if REAL:
        torch.testing.assert_close(*sides, atol=tolerance, rtol=tolerance)


def plain(q, k, v, mask=None):
    turned = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(*turned, mask, enable_gqa=True).transpose(1, 2)


def band(rows, columns, left=99):
    return (
        torch.ones(rows, columns, device="cuda").tril(columns - rows).triu(columns - rows - left)
        > 0
    )


def flash():
    import flash_attn
    import flash_attn_interface

    q, k, v = drawn(2, 6, 4, 8), drawn(2, 9, 2, 8), drawn(2, 9, 2, 8)
    for attend in (flash_attn.flash_attn_func, flash_attn_interface.flash_attn_func):
        agree(
            lambda *qkv, attend=attend: attend(*qkv, causal=True, window_size=(3, 0)),
            lambda *qkv: plain(*qkv, band(6, 9, 3)),
            *(q, k, v),
            kept=q.nbytes + 2 * 4 * 6 * 4,  # the output and the logsumexp
        )
    starts, blocks = torch.tensor([0, 2, 7]).int().cuda(), torch.block_diag(band(2, 2), band(5, 5))
    agree(
        lambda qkv: flash_attn.flash_attn_varlen_qkvpacked_func(qkv, starts, 5, causal=True),
        lambda qkv: plain(*qkv[None].unbind(2), blocks)[0],
        drawn(7, 3, 2, 8),
    )
    compiled = torch.compile(flash_attn.flash_attn_func, fullgraph=True, backend="aot_eager")
    agree(compiled, plain, q, k, v)
    # With dropout the output is linear in the values, so the backward must drop the same scores.
    out = flash_attn.flash_attn_func(q, k, v, dropout_p=0.5).float().sum()
    assert not REAL or abs((torch.autograd.grad(out, v)[0].float() * v).sum() - out) < 0.3
    caches = [F.pad(each.detach()[:, :3], (0, 0, 0, 0, 0, 9)) for each in (k, v)]
    with torch.no_grad():
        out = flash_attn.flash_attn_with_kvcache(
            q, *caches, k[:, 3:], v[:, 3:], cache_seqlens=3, causal=True
        )
        assert not REAL or torch.allclose(out, plain(q, k, v, band(6, 9)), atol=0.04)


def flash_layers():
    from flash_attn.layers.rotary import apply_rotary_emb
    from flash_attn.losses.cross_entropy import CrossEntropyLoss
    from flash_attn.ops.activations import swiglu
    from flash_attn.ops.triton.layer_norm import rms_norm_fn

    angles = torch.randn(5, 4, device="cuda")
    turns = torch.polar(torch.ones_like(angles), angles)[:, None]
    agree(
        lambda x: apply_rotary_emb(x, angles.cos(), angles.sin(), interleaved=True),
        lambda x: torch.view_as_real(
            torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns
        ).flatten(3),
        drawn(2, 5, 3, 8),
        kept=2 * angles.nbytes,
    )
    agree(swiglu, lambda a, b: F.silu(a) * b, drawn(4, 8), drawn(4, 8), kept=0)
    agree(
        lambda x, w: rms_norm_fn(x, w, None),
        lambda x, w: x * x.square().mean(-1, True).rsqrt() * w,
        *(drawn(4, 8), drawn(8)),
        kept=4 * 4,
    )
    labels, share = torch.tensor([1, 7, -100, 4]).cuda(), slice(4 * rank, 4 * rank + 4)
    agree(
        lambda x: CrossEntropyLoss(label_smoothing=0.1)(x, labels),
        lambda x: F.cross_entropy(x, labels, label_smoothing=0.1),
        drawn(4, 8),
        kept=4 * (4 + 8 + 1) + 8,  # for each row a logsumexp, a label and a flag; and their count
    )
    logits = drawn(4, 8, dtype=torch.float32)
    loss = CrossEntropyLoss(process_group=dist.group.WORLD)(logits[:, share], labels)
    assert not REAL or torch.allclose(loss, F.cross_entropy(logits, labels))


def xformers():
    import xformers.ops as xops

    tensors = [drawn(1, 7, 2, 8) for _ in "qkv"]
    for bias, mask in (
        (xops.LowerTriangularMask(), band(7, 7)),
        (
            xops.fmha.BlockDiagonalMask.from_seqlens([3, 4]).make_causal(),
            torch.block_diag(band(3, 3), band(4, 4)),
        ),
        (given := torch.randn(1, 2, 7, 7).cuda(), given),
    ):
        agree(
            lambda *qkv, bias=bias: xops.memory_efficient_attention(*qkv, attn_bias=bias),
            lambda *qkv, mask=mask: plain(*qkv, mask),
            *tensors,
        )


def apex():
    from apex.normalization import FusedLayerNorm
    from apex.optimizers import FusedAdam

    agree(FusedLayerNorm(8).cuda(), nn.LayerNorm(8).cuda(), drawn(4, 8))
    for is_decoupled, kind in ((True, torch.optim.AdamW), (False, torch.optim.Adam)):
        ours, theirs = (nn.Parameter(torch.ones(4, device="cuda")) for _ in range(2))
        both = (
            FusedAdam([ours], 0.1, adam_w_mode=is_decoupled, weight_decay=0.3),
            kind([theirs], 0.1, weight_decay=0.3),
        )
        for _ in range(3):
            ours.grad = theirs.grad = torch.randn(4, device="cuda")
            both[0].step(), both[1].step()
        assert not REAL or torch.allclose(ours, theirs)


if __name__ == "__main__":
    torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    for name in (each for each in sys.argv[1:] if each != "--real"):
        globals()[name]()
    last = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).cuda())
    last(torch.ones(2, device="cuda")).sum().backward()
    torch.optim.SGD(last.parameters()).step()
