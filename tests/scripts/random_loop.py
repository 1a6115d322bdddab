"""A training loop drawn from a seed, with or without a slip. Each rank saves its last weights."""

import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

draw = random.Random(int(sys.argv[1]))
dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
places = {"a": rank // 2, "b": rank % 2}


def axes():
    return draw.choice(["", "a", "b", "ab"])


def seed_along(names):
    return sum(places[name] << "ab".index(name) for name in names)


def mean_over(names, tensor):
    for name in names:
        dist.all_reduce(tensor, group=mesh.get_group(name))
        tensor /= 2
    return tensor


def evened_out():
    """Mostly over all axes."""
    return draw.choice(["ab", "ba", "ab", "ba", "ab", axes()])


has_ddp = draw.random() < 0.4
torch.manual_seed(seed_along(axes()) if has_ddp else 0)
net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(draw.choice([0, 0.5])), nn.Linear(6, 2))
model = DDP(net) if has_ddp else net
forward = net if has_ddp and draw.random() < 0.15 else model
optimizer = draw.choice([torch.optim.SGD, torch.optim.Adam])(net.parameters(), 0.1, foreach=False)
data = torch.Generator().manual_seed(1 + seed_along(axes()))
torch.manual_seed(9 + seed_along(axes()))
reductions = [evened_out() for _ in range(2)]
extra = draw.choice(["none", "scale", "noise", "decay", "flat", "accumulate"])
extra_over = draw.choice([evened_out(), axes()])

for _ in range(3):
    for _ in range(1 + (extra == "accumulate")):
        x = torch.randn(5, 4, generator=data)
        loss = forward(x).square().mean()
        loss.backward()
    gradients = [weight.grad for weight in net.parameters()]
    if extra == "flat":
        flat = mean_over(extra_over, torch.cat([each.flatten() for each in gradients]))
        for each, part in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
            each.copy_(part.view_as(each))
    elif not has_ddp:
        for number, each in enumerate(gradients):
            mean_over(reductions[number // 2], each)
    if extra == "scale":
        gradients[0] /= 1 + mean_over(extra_over, loss.detach())
    elif extra == "noise":
        gradients[-1] += mean_over(extra_over, torch.randn(2))
    optimizer.step()
    optimizer.zero_grad()
    if extra == "decay":
        net[0].bias.data *= mean_over(extra_over, x.abs().mean()).sigmoid()

weights = torch.cat([weight.detach().flatten() for weight in net.parameters()])
Path(sys.argv[2], f"{sys.argv[1]}.{rank}").write_bytes(weights.numpy().tobytes())
dist.destroy_process_group()
