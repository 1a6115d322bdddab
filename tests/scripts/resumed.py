"""A job that saves after step 4 and resumes from that. `FOLDER STYLE [FAULT]`; it also runs on gloo.

Each step adds a line to FOLDER/log that any lost state would change.
"""

import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

folder, style, fault = Path(sys.argv[1]), sys.argv[2], "".join(sys.argv[3:])
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank, world, path = dist.get_rank(), dist.get_world_size(), folder / "checkpoint"
torch.manual_seed(0)
rows = torch.randn(80, 8)
net = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5 * (fault == "dropout")), nn.Linear(8, 8))
net.to(device)
average = copy.deepcopy(net).requires_grad_(False)
own = nn.Parameter(torch.randn(8, generator=torch.Generator().manual_seed(rank)).to(device))
if style == "root" and path.exists() and rank == 0 and fault != "late":
    net.load_state_dict(torch.load(path)["model"])
model = fully_shard(net) if style in ("dcp", "full") else nn.parallel.DistributedDataParallel(net)
weights = [*model.parameters(), *[own] * (style == "own")]
if style == "zero":
    optimizer = ZeroRedundancyOptimizer(weights, torch.optim.AdamW, lr=0.05)
else:
    optimizer = torch.optim.AdamW(weights, lr=0.05, foreach=False)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
whole = states.StateDictOptions(full_state_dict=True, cpu_offload=True)


def state(step):
    if style == "zero":
        optimizer.consolidate_state_dict()
    if style in ("dcp", "full"):
        both = states.get_state_dict(model, optimizer, options=whole if style == "full" else None)
    else:
        both = net.state_dict(), optimizer.state_dict() if style != "zero" or rank == 0 else None
    made = {"model": both[0], "optimizer": both[1], "scheduler": scheduler.state_dict()}
    made |= {"step": step, "average": average.state_dict(), "own": own.detach()}
    if fault == "stale":
        made["model"] = early
    return {key: value for key, value in made.items() if fault != f"no_{key}"}


def file_of_rank():
    return folder / f"checkpoint{rank or ''}" if style == "own" and not fault else path


def load():
    if style == "dcp":
        dcp.load(read := state(0), checkpoint_id=path)
    else:
        read = torch.load(file_of_rank(), map_location=device)
    if style in ("dcp", "full"):
        options = whole if style == "full" else None
        states.set_model_state_dict(model, read["model"], options=options)
        if "optimizer" in read:
            states.set_optimizer_state_dict(model, optimizer, read["optimizer"], options=options)
    else:
        if style != "root" or (fault == "late" and rank == 0):
            net.load_state_dict(read["model"], assign=fault == "assign")
        if "optimizer" in read and fault != "unused_optimizer":
            optimizer.load_state_dict(read["optimizer"])
    if fault == "swapped":
        net[0].weight.data.copy_(read["model"]["2.weight"])
    if fault == "reset":
        net[2].reset_parameters()
    if "scheduler" in read:
        scheduler.load_state_dict(read["scheduler"])
    if "average" in read:
        average.load_state_dict(read["average"])
    own.data.copy_(read["own"])
    return read.get("step", 0)


done = load() if path.exists() else 0
first = 4 if path.exists() and fault != "data" else 0
batches, is_restart = iter(rows.split(8)[first:] * 2), path.exists()
for step in range(done + 1, 8):
    x = next(batches).chunk(world)[rank].to(device)
    loss = (model(x) - (own if style == "own" else 0)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if style == "ddp":
        with torch.no_grad():
            for kept, weight in zip(average.parameters(), net.parameters(), strict=True):
                kept.copy_(weight) if fault == "copy" else kept.lerp_(weight, 0.5)
    dist.all_reduce(total := loss.detach() + average[0].bias.sum())
    if rank == 0:
        with open(folder / "log", "a") as log:
            print(step, f"{total.item() / world:.5f}", file=log)
    if step == 2:
        early = copy.deepcopy(net.state_dict())
    if step == 4 and not is_restart:
        saved = state(step)
        if style == "dcp":
            dcp.save(saved, checkpoint_id=path)
        elif rank == 0 or file_of_rank() != path:
            torch.save(saved, file_of_rank())
        dist.barrier()
