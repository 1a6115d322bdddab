"""A plain script: FSDP2 across hosts, and tensor parallelism within each.

meshtrace trace -- torchrun --nnodes 64 --nproc-per-node 8 examples/jobs/fsdp_tp.py
"""

import os
import warnings
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # None is changed.
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
tp = int(os.environ["LOCAL_WORLD_SIZE"])
mesh = init_device_mesh("cuda", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))

torch.manual_seed(0)
layers = nn.Sequential()
for _ in range(8):
    block = nn.Sequential(nn.Linear(8192, 32768), nn.GELU(), nn.Linear(32768, 8192)).cuda()
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    parallelize_module(block, mesh["tp"], plan)
    layers.append(fully_shard(block, mesh=mesh["dp"]))
model = fully_shard(nn.Sequential(OrderedDict(layers=layers)), mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters())

data = torch.Generator("cuda").manual_seed(mesh.get_local_rank("dp"))
for step in range(1, 100_001):
    loss = model(torch.randn(4096, 8192, device="cuda", generator=data)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
