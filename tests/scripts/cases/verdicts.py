"""Jobs that are easy to misjudge, as right when they are wrong or the other way round."""

import multiprocessing
import os
import random
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.distributed as dist
from loop import batches, finish, fixed, main, start, train
from torch import nn

rank = 0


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
    own, options = (
        start(),
        types.SimpleNamespace(lazy_init=True),
    )  # From 2.15 that must be asked for.
    groups = [dist.new_group([0, 1], pg_options=options) for _ in range(2)][
        :: 1 if fixed or own else -1
    ]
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


def rank_assigned_twice():
    """8 ranks. rank-mismatch or deadlock: rank 3 alone calls a barrier."""
    global rank
    start()
    rank = dist.get_rank()
    for _ in train(steps=3):
        if fixed or rank == 3:
            dist.barrier()


def rank_within_a_group():
    """16 ranks. rank-mismatch or deadlock: two ranks of each host make one more call."""
    start()
    host, _ = dist.new_subgroups(8)
    for _, loss in train(steps=3):
        if fixed or dist.get_rank(host) in range(2, 4):
            dist.all_reduce(loss, group=host)


def metrics_on_a_thread():
    """2 ranks. ok: a helper thread reduces on a group of its own, whenever it gets to it."""

    def publish():
        time.sleep(random.SystemRandom().choice([0, 0.3]))
        dist.all_reduce(torch.ones(3), group=side)

    start()
    side, helper = dist.new_group(backend="gloo"), ThreadPoolExecutor(1)
    for _ in train(steps=4):
        helper.submit(publish)
        time.sleep(0.2)


def sharded_master_weights():
    """2 ranks. ok: ZeRO by hand. Each rank steps its own slice of a reduced gradient."""

    def part(tensor):
        return tensor.detach().view(-1).chunk(2)[own]

    own = start()
    model = nn.Linear(8, 8, bias=False).cuda()
    master = part(model.weight).clone().requires_grad_()
    optimizer = torch.optim.SGD([master], lr=0.1)
    for x in batches(count=3):
        model(x).sum().backward()
        dist.all_reduce(model.weight.grad)
        master.grad, model.weight.grad = part(model.weight.grad).clone(), None
        optimizer.step()
        dist.all_gather_into_tensor(model.weight.detach().view(-1), master.detach())


def _train_beside_a_shard(scaled):
    """``scaled`` gets the model's output, and a function that gathers the shard."""

    def gathered():
        dist.all_gather_into_tensor(whole := torch.empty(2**22, device="cuda"), shard)
        return whole

    start()
    model, shard = nn.Linear(8, 8).cuda(), torch.randn(2**21, device="cuda")
    model.register_forward_hook(lambda module, inputs, out: scaled(out, gathered))
    for _ in train(nn.parallel.DistributedDataParallel(model), steps=3):
        shard.add_(1)


def gathered_again():
    """2 ranks. ok without duplicate-collective: ZeRO-3 by hand. The first result was freed."""

    def scaled(out, gathered):
        out = out * gathered().mean()
        out.register_hook(lambda gradient: gradient * gathered().mean())
        return out

    _train_beside_a_shard(scaled)


def a_rank_added_later_counts():
    """8 ranks. ok: rank 3 alone raises a flag, and each rank checks the sum of the flags."""
    own = start()
    flags = torch.tensor([1 if own == 3 else 0], device="cuda")
    dist.all_reduce(flags)
    assert flags.item() == 1
    finish()


def a_thread_shares_a_group():
    """2 ranks. rank-mismatch: a helper's call and the main thread's next one may change places."""
    start()
    side, helper = dist.new_group(backend="gloo"), ThreadPoolExecutor(1)
    for _ in train(steps=3):
        published = helper.submit(lambda: dist.all_reduce(torch.ones(3), group=side))
        if fixed:
            published.result()
        dist.barrier(side)


def a_thread_on_one_rank():
    """2 ranks. rank-mismatch or deadlock: only rank 0 starts the thread that reduces."""
    own = start()
    side = dist.new_group(backend="gloo")
    for _ in train(steps=3):
        if fixed or own == 0:
            helper = threading.Thread(target=lambda: dist.barrier(side))
            helper.start()
            helper.join()


def masters_of_an_unreduced_gradient():
    """2 ranks. replicas-diverge: each rank steps a whole copy of the weight, by its own gradient."""
    start()
    model = nn.Linear(8, 8, bias=False).cuda()
    master = model.weight.detach().clone().requires_grad_()
    optimizer = torch.optim.SGD([master], lr=0.1)
    for x in batches(count=3):
        model(x).sum().backward()
        if fixed:
            dist.all_reduce(model.weight.grad)
        master.grad, model.weight.grad = model.weight.grad, None
        optimizer.step()
        model.weight.detach().copy_(master.detach())


def gathered_twice_and_kept():
    """2 ranks. duplicate-collective: the first result is still there when it is gathered again."""

    def scaled(out, gathered):
        first = gathered()
        return out * first.mean() * (first if fixed else gathered()).max()

    _train_beside_a_shard(scaled)


def received_and_then_copied():
    """2 ranks. ok: a stage's step starts with its recv, though the forward gets another tensor.

    Step 3 sends: recv=1 send=1
    """
    own = start()
    model = nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in batches(count=3):
        if own == 1:
            y = model(x)
            dist.send(y.detach(), 0)
            dist.recv(gradient := torch.empty_like(y), 0)
            y.backward(gradient)
        else:
            dist.recv(x, 1)
            x = x.clone().requires_grad_()
            model(x * 2).sum().backward()
            dist.send(x.grad, 1)
        optimizer.step()


def a_worker_opens_its_file():
    """2 ranks. ok: a dataset needs its worker_init_fn, whose seed does not reach the model."""

    class Rows(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return self.file[index]

    def opened(worker):
        torch.manual_seed(own)
        torch.utils.data.get_worker_info().dataset.file = torch.ones(4, 8)

    own = start()
    next(
        iter(torch.utils.data.DataLoader(Rows(), sampler=[0], num_workers=2, worker_init_fn=opened))
    )
    model = nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in batches(count=3):
        model(x).sum().backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()


def a_future_holds_its_tensors():
    """2 ranks. ok: a callback reads the result of the call, blank or not."""
    start()
    for _, loss in train(steps=3):
        for sent in (loss, torch.ones(1, device="cuda")):
            future = dist.all_reduce(sent, async_op=True).get_future()
            assert future.then(lambda done: done.value()[0] / 2).wait().shape == sent.shape


def a_call_on_the_backend():
    """2 ranks. rank-mismatch: rank 0 alone calls the group's backend."""
    own = start()
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    for _, loss in train(steps=3):
        if fixed or own == 0:
            backend.allreduce([loss]).wait()


def a_flat_buffer_beside_a_split_weight():
    """4 ranks. ok: ZeRO over dp gathers a split weight and a whole one, which lie end to end."""
    own = start()
    mesh = dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    dp, tp, flat = mesh.get_group("dp"), mesh.get_group("tp"), torch.zeros(2, 8, 8, device="cuda")
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)).cuda()
    model[0].weight.data.copy_(torch.randn(2, 8, 8)[own % 2])
    for weight, place in zip(model.parameters(), flat, strict=True):
        weight.data = place.copy_(weight.data)
    shard = flat[own // 2].detach().requires_grad_()
    optimizer, data = torch.optim.SGD([shard], lr=0.1), torch.Generator().manual_seed(own // 2)
    for _ in range(3):
        hidden = model[0](torch.randn(4, 8, generator=data).cuda())
        dist.all_reduce(hidden.data, group=tp)
        model[1](hidden).sum().backward()
        shard.grad = torch.empty_like(shard)
        gradients = torch.cat([weight.grad for weight in model.parameters()])
        dist.reduce_scatter_tensor(shard.grad, gradients, group=dp)
        optimizer.step()
        model.zero_grad()
        dist.all_gather_into_tensor(flat.view(16, 8), shard.data, group=dp)


def alone_in_its_group():
    """16 ranks. rank-mismatch: rank 10 calls on a group in which no other rank is set apart."""
    own, mesh = start(), dist.init_device_mesh("cuda", (4, 4), mesh_dim_names=("dp", "tp"))
    for _, loss in train(steps=3):
        if fixed or own == 10:
            dist.all_reduce(loss, group=mesh.get_group("tp"))


def two_helpers_share_a_group():
    """2 ranks. rank-mismatch: either helper may be the first."""
    start()
    helpers = ThreadPoolExecutor(1 if fixed else 2)
    for _, loss in train(steps=3):
        for each in [helpers.submit(dist.all_reduce, sent) for sent in (loss, loss * 2)]:
            each.result()


def waited_for_too_late():
    """2 ranks. rank-mismatch: the main thread makes its own call before it waits for the helper."""
    start()
    helper = ThreadPoolExecutor(1)
    for _, loss in train(steps=3):
        reduced = helper.submit(dist.all_reduce, loss)
        while fixed and not reduced.done():
            time.sleep(0.01)
        dist.barrier()
        reduced.result()


def a_heartbeat():
    """2 ranks. ok: a thread calls for ever, on a group of its own."""

    def beat():
        while True:
            dist.barrier(side)
            time.sleep(0.1)

    start()
    side = dist.new_group(backend="gloo")
    threading.Thread(target=beat, daemon=True).start()
    finish()


if __name__ == "__main__":
    main(globals())
