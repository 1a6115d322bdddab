"""Common parallel layouts in plain PyTorch, small enough to run on gloo too."""

import torch
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

import meshtrace

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def sharded(model, mesh):
    for layer in model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@meshtrace.program(mesh={"replicate": 2, "shard": 2}, compile="blocks")
def hsdp(mesh):
    """FSDP within each replica, and an all_reduce of the gradients across replicas."""
    return sharded(Model(), mesh), (torch.randn(4, WIDTH, requires_grad=True),)


@meshtrace.program(mesh={"tp": 2}, compile="manual")
def parallel_loss(mesh):
    """Cross entropy on logits that stay sharded by class."""
    head = parallelize_module(nn.Linear(WIDTH, 32), mesh, ColwiseParallel(use_local_output=False))

    def step(x, labels):
        with loss_parallel():
            loss = F.cross_entropy(head(x), labels)
            loss.backward()
        return loss.detach()

    return step, (torch.randn(4, WIDTH), torch.randint(32, (4,)))


class Experts(nn.Module):
    """Each rank holds some experts, and sends each of them an equal share of its tokens."""

    def __init__(self, mesh, experts=4):
        super().__init__()
        self.mesh, self.experts = mesh, experts
        weight = torch.randn(experts, WIDTH, WIDTH)
        self.weight = nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)]))

    def exchange(self, tokens):
        return funcol.all_to_all_single(tokens.contiguous(), None, None, self.mesh)

    def forward(self, tokens):
        own = self.weight.to_local()
        by_expert = tokens.to_local().view(-1, self.experts, WIDTH).transpose(0, 1)
        arrived = self.exchange(by_expert).view(self.mesh.size(), len(own), -1, WIDTH)
        back = self.exchange((arrived @ own).flatten(0, 1))
        return DTensor.from_local(back.transpose(0, 1).reshape(-1, WIDTH), self.mesh, [Shard(0)])


@meshtrace.program(mesh={"ep": 2})
def expert_parallel(mesh):
    """An all_to_all to the experts and one back, and both again in backward."""
    tokens = distribute_tensor(torch.randn(16, WIDTH), mesh, [Shard(0)])
    return Experts(mesh), (tokens.requires_grad_(),)


def unpipelined():
    model, x, target = Model(), torch.randn(8, WIDTH), torch.randn(8, WIDTH)
    return (lambda x, target: F.mse_loss(model(x), target).backward()), (x, target)


@meshtrace.program(mesh={"pp": 2}, compile="manual", backward=False, reference=unpipelined)
def pipeline(mesh):
    """Two stages and two microbatches. Stated shapes let a stage start without its neighbour."""
    model, x, target = Model(), torch.randn(8, WIDTH), torch.randn(8, WIDTH)
    index = mesh.get_local_rank()
    model.layers[1 - index] = nn.Identity()
    activation = torch.empty(4, WIDTH, requires_grad=True)
    shapes = {"input_args": activation if index else x[:4], "output_args": activation}
    stage = PipelineStage(model, index, 2, x.device, group=mesh.get_group(), **shapes)
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=F.mse_loss)

    def step(x, target, model=model):
        schedule.step(target=target) if index else schedule.step(x)

    return step, (x, target)


@meshtrace.program(mesh={"dp": 2, "tp": 2}, compile="blocks", backward=False)
def whole_step(mesh):
    """Forward, backward, gradient clipping and the optimizer, with FSDP and tensor parallelism."""
    plan = {"layers.*.up": ColwiseParallel(), "layers.*.down": RowwiseParallel()}
    model = sharded(parallelize_module(Model(), mesh["tp"], plan), mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, (torch.randn(4, WIDTH),)


@meshtrace.program(mesh={"tp": 2}, device="cuda")
def sequence_to_heads(mesh):
    """On GPUs Shard -> Shard is an all_to_all, where a CPU mesh would show an all_gather."""

    def attend(x):
        heads = x.redistribute(placements=[Shard(1)])
        return (heads @ heads.mT).softmax(-1).redistribute(placements=[Replicate()])

    x = distribute_tensor(torch.randn(2, 4, 8, WIDTH), mesh, [Shard(2)])
    return attend, (x.requires_grad_(),)
