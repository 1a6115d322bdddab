"""ZeRO by hand: each rank's optimizer holds a float32 piece of the weights.

Its arguments choose how the pieces are cut, and a fault that Adam hides from the weights.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

has = set(sys.argv).__contains__
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
dtype = torch.bfloat16 if has("bf16") else torch.float32
model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 5))
weights = list(model.to("cuda", dtype).parameters())
sizes = [each.numel() for each in weights]

# For each master, the places that it has in all the weights end to end. The last place is padding.
places, padding = torch.arange(sum(sizes)), sum(sizes)
groups = places.split(sizes) if has("each") else [places]
groups = [F.pad(each, (0, -len(each) % world), value=padding) for each in groups]
if has("strided"):
    own = [each[rank::world] for each in groups]
elif has("owners"):
    own = places.split(sizes)[rank::world]
else:
    own = [each.chunk(world)[-1 - rank if has("reversed") else rank] for each in groups]


def flat(tensors):
    return F.pad(torch.cat([each.detach().flatten().float() for each in tensors]), (0, 1))


masters = [] if has("plain") else [flat(weights)[each] for each in own]
optimizer = torch.optim.Adam(masters or weights, lr=1e-2)
data = torch.Generator().manual_seed(1)
for _ in range(4):
    x, y = (torch.randn(8, n, generator=data).chunk(world)[rank].cuda() for n in (8, 5))
    F.mse_loss(model(x.to(dtype)).float(), y).backward()
    if masters:
        gradients = flat(each.grad for each in weights)
        dist.all_reduce(gradients, dist.ReduceOp.SUM if has("sum") else dist.ReduceOp.AVG)
        for master, where in zip(masters, own, strict=True):
            master.grad = gradients[where]
    optimizer.step()
    if masters:
        updated = torch.zeros_like(gradients)
        updated[torch.cat(own)] = torch.cat(masters)
        dist.all_reduce(updated)
        for weight, values in zip(weights, updated[:-1].split(sizes), strict=True):
            weight.data.copy_(values.view_as(weight))
    model.zero_grad()
dist.destroy_process_group()
