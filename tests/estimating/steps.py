"""Whole training steps, small enough for real ranks and large enough to drown their overheads."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

WIDTH = 128


class Block(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.norm, self.recomputes = nn.LayerNorm(WIDTH), recomputes
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def whole(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))

    def forward(self, x):
        return checkpoint(self.whole, x, use_reentrant=False) if self.recomputes else self.whole(x)


def blocks(count=4, **options):
    return nn.Sequential(*(Block(**options) for _ in range(count)))


def training(model, rows):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        model(x).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, (torch.randn(rows, WIDTH),)


def sharded(model, mesh):
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp(mesh):
    return training(sharded(blocks(8), mesh), 32)


def fsdp_with_checkpoints(mesh):
    return training(sharded(blocks(recomputes=True), mesh), 1024)


def tensor_parallel(mesh):
    plan = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
    return training(parallelize_module(blocks(), mesh, plan), 512)


def compiled_blocks(mesh):
    model = blocks()
    for block in model:
        block.compile(backend="aot_eager")
    return training(sharded(model, mesh), 512)


def pipeline(mesh, schedule=Schedule1F1B, rows=256, microbatches=4):
    part, rank, size = blocks(2), mesh.get_local_rank(), mesh.size()
    example = torch.empty(rows, WIDTH, requires_grad=True)
    shapes = {"input_args": example.detach() if rank == 0 else example, "output_args": example}
    stage = PipelineStage(part, rank, size, torch.device("cpu"), group=mesh.get_group(), **shapes)
    runner = schedule(stage, microbatches, loss_fn=F.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), momentum=0.9)

    def step(x):
        runner.step(*[x] * stage.is_first, **({"target": x} if stage.is_last else {}))
        optimizer.step()
        optimizer.zero_grad()

    return step, (torch.randn(rows * microbatches, WIDTH),)


def gpipe(mesh):
    return pipeline(mesh, ScheduleGPipe)
