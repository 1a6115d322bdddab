"""A language model of 1.9 billion weights under FSDP2, with flags for the manual to vary."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=2, help="sequences for each GPU")
parser.add_argument("--checkpoint", action="store_true", help="recompute activations")
options = parser.parse_args()
WORDS, WIDTH, LENGTH = 32768, 4096, 4096


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 32, 4 * WIDTH, dropout=0.0, batch_first=True)
            for _ in range(8)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if options.checkpoint else layer(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1).float(), tokens.flatten())


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(0)
model = Model().cuda()
for part in (*model.layers, model):
    fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
optimizer = torch.optim.AdamW(model.parameters())

data = torch.Generator().manual_seed(dist.get_rank())
for _ in range(10):
    model(torch.randint(WORDS, (options.batch, LENGTH), generator=data).cuda()).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
