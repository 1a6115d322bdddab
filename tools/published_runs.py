"""The runs of published_runs.toml, rebuilt as programs."""

import itertools
import os
import tomllib
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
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

import meshtrace

#: Blocks, width, the MLP's width and heads.
SHAPES = {"8B": (32, 4096, 14336, 32), "405B": (126, 16384, 53248, 128)}
VOCABULARY, HEAD, SHARED_HEADS = 128256, 128, 8


@dataclass(frozen=True, kw_only=True)
class Run:
    source: str
    gpu: str
    tokens_per_second: float
    reserved_gib: float | None = None
    model: str = "8B"
    dp: int
    tp: int = 1
    batch: int = 1
    length: int = 8192
    checkpoint: str = "by op"
    keeps_attention: bool = True
    reshards: bool = True
    compiled: bool = False
    compiled_loss: bool = False
    fused_adamw: bool = False
    fused_norm: bool = False
    float_logits: bool = False
    expandable_segments: bool = True

    @property
    def seconds(self) -> float:
        return self.batch * self.length / self.tp / self.tokens_per_second

    def program(self) -> meshtrace.Program:
        mesh = {"dp": self.dp, "tp": self.tp}
        options = {"compile": "manual", "backward": False, "device": "cuda"}
        return meshtrace.program(mesh, **options)(lambda mesh: build(self, mesh))


def published_runs() -> list[Run]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return [Run(**fields) for fields in table["run"]]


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
            nn.Linear(width, count * HEAD, bias=False)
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
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def saving_by_op(*, keeps_attention: bool) -> tuple[object, object]:
    """Attention, reduce-scatters and every second matmul are kept."""
    counts = defaultdict(itertools.count)

    def keeps(context: object, op: object, *args: object, **kwargs: object) -> bool:
        if op is torch.ops.aten.mm.default:
            return next(counts[context.is_recompute]) % 2 == 0
        return "reduce_scatter" in str(op) or (keeps_attention and "attention" in str(op))

    return create_selective_checkpoint_contexts(keeps)


class Block(nn.Module):
    def __init__(self, run: Run, number: int) -> None:
        super().__init__()
        _, width, hidden, heads = SHAPES[run.model]
        self.norms = nn.ModuleList(
            (nn.RMSNorm if run.fused_norm else Norm)(width) for _ in range(2)
        )
        self.attention, self.mlp = Attention(width, heads), MLP(width, hidden)
        self.is_checkpointed = run.checkpoint != "every second block" or number % 2 == 1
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
    def __init__(self, run: Run) -> None:
        super().__init__()
        count, width, _, _ = SHAPES[run.model]
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(run, number) for number in range(count))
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


def build(run: Run, mesh: torch.distributed.DeviceMesh) -> tuple[object, ...]:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{run.expandable_segments}"
    model = Llama(run)
    if run.tp > 1:
        parallelize_module(model, mesh["tp"], tensor_parallel_plan(), src_data_rank=None)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for block in model.blocks:
        if run.compiled:
            block.compile()
        reshards = run.reshards and block is not model.blocks[-1]
        fully_shard(block, mesh=mesh["dp"], mp_policy=policy, reshard_after_forward=reshards)
    fully_shard(model, mesh=mesh["dp"], mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), fused=run.fused_adamw or None)
    loss_of = torch.compile(cross_entropy) if run.compiled_loss else cross_entropy

    def step(tokens: torch.Tensor) -> None:
        optimizer.zero_grad()
        with loss_parallel() if run.tp > 1 else nullcontext():
            loss_of(model(tokens), tokens).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    return step, (torch.zeros(run.batch, run.length, dtype=torch.long),)
