"""MPT under FSDP1, as llm-foundry's benchmarks ran it."""

import torch
import torch.nn.functional as F
from common import start
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint

run = start(checkpoints=False, pure=False, sharding="FULL_SHARD")
torch.backends.cuda.enable_cudnn_sdp(False)
VOCABULARY = 50368


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def whole(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.norms[0](x)).chunk(3, -1)
        q, k, v = (each.unflatten(-1, (run.heads, -1)).transpose(1, 2) for each in parts)
        # The runs had a Triton kernel of the first FlashAttention, which is slower than this one.
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return checkpoint(self.whole, x, use_reentrant=False) if run.checkpoints else self.whole(x)


class MPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = (nn.Embedding(n, run.width) for n in (VOCABULARY, run.length))
        self.blocks = nn.Sequential(*(Block(run.width) for _ in range(run.layers)))
        self.norm = nn.LayerNorm(run.width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.blocks(self.tokens(tokens) + self.places.weight)
        logits = F.linear(self.norm(x), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


with torch.device("meta"):
    model = MPT()
model = FullyShardedDataParallel(
    model,
    auto_wrap_policy=ModuleWrapPolicy({Block}),
    sharding_strategy=ShardingStrategy[run.sharding],
    mixed_precision=MixedPrecision(torch.bfloat16, torch.bfloat16 if run.pure else torch.float32),
    param_init_fn=lambda module: module.to_empty(device="cuda", recurse=False),
    device_id=torch.cuda.current_device(),
)
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
for count in run.microbatches:
    optimizer.zero_grad()
    for _ in range(count):
        loss = model(torch.zeros(run.batch, run.length, dtype=torch.long).cuda())
        loss.backward()
    model.clip_grad_norm_(1.0)
    optimizer.step()
    loss.item()
