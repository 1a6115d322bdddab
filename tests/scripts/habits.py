"""What training scripts do. The argument names the habit. All are correct, and all run on gloo."""

import copy
import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleInterleaved1F1B
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS = 3
kind = "cuda" if torch.cuda.is_available() else "cpu"
local_rank = int(os.environ["LOCAL_RANK"])
device = torch.device(kind, local_rank) if kind == "cuda" else torch.device(kind)
ids = [local_rank] if kind == "cuda" else None
if kind == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if kind == "cuda" else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = torch.Generator().manual_seed(rank)


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 32), *middle, nn.ReLU(), nn.Linear(32, 8)).to(device)


def batch():
    return torch.randn(4, 8, generator=data).to(device, non_blocking=True)


def train(model, optimizer=None, *, steps=STEPS, batch=batch, after=lambda step, loss: None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for step in range(steps):
        loss = model(batch()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after(step, loss.detach())
    return model


def unused_parameters():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.spare = mlp(), mlp()

        def forward(self, x):
            return self.used(x)

    return train(DDP(Net(), device_ids=ids, find_unused_parameters=True))


def static_graph():
    return train(DDP(mlp(), device_ids=ids, static_graph=True, gradient_as_bucket_view=True))


def buffers():
    return train(DDP(mlp(nn.BatchNorm1d(32)), device_ids=ids))


def comm_hook():
    model = DDP(mlp(), device_ids=ids)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return train(model)


def join():
    model = DDP(mlp(), device_ids=ids)
    with model.join():
        return train(model, steps=STEPS - rank % 2)


def compiled_ddp():
    class Net(nn.Sequential):
        def forward(self, x):  # Dynamo would skip a forward of torch's own.
            for layer in self:
                x = layer(x)
            return x

    net = Net(nn.Linear(8, 512), *(nn.Linear(512, 512) for _ in range(3))).to(device)
    return train(torch.compile(DDP(net, device_ids=ids, bucket_cap_mb=1), backend="aot_eager"))


def zero():
    model = DDP(mlp(), device_ids=ids)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    train(model, optimizer)
    optimizer.consolidate_state_dict()
    return model


def grad_scaler():
    model = DDP(mlp(), device_ids=ids)
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler(kind, 4.0)
    for _ in range(STEPS):
        for last in (False, True):
            with nullcontext() if last else model.no_sync():
                with torch.autocast(kind, torch.float16):
                    y = model(batch())
                assert y.dtype is torch.float16
                scaler.scale(y.float().square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert scaler.get_scale() == 4.0
    return model


def loader_workers():
    dataset = TensorDataset(torch.randn(4 * STEPS * world, 8))
    sampler = DistributedSampler(dataset)
    options = {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 2}
    loader = DataLoader(dataset, 4, sampler=sampler, pin_memory=kind == "cuda", **options)
    batches = iter(loader)
    return train(DDP(mlp(), device_ids=ids), batch=lambda: next(batches)[0].to(device))


def objects():
    side = dist.new_group(backend="gloo")
    assert dist.get_backend(side) == "gloo"
    names, mine = [None] * world, [None]
    dist.all_gather_object(names, {"rank": rank, "name": "x" * rank}, group=side)
    assert [each["rank"] for each in names] == list(range(world))
    dist.scatter_object_list(mine, list(range(world)), src=world - 1)
    assert mine == [rank]
    seed = torch.tensor([41 + rank], device=device)
    dist.broadcast(seed, src=1)
    assert seed.item() == 42

    def after(step, loss):
        tokens = torch.tensor(rank + step)
        dist.all_reduce(tokens, group=side)
        assert tokens.item() == sum(range(world)) + step * world
        dist.gather_object(loss.item(), names if rank == 0 else None)

    return train(DDP(mlp(), device_ids=ids), after=after)


def hsdp():
    mesh = init_device_mesh(kind, (2, world // 2), mesh_dim_names=("replicate", "shard"))
    model = mlp()
    fully_shard(model[0], mesh=mesh)
    return train(fully_shard(model, mesh=mesh))


def sequence_parallel():
    mesh = init_device_mesh(kind, (world,), mesh_dim_names=("tp",))
    layers = nn.Embedding(16, 8), nn.LayerNorm(8), mlp(), nn.Linear(8, 16)
    plan = {
        "0": RowwiseParallel(input_layouts=dist.tensor.Replicate(), output_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2.0": ColwiseParallel(input_layouts=Shard(1)),
        "2.2": RowwiseParallel(),
        "3": ColwiseParallel(use_local_output=False),
    }
    model = parallelize_module(nn.Sequential(*layers).to(device), mesh, plan)
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    for _ in range(STEPS):
        tokens = torch.randint(16, (2, 8)).to(device)
        with loss_parallel():
            F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def recomputation():
    model = fully_shard(mlp())
    optimizer = torch.optim.SGD(model.parameters())
    return train(lambda x: checkpoint(model, x, use_reentrant=False), optimizer)


def checkpoints():
    model = fully_shard(mlp())
    optimizer = torch.optim.AdamW(model.parameters())

    def after(step, loss):
        if step != 1:
            return
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id="sharded")
        dcp.load(state, checkpoint_id="sharded")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        if rank == 0:
            torch.save(whole, "whole.pt")
        dist.barrier()
        mlp().load_state_dict(torch.load("whole.pt", map_location=device))

    return train(model, optimizer, after=after)


def evaluation():
    model = DDP(mlp(), device_ids=ids)
    average = copy.deepcopy(model.module).requires_grad_(False)

    @torch.no_grad()
    def after(step, loss):
        for kept, new in zip(average.parameters(), model.parameters(), strict=True):
            kept.lerp_(new, 0.1)
        with torch.inference_mode():
            right = (average(batch()).argmax(1) == 3).sum()
            dist.all_reduce(right)
        print(f"{right.item() / 4 / world:.1%} right", loss.tolist(), loss.cpu().numpy(), loss)

    return train(model, after=after)


def pipeline_of_replicas():
    mesh = init_device_mesh(kind, (2, world // 2), mesh_dim_names=("pp", "dp"))
    model, index = fully_shard(mlp(), mesh=mesh["dp"]), mesh.get_local_rank("pp")
    stage = PipelineStage(model, index, 2, device, group=mesh.get_group("pp"))
    schedule, optimizer = ScheduleGPipe(stage, 2, F.mse_loss), torch.optim.SGD(model.parameters())
    for _ in range(STEPS):
        schedule.step(target=batch()) if index else schedule.step(batch())
        optimizer.step()
        optimizer.zero_grad()
    return model


def interleaved_pipeline():
    parts = nn.ModuleList([mlp(), mlp()])
    stages = [PipelineStage(p, rank + n * world, 2 * world, device) for n, p in enumerate(parts)]
    schedule = ScheduleInterleaved1F1B(stages, 4, F.mse_loss)
    optimizer = torch.optim.SGD(parts.parameters())
    for _ in range(STEPS):
        schedule.step(*[batch()] * (rank == 0), target=batch() if rank == world - 1 else None)
        optimizer.step()
        optimizer.zero_grad()
    return parts


def pipeline_by_hand():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(STEPS):
        x = batch()
        if rank:
            dist.recv(x, rank - 1)
        y = model(x.requires_grad_())
        gradient = torch.ones_like(y)
        if rank < world - 1:
            dist.send(y.detach(), rank + 1)
            dist.recv(gradient, rank + 1)
        y.backward(gradient)
        if rank:
            dist.send(x.grad, rank - 1)
        optimizer.step()
        optimizer.zero_grad()
    return model


def gradients_by_hand():
    weight = torch.randn(8, 8, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for _ in range(STEPS):
        (batch() @ weight).square().mean().backward()
        dist.all_reduce(weight.grad, async_op=True).wait()
        optimizer.step()
        optimizer.zero_grad()


kept_alive = globals()[sys.argv[1]]()
dist.barrier()
