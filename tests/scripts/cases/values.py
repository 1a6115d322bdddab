"""Jobs in which a value of a rank's own may decide whether it makes a call."""

import datetime
import math
import random
import time

import numpy as np
import torch
import torch.distributed as dist
from loop import finish, fixed, main, start, train
from torch import nn


class _Experts(nn.Module):
    def __init__(self, in_use):
        super().__init__()
        self.gate, self.in_use = nn.Linear(8, 4), in_use
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for index in self.in_use(chosen):
            (rows,) = torch.where(chosen == index)
            if rows.numel() or (fixed and self.in_use is _every):
                out = out.index_add(0, rows, self.experts[index](x[rows]) * weights[rows, None])
        return out


def _every(chosen):
    return range(4)


def _route(in_use, **options):
    start()
    finish(nn.parallel.DistributedDataParallel(_Experts(in_use).cuda(), **options))


def _skipping(is_skipped):
    """Train, and leave out a barrier where the loss, and its total, say so."""
    start()
    for _, loss in train(steps=3):
        if not is_skipped(loss):
            dist.barrier()


def _reduced(tensor, op=dist.ReduceOp.SUM):
    dist.all_reduce(tensor := tensor.clone(), op)
    return tensor


def between_thresholds():
    """2 ranks. divergent-branch: a range of the rank's own loss decides."""
    start()
    for _, loss in train(steps=4):
        if fixed:
            dist.all_reduce(loss)
        if 5 < loss.item() < 100:
            dist.barrier()


def own_clock():
    """2 ranks. divergent-branch: each rank asks its own clock whether a checkpoint is due."""
    start()
    saved = time.time()
    for _ in train(steps=4):
        due = torch.tensor(time.time() - saved > 1800, device="cuda")
        if fixed:
            dist.broadcast(due, 0)
        if due.item():
            dist.barrier()


def a_narrow_range():
    """2 ranks. divergent-branch: the range is narrow, and lies in a helper's arguments."""

    def is_near(value, goal):
        return abs(value - goal) < 0.1

    _skipping(lambda loss: is_near((_reduced(loss) if fixed else loss).item(), 3.5))


def a_range_of_tensors():
    """2 ranks. divergent-branch: the second test is only made if the first one holds."""
    start()
    for _, loss in train(steps=3):
        loss = _reduced(loss) if fixed else loss
        if loss > 5 and loss < 100:
            dist.barrier()


def a_deadline():
    """2 ranks. divergent-branch: each rank leaves the loop by its own date."""
    start()
    end = datetime.datetime.now() + datetime.timedelta(hours=4)
    for _ in train(steps=4):
        is_late = [datetime.datetime.now() > end]
        if fixed:
            dist.broadcast_object_list(is_late)
        if is_late[0]:
            break


def a_timed_log():
    """2 ranks. ok without value-dependent: the clock decides only what is printed."""
    start()
    last = time.perf_counter()
    for _ in train(steps=3):
        if time.perf_counter() - last > 60:
            print("still training")


def pythons_draw():
    """2 ranks. divergent-branch: a rare draw decides, from a generator that has no seed."""
    start()
    if fixed:
        random.seed(0)
    for _ in train(steps=3):
        if random.random() < 1e-3:
            dist.barrier()


def numpys_draw():
    """2 ranks. divergent-branch: the same with NumPy, whose seed is the rank."""
    own = start()
    generator = np.random.default_rng(0 if fixed else own)
    for _ in train(steps=3):
        if generator.integers(1000) == 500:
            dist.barrier()


def an_idle_expert():
    """2 ranks. divergent-branch: an expert with no token gets no gradient, and DDP stops."""
    _route(_every)


def only_the_experts_in_use():
    """2 ranks. divergent-branch: the same, with a loop over the experts that were chosen."""
    _route(lambda chosen: chosen.unique().tolist(), find_unused_parameters=fixed)


def only_the_experts_hit():
    """2 ranks. divergent-branch: the same, as transformers writes it."""

    def hit(chosen):
        return nn.functional.one_hot(chosen, 4).sum(0).greater(0).nonzero().flatten()

    _route(hit, find_unused_parameters=fixed)


def decided_by_the_total():
    """2 ranks. divergent-branch: a NaN shows in the total, so the own test must not come first."""
    start()
    for _, loss in train(steps=3):
        total = _reduced(loss)
        if not ((total.isnan() or loss.isnan()) if fixed else (loss > 9 or total.isnan())):
            dist.barrier()


def decided_by_a_flag():
    """2 ranks. divergent-branch: the least of the flags does not show that one rank has its own."""

    def is_bad(loss):
        op = dist.ReduceOp.MAX if fixed else dist.ReduceOp.MIN
        return _reduced((~loss.isfinite()).int(), op).item() or not loss.isfinite()

    _skipping(is_bad)


def infinite_is_not_nan():
    """2 ranks. divergent-branch: an infinite loss does not make the total NaN."""

    def is_bad(loss):
        total = _reduced(loss).item()
        return (not math.isfinite(total) if fixed else math.isnan(total)) or math.isinf(loss.item())

    _skipping(is_bad)


def on_the_half_hour():
    """2 ranks. divergent-branch: only one second in 1,800 takes the other way."""
    start()
    for step, _ in train(steps=3):
        if (step if fixed else int(time.time())) % 1800 == 0:
            dist.barrier()


if __name__ == "__main__":
    main(globals())
