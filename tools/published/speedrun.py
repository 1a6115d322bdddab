"""A compiled GPT-2 with rotary attention under DDP, like modded-nanogpt's of October 2024."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import start
from torch import nn

run = start(muon=False, cudnn=True)
torch.backends.cuda.enable_cudnn_sdp(run.cudnn)
# The runs compiled the whole model. Under DDP, each compiled block would be cut in two.
torch._dynamo.config.optimize_ddp = False
VOCABULARY, HEAD = 50304, run.width // run.heads


def normed(x: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:])


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)
        self.turn = torch.empty(2, run.length, 1, HEAD // 2).to("cuda", torch.bfloat16)

    def turned(self, x: torch.Tensor) -> torch.Tensor:
        (a, b), (cos, sin) = normed(x).chunk(2, -1), self.turn
        return torch.cat([a * cos + b * sin, b * cos - a * sin], -1).type_as(x)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = normed(x)
        q, k, v = (part(y).unflatten(-1, (-1, HEAD)) for part in (self.q, self.k, self.v))
        heads = (each.transpose(1, 2) for each in (self.turned(q), self.turned(k), v))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(normed(x)).relu().square())


@torch.compile
def loss_of(x: torch.Tensor, head: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(normed(x), head).float().flatten(0, 1), tokens.flatten())


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, run.width)
        self.blocks = nn.Sequential(*(torch.compile(Block(run.width)) for _ in range(run.layers)))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return loss_of(self.blocks(self.tokens(tokens)), self.tokens.weight, tokens)


@torch.no_grad()
def muon(weights: list[torch.Tensor]) -> None:
    """Each rank orthogonalises its share of the updates, and an all_reduce spreads them."""
    updates = torch.zeros(sum(map(torch.numel, weights)), device="cuda", dtype=torch.bfloat16)
    parts = updates.split([each.numel() for each in weights])
    for index in range(dist.get_rank(), len(weights), dist.get_world_size()):
        x = weights[index].grad.bfloat16()
        x = x.T if len(x) > x.size(1) else x
        for _ in range(5):
            square = x @ x.T
            x = torch.addmm(x, square, torch.addmm(x, square, x))
        parts[index].copy_(x.flatten())
    dist.all_reduce(updates)
    for weight, part in zip(weights, parts, strict=True):
        weight.add_(part.view_as(weight).float(), alpha=-0.01)


model = nn.parallel.DistributedDataParallel(GPT().cuda())
matrices = list(model.module.blocks.parameters())
optimizer = torch.optim.AdamW((model.module.tokens if run.muon else model).parameters(), fused=True)
for count in run.microbatches:
    for left in reversed(range(count)):
        tokens = torch.zeros(run.batch, run.length, dtype=torch.long).cuda()
        with model.no_sync() if left else nullcontext():
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens)
            loss.backward()
    for weight in model.parameters():
        weight.grad /= count
    if run.muon:
        muon(matrices)
    optimizer.step()
    model.zero_grad()
    loss.item()
