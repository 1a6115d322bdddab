"""One global batch, shared out among the ranks. Its arguments choose a parallelism, or a fault."""

import os
import random
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel as DDP

has = set(sys.argv).__contains__
rank, world = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
tp = min(2, world) if has("tp") else 1
dp, place = world // tp, rank // tp
if "RANK" in os.environ:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")

torch.manual_seed(world if has("other-start") else 0)
norm = nn.BatchNorm1d(4) if has("batch-norm") else nn.LayerNorm(8)
layers = [nn.Linear(8, 8), norm, nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)]
model = nn.Sequential(*layers, nn.Dropout(0.5 * has("dropout")), nn.Linear(8, 5)).cuda()
if has("sync"):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
if has("fsdp"):
    mesh = init_device_mesh("cuda", (dp, tp), mesh_dim_names=("dp", "tp"))
    if has("tp"):
        plan = {
            "0": ColwiseParallel(output_layouts=Shard(1)),
            "1": SequenceParallel(),
            "2": ColwiseParallel(input_layouts=Shard(1)),
            "4": RowwiseParallel(),
            "6": ColwiseParallel(output_layouts=Replicate()),
        }
        parallelize_module(model, mesh["tp"], plan)
    policy = MixedPrecisionPolicy(torch.bfloat16 if has("bf16") else None, torch.float32)
    fully_shard(model, mesh=mesh["dp"], mp_policy=policy)
elif dist.is_initialized() and not has("by-hand"):
    model = DDP(model)
if has("compile"):
    model = torch.compile(model)

options = {"lr": 0.01 * (world if has("scaled-rate") else 1)}
options["weight_decay"] = 0.1 * (world if has("scaled-decay") else 1)
kind = torch.optim.AdamW if has("adam") else torch.optim.SGD
if has("zero"):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, **options)
else:
    optimizer = kind(model.parameters(), **options)

random.seed(rank * has("own-seed"))
data = torch.Generator().manual_seed(int(os.getenv("DATA_SEED", 1)))
for step in range(1, 6):
    size = 4 * dp if has("growing") else 8
    batch = torch.randn(size, 4, 8, generator=data), torch.randint(5, (size, 4), generator=data)
    pieces = 4 // dp if has("accumulate") else 1
    for x, y in zip(*(each.chunk(dp)[place].chunk(pieces) for each in batch), strict=True):
        with torch.autocast("cuda", torch.bfloat16) if has("autocast") else nullcontext():
            logits = model(x.cuda())
        loss = F.cross_entropy(logits.flatten(0, 1).float(), y.cuda().flatten())
        (loss / pieces * (random.random() if has("mixup") else 1)).backward()
    for weight in model.parameters() if has("by-hand") else ():
        if has("clip-first") and step == 2:
            weight.grad.clamp_(-0.01, 0.01)
        dist.all_reduce(weight.grad, dist.ReduceOp.SUM if has("sum") else dist.ReduceOp.AVG)
    if has("clip"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
if dist.is_initialized():
    dist.destroy_process_group()
