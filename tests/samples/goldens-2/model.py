"""The programs of the goldens beside this file, from when a program's tensors had no values."""

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives

import meshtrace


@meshtrace.program({"tp": 2}, compile="manual", allow=["value-dependent"])
def selected(mesh):
    def step(model, x):
        dist.all_reduce(model(x).flatten().nonzero())

    return step, (torch.nn.Linear(4, 4), torch.ones(2, 4))


@meshtrace.program({"ep": 2}, compile="manual", allow=["value-dependent"])
def routed(mesh):
    def step(model, x):
        sent = torch.nn.functional.one_hot(model(x).argmax(1), 2).sum(0)
        received = collectives.all_to_all_single(sent, None, None, mesh).wait()
        return collectives.all_to_all_single(x, received.tolist(), sent.tolist(), mesh) * 2

    return step, (torch.nn.Linear(4, 2), torch.ones(6, 4))


@meshtrace.program({"dp": 2}, compile="manual", backward=False)
def ddp(mesh):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))

    def step(x):
        (loss := model(x).sum()).backward()
        dist.all_reduce(loss.detach())
        print(loss.item())

    return step, (torch.ones(2, 4),)
