"""A training step drawn from a seed: its parallelism, precision, compiling and reads of values."""

import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def build(mesh, seed):
    draw = random.Random(seed)
    ways = ("fsdp", "ddp", "fsdp+tp", "tp", "by hand")
    way, width = ways[seed % len(ways)], draw.choice([4, 8, 12])
    autocasts, compiles, reads, clips = (draw.random() < 0.5 for _ in range(4))

    def block():
        return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    model = nn.Sequential(*(block() for _ in range(draw.randint(1, 3)))).cuda()
    for each in model:
        if "tp" in way:
            parallelize_module(each, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if compiles:
            each.forward = torch.compile(each.forward, backend="aot_eager")
        if "fsdp" in way:
            fully_shard(each, mesh=mesh["dp"])
    if "fsdp" in way:
        fully_shard(model, mesh=mesh["dp"])
    if way == "ddp":
        model = DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    optimizer = torch.optim.SGD(model.parameters())

    def step(x):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
            loss = model(x).float().sum()
        loss.backward()
        for weight in model.parameters() if way == "by hand" else ():
            dist.all_reduce(weight.grad)
        if clips and way != "tp":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if reads:
            dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
            count = torch.tensor(len(x), device="cuda")
            dist.all_reduce(count, group=mesh.get_group("dp"))
            dist.all_reduce(torch.full((count.item(),), mean.item(), device="cuda"))
        optimizer.step()

    return step, (torch.randn(draw.choice([2, 6]), width, device="cuda"),)
