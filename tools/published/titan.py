"""Llama under FSDP2 and tensor parallelism, as torchtitan runs it."""

import itertools
import os
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from common import start
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

run = start(
    model="3 8B",
    tp=1,
    batch=1,
    length=8192,
    checkpoint="by op",
    keeps_attention=True,
    reshards=True,
    compiled=False,
    compiled_loss=False,
    fused_adamw=False,
    fused_norm=False,
    float_logits=False,
    float8=False,
    cudnn=False,
    expandable_segments=True,
)
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{run.expandable_segments}"
torch.backends.cuda.enable_cudnn_sdp(run.cudnn)
HEAD = 128
LAYERS, WIDTH, HIDDEN, HEADS, SHARED_HEADS, VOCABULARY = {
    "2 13B": (40, 5120, 13824, 40, 40, 32000),
    "2 70B": (80, 8192, 28672, 64, 8, 32000),
    "3 8B": (32, 4096, 14336, 32, 8, 128256),
    "3 405B": (126, 16384, 53248, 128, 8, 128256),
}[run.model]


def in_float8(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return ``a @ b.T``, with one scale for each tensor."""
    scales = [each.abs().amax().float() / 448 for each in (a, b)]
    a, b = (
        (t / s).to(torch.float8_e4m3fn).contiguous() for t, s in zip((a, b), scales, strict=True)
    )
    return torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16)


class Float8(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x, weight)
        return in_float8(x, weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, weight = context.saved_tensors
        return in_float8(gradient, weight.T), in_float8(gradient.T, x.T)


class Linear(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not run.float8:
            return super().forward(x)
        return Float8.apply(x.flatten(0, 1), self.weight).unflatten(0, x.shape[:2])


class Norm(nn.RMSNorm):
    """torch had no fused kernel for it when these runs were made."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).type_as(
            x
        ) * self.weight


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (
            Linear(width, count * HEAD, bias=False)
            for count in (heads, SHARED_HEADS, SHARED_HEADS, heads)
        )

    def forward(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        def turned(t: torch.Tensor) -> torch.Tensor:
            pairs = torch.view_as_complex(t.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * angles).flatten(3).type_as(t)

        q, k, v = (part(x).unflatten(-1, (-1, HEAD)) for part in (self.q, self.k, self.v))
        q, k = turned(q), turned(k)
        k, v = (t.repeat_interleave(q.size(2) // t.size(2), 2) for t in (k, v))
        mixed = F.scaled_dot_product_attention(
            *(t.transpose(1, 2) for t in (q, k, v)), is_causal=True
        )
        return self.out(mixed.transpose(1, 2).contiguous().flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = (Linear(width, hidden, bias=False) for _ in range(2))
        self.down = Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def saving_by_op(*, keeps_attention: bool) -> tuple[object, object]:
    """Attention, reduce-scatters and every second matmul are kept."""
    counts = defaultdict(itertools.count)

    def keeps(context: object, op: object, *args: object, **kwargs: object) -> bool:
        if op in (torch.ops.aten.mm.default, torch.ops.aten._scaled_mm.default):
            return next(counts[context.is_recompute]) % 2 == 0
        return "reduce_scatter" in str(op) or (keeps_attention and "attention" in str(op))

    return create_selective_checkpoint_contexts(keeps)


class Block(nn.Module):
    def __init__(self, number: int) -> None:
        super().__init__()
        width, hidden, heads = WIDTH, HIDDEN, HEADS
        self.norms = nn.ModuleList(
            (nn.RMSNorm if run.fused_norm else Norm)(width) for _ in range(2)
        )
        self.attention, self.mlp = Attention(width, heads), MLP(width, hidden)
        self.is_checkpointed = {"none": False, "every second block": number % 2 == 1}.get(
            run.checkpoint, True
        )
        by_op = partial(saving_by_op, keeps_attention=run.keeps_attention)
        self.options = {"context_fn": by_op} if run.checkpoint == "by op" else {}

    def whole(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norms[0](x), angles)
        return x + self.mlp(self.norms[1](x))

    def forward(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        if not self.is_checkpointed:
            return self.whole(x, angles)
        return checkpoint(self.whole, x, angles, use_reentrant=False, **self.options)


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        count, width = LAYERS, WIDTH
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(number) for number in range(count))
        self.norm = (nn.RMSNorm if run.fused_norm else Norm)(width)
        self.head, self.float_logits = nn.Linear(width, VOCABULARY, bias=False), run.float_logits
        self.angles = nn.Buffer(torch.empty(run.length, 1, HEAD // 2, dtype=torch.complex64))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.angles)
        logits = self.head(self.norm(x))
        return logits.float() if self.float_logits else logits


def cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def tensor_parallel_plan() -> dict[str, object]:
    return {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norms.*": SequenceParallel(),
        "blocks.*.attention": PrepareModuleInput(
            input_layouts=(Shard(1), None), desired_input_layouts=(Replicate(), None)
        ),
        "blocks.*.attention.[qkv]": ColwiseParallel(),
        "blocks.*.attention.out": RowwiseParallel(output_layouts=Shard(1)),
        "blocks.*.mlp": PrepareModuleInput(
            input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)
        ),
        "blocks.*.mlp.[gu]*": ColwiseParallel(),
        "blocks.*.mlp.down": RowwiseParallel(output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }


shape = (torch.distributed.get_world_size() // run.tp, run.tp)
mesh = torch.distributed.init_device_mesh("cuda", shape, mesh_dim_names=("dp", "tp"))
with torch.device("meta"):
    model = Llama()
if run.tp > 1:
    parallelize_module(model, mesh["tp"], tensor_parallel_plan(), src_data_rank=None)
policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
for block in model.blocks:
    if run.compiled:
        block.compile()
    reshards = run.reshards and block is not model.blocks[-1]
    fully_shard(block, mesh=mesh["dp"], mp_policy=policy, reshard_after_forward=reshards)
fully_shard(model, mesh=mesh["dp"], mp_policy=policy).to_empty(device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), fused=run.fused_adamw or None)
loss_of = torch.compile(cross_entropy) if run.compiled_loss else cross_entropy
for _ in run.microbatches:
    tokens = torch.zeros(run.batch, run.length, dtype=torch.long).cuda()
    optimizer.zero_grad()
    with loss_parallel() if run.tp > 1 else nullcontext():
        loss_of(model(tokens), tokens).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
