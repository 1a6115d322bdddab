"""Given a folder, rank 2 stops in step 7, and each rank leaves its flight-recorder dump there."""

import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


class Shared(nn.Linear):
    def forward(self, x):
        dist.all_reduce(scale := x.detach().sum(0), group=pair)
        return super().forward(x * scale)


def dump():
    recorder = torch._C._distributed_c10d
    for form, read in (("pickle", recorder._dump_fr_trace), ("json", recorder._dump_fr_trace_json)):
        Path(sys.argv[1], form).mkdir(exist_ok=True)
        Path(sys.argv[1], form, f"rank_{rank}").write_bytes(read())


dist.init_process_group("gloo")
rank = dist.get_rank()
pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), Shared(6, 2))
optimizer = torch.optim.SGD(model.parameters())
for step in range(1, 9):
    if step == 7:
        for group in (dist.group.WORLD, pair):
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), group)
        if rank == 2:
            time.sleep(4)
            break
    try:
        model(torch.ones(3, 4)).sum().backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
        with dist._coalescing_manager():
            for size in (1, 2):
                dist.reduce_scatter_tensor(torch.ones(size), torch.ones(4 * size))
    except RuntimeError:
        break
    optimizer.step()
dump()
