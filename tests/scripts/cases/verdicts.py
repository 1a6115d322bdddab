"""Jobs that are easy to misjudge, as right when they are wrong or the other way round."""

import multiprocessing
import os
import sys

import numpy as np
import torch
import torch.distributed as dist
from loop import batches, finish, fixed, main, start, train
from torch import nn


def child_exits():
    """2 ranks. rank-mismatch or deadlock: a child's exit is not the rank's, which goes wrong in step 3."""
    own = start()
    for step, loss in train(steps=4):
        if step == 1 and os.fork() == 0:
            sys.exit(0)
        if step == 3 and (fixed or own == 0):
            dist.all_reduce(loss)


def bitwise_on_nccl():
    """2 ranks. invalid-call: NCCL has no bitwise reduction."""
    start()
    dist.all_reduce(
        torch.ones(4, dtype=torch.long, device="cuda"),
        dist.ReduceOp.MAX if fixed else dist.ReduceOp.BOR,
    )
    finish()


def first_calls_crossed():
    """2 ranks. deadlock: a group's first call blocks until all members have made its communicator."""
    own = start()
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])][:: 1 if fixed or own else -1]
    for work in [
        dist.all_reduce(torch.ones(4, device="cuda"), group=group, async_op=True)
        for group in groups
    ]:
        work.wait()
    finish()


def optimizer_on_a_view():
    """2 ranks. ok: the optimizer steps a view of a weight, as Megatron's does."""
    start()
    model = nn.Linear(8, 8, bias=False).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.param_groups[0]["params"] = [flat := model.weight.view(-1)[:64]]
    for x in batches(count=4):
        model(x).sum().backward()
        dist.all_reduce(model.weight.grad)
        flat.grad, model.weight.grad = model.weight.grad.view(-1), None
        optimizer.step()


def plain_python():
    """2 ranks. ok: a start method, a mapped file and an export all work under torchrun."""
    multiprocessing.set_start_method("forkserver")
    name = f"tokens-{start()}.bin"
    np.full(64, 7, np.int32).tofile(name)
    assert int(torch.from_file(name, size=16, dtype=torch.int32)[5]) == 7
    finish(steps=2)
    torch.export.export(nn.Linear(8, 8), (torch.ones(2, 8),)).run_decompositions()


if __name__ == "__main__":
    main(globals())
