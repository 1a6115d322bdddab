"""Llama with tensor, sequence, context and pipeline parallelism, written as Megatron-LM works.

Weights are bf16, and gradients add up in float32. One op with the same traffic stands for each
fused kernel of TransformerEngine's.
"""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import start
from torch import Tensor, nn

run = start(tp=1, cp=1, pp=1, zero=True, tied=False, fuses_gradients=True, cudnn=True)
torch.backends.cuda.enable_cudnn_sdp(run.cudnn)
torch.set_default_dtype(torch.bfloat16)
names, replicas = ("pp", "dp", "cp", "tp"), dist.get_world_size() // (run.pp * run.tp)
mesh = dist.init_device_mesh(
    "cuda", (run.pp, replicas // run.cp, run.cp, run.tp), mesh_dim_names=names
)
PP, CP, TP = (mesh.get_group(name) for name in ("pp", "cp", "tp"))
DP = mesh["dp", "cp"]._flatten().get_group() if run.cp > 1 else mesh.get_group("dp")
stage, HEAD, LENGTH = PP.rank(), run.width // run.heads, run.length // run.cp
is_first, is_last = stage == 0, stage == run.pp - 1


def gathered(x: Tensor, *, later: bool = False) -> tuple[Tensor, Any]:
    if run.tp == 1:
        return x, None
    whole = x.new_empty(len(x) * run.tp, *x.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, x.contiguous(), TP, later)


def scattered(x: Tensor, *, later: bool = False) -> tuple[Tensor, Any]:
    if run.tp == 1:
        return x, None
    part = x.new_empty(len(x) // run.tp, *x.shape[1:])
    return part, dist.reduce_scatter_tensor(part, x.contiguous(), group=TP, async_op=later)


def add_gradient(weight: Any, gradient: Tensor, x: Tensor) -> None:
    operands = (gradient.flatten(0, 1).T, x.flatten(0, 1))
    if run.fuses_gradients:
        torch.addmm(weight.total, *operands, out_dtype=torch.float32, out=weight.total)
    else:
        weight.total.add_(torch.mm(*operands))


class Columns(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        context.save_for_backward(x)
        return F.linear(gathered(x)[0], weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, gathering = gathered(*context.saved_tensors, later=True)
        result = gradient @ context.weight
        gathering and gathering.wait()
        result, scattering = scattered(result, later=True)
        add_gradient(context.weight, gradient, x)
        scattering and scattering.wait()
        return result, None


class Rows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        context.save_for_backward(x)
        return scattered(F.linear(x, weight))[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gathered(gradient)[0]
        add_gradient(context.weight, gradient, *context.saved_tensors)
        return gradient @ context.weight, None


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return torch.mul(*x.chunk(2, -1))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return (context.saved_tensors[0].unflatten(-1, (2, -1)) * gradient[:, :, None]).flatten(2)


class Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        dist.all_to_all_single(result := torch.empty_like(x := x.clone().contiguous()), x, group=CP)
        return result

    backward = forward


def matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.sizes = [n * HEAD // run.tp for n in (run.heads, run.shared_heads, run.shared_heads)]
        self.norms = nn.ModuleList(nn.RMSNorm(run.width) for _ in range(2))
        self.qkv, self.out = matrix(sum(self.sizes), run.width), matrix(run.width, self.sizes[0])
        hidden = run.hidden // run.tp
        self.up, self.down = matrix(2 * hidden, run.width), matrix(run.width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = Columns.apply(self.norms[0](x), self.qkv).split(self.sizes, -1)
        parts = (-q, -k, v.contiguous())
        parts = map(Exchanged.apply, parts) if run.cp > 1 else parts
        heads = (t.view(run.length, run.batch, -1, HEAD).permute(1, 2, 0, 3) for t in parts)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        mixed = mixed.permute(2, 0, 1, 3).reshape(LENGTH, run.batch, -1)
        x = x + Rows.apply(Exchanged.apply(mixed) if run.cp > 1 else mixed, self.out)
        return x + Rows.apply(SwiGLU.apply(Columns.apply(self.norms[1](x), self.up)), self.down)


class Stage(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(stage, run.layers, run.pp)))
        self.tokens = matrix(run.words // run.tp, run.width) if is_first else None
        self.head = matrix(run.words // run.tp, run.width) if is_last else None
        if run.tied and run.pp == 1:
            self.head = self.tokens

    def forward(self, x: Tensor) -> Tensor:
        if is_first:
            x = F.embedding(x, self.tokens)[: LENGTH // run.tp]
        x = self.blocks(x)
        if not is_last:
            return x
        logits = Columns.apply(x, self.head).flatten(0, 1).float()
        return F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))


def exchange(sent: Tensor | None, way: int, *, receives: bool) -> Tensor | None:
    """Send to the neighbour in this direction, and receive from it."""
    if not 0 <= stage + way < run.pp:
        return None
    got = torch.empty(LENGTH // run.tp, run.batch, run.width, device="cuda") if receives else None
    both = ((dist.isend, sent), (dist.irecv, got))
    ops = [dist.P2POp(op, t, group=PP, group_peer=stage + way) for op, t in both if t is not None]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    return got


def one_forward_one_backward(count: int) -> None:
    ahead, waiting = min(run.pp - 1 - stage, count), deque()
    tokens = torch.zeros(LENGTH, run.batch, dtype=torch.long, device="cuda")

    def forward(x: Tensor | None) -> Tensor:
        waiting.append((x, model(tokens if x is None else x.requires_grad_())))
        return waiting[-1][1].detach()

    def backward(gradient: Tensor | None) -> Tensor | None:
        x, y = waiting.popleft()
        y.backward(gradient)
        return None if x is None else x.grad

    for _ in range(ahead):
        exchange(forward(exchange(None, -1, receives=True)), 1, receives=False)
    x = exchange(None, -1, receives=True) if count > ahead else None
    for left in reversed(range(count - ahead)):
        x = exchange(backward(exchange(forward(x), 1, receives=True)), -1, receives=left > 0)
    for _ in range(ahead):
        exchange(backward(exchange(None, 1, receives=True)), -1, receives=False)


def keep_gradient(weight: Any) -> None:
    if weight.grad is not None:
        weight.total.add_(weight.grad)
    weight.grad = None


with torch.device("cuda"):
    model = Stage()
    sizes, shards = [each.numel() for each in model.parameters()], replicas if run.zero else 1
    weights = torch.empty(-(-sum(sizes) // shards) * shards)
    totals = torch.empty_like(weights, dtype=torch.float32)
    master = nn.Parameter(weights.chunk(shards)[0].float())
flat = (each[: sum(sizes)].split(sizes) for each in (weights, totals))
for weight, part, total in zip(model.parameters(), *flat, strict=True):
    weight.data, weight.total = part.view_as(weight), total.view_as(weight)
    weight.register_post_accumulate_grad_hook(keep_gradient)
optimizer, master.grad = torch.optim.AdamW([master], fused=True), totals.chunk(shards)[0]
for count in run.microbatches:
    totals.zero_()
    one_forward_one_backward(count)
    if shards > 1:
        dist.reduce_scatter_tensor(master.grad, totals, group=DP)
    elif replicas > 1:
        dist.all_reduce(totals, group=DP)
    dist.all_reduce(norm := master.grad.norm())
    master.grad.mul_(norm.item())
    optimizer.step()
    weights.chunk(shards)[0].copy_(master.detach())
    if shards > 1:
        dist.all_gather_into_tensor(weights, weights.chunk(shards)[0], DP)
