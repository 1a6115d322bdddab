"""A GPT of torch's own encoder layers under DDP or FSDP1, as MiniTrainBench describes it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import start
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint

run = start(checkpoints=False, fsdp=False)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = (nn.Embedding(n, run.width) for n in (run.words, run.length))
        sizes, options = (run.width, run.heads, 4 * run.width), {"batch_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(*sizes, 0.0, "gelu", norm_first=True, **options)
            for _ in range(run.layers)
        )
        self.norm = nn.LayerNorm(run.width)
        self.mask = nn.Buffer(torch.ones(run.length, run.length, dtype=torch.bool).triu(1))

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = self.tokens(tokens) + self.places(torch.arange(run.length, device="cuda"))
        for block in self.blocks:
            given = (x, self.mask, None, True)
            x = checkpoint(block, *given, use_reentrant=False) if run.checkpoints else block(*given)
        logits = F.linear(self.norm(x), self.tokens.weight)
        return logits, F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


model = GPT().cuda()
if run.fsdp:
    model = FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy({nn.TransformerEncoderLayer}),
        mixed_precision=MixedPrecision(*[torch.bfloat16] * 3),
        use_orig_params=True,
    )
elif dist.get_world_size() > 1:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
for _ in run.microbatches:
    optimizer.zero_grad()
    tokens = torch.zeros(run.batch, run.length, dtype=torch.long).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        logits, loss = model(tokens)
    loss.backward()
    loss.item()
    clip = model.clip_grad_norm_ if run.fsdp else None
    (clip(1.0) if clip else nn.utils.clip_grad_norm_(model.parameters(), 1.0)).item()
    optimizer.step()
    torch.cuda.synchronize()
    del logits, loss
