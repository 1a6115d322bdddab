"""Each way of waiting, and calls that no backend could run."""

import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.utils.checkpoint import checkpoint

import meshtrace
from tests import silent
from tests.builders import codes


def manual(step, **options):
    @meshtrace.program({"tp": 2}, compile="manual", allow=["dead-collective"], **options)
    def program(mesh):
        return step, (torch.ones(4, requires_grad=options.get("backward", False)),)

    return program


def started(x, group):
    return dist.all_reduce(x, group=group, async_op=True)


def poll_a_future(x, group):
    future = started(x, group).get_future()
    while not future.done():
        pass


def coalesced(x, group):
    with dist._coalescing_manager(group, async_ops=True) as manager:
        dist.all_reduce(x, group=group)
    manager.wait()


def relayed(x, group):
    later = torch.futures.Future()
    started(x, group).get_future().then(lambda _: later.set_result(1))
    later.wait()


def by_an_event(x, group):
    event = threading.Event()
    started(x, group).get_future().add_done_callback(lambda _: event.set())
    event.wait()


WAYS = {
    "relayed": relayed,
    "event": by_an_event,
    "jit": lambda x, group: torch.jit._wait(started(x, group).get_future()),
    "polling": silent.poll,
    "polling a future": poll_a_future,
    "future": lambda x, group: started(x, group).get_future().wait(),
    "then": lambda x, group: started(x, group).get_future().then(lambda _: 1).wait(),
    "wait_all": lambda x, group: torch.futures.wait_all([started(x, group).get_future()]),
    "method": lambda x, group: group.allreduce([x]).wait(),
    "barrier": lambda x, group: group.barrier().wait(),
    "coalesced": coalesced,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_crossed", [False, True])
def test_each_way_of_waiting_blocks(way, is_crossed):
    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        groups = [mesh.get_group(), dist.new_group()][:: -1 if is_crossed * dist.get_rank() else 1]
        return (lambda x: [WAYS[way](x, group) for group in groups] and None), (torch.ones(2),)

    assert codes(meshtrace.trace(program, timeout=30)) == ["deadlock"] * is_crossed
    if not is_crossed:
        assert codes(meshtrace.trace(program, real=True, timeout=30)) == []


def test_a_wait_on_a_helper_thread_does_not_hold_up_the_rank():
    def step(x):
        helper = threading.Thread(target=started(x, None).wait)
        helper.start()
        helper.join()
        dist.barrier()

    trace = meshtrace.trace(manual(step))
    assert trace.collectives()[0].wait == 1 and not trace.findings


def test_one_look_is_no_wait():
    def step(x):
        work = started(x, None)
        work.is_completed()
        dist.barrier()
        work.wait()

    assert meshtrace.trace(manual(step)).collectives()[0].wait == 1


@pytest.mark.parametrize("waits", [False, True])
def test_a_replayed_call_needs_its_wait_too(waits):
    works = []

    def body(x):
        works.append(started(x.detach().clone(), None))
        if waits or len(works) == 1:
            works[-1].wait()
        return x.sin()

    trace = meshtrace.trace(
        manual(lambda x: checkpoint(body, x, use_reentrant=False), backward=True)
    )
    assert len(trace.collectives()) == 2 and codes(trace) == ["unwaited"] * (not waits)


SIZED = {
    "gather into one": lambda x, n: dist.all_gather_into_tensor(torch.empty(8 + n), x),
    "gather into a list": lambda x, n: dist.all_gather([torch.empty(4) for _ in range(2 + n)], x),
    "scatter from one": lambda x, n: dist.reduce_scatter_tensor(torch.empty(2 + n), x),
    "gather at a root": lambda x, n: dist.gather(
        x, None if dist.get_rank() else [torch.empty(4), torch.empty(4 + n)]
    ),
    "all to all": lambda x, n: dist.all_to_all_single(torch.empty(4 + n), x),
    "splits": lambda x, n: dist.all_to_all_single(torch.empty(4), x, [2, 2], [2, 2 + n]),
    "functional": lambda x, n: (
        funcol.all_to_all_single(x, [2, 2], [2, 2 + n], dist.group.WORLD) + 0
    ),
}


@pytest.mark.parametrize("call", SIZED)
def test_buffer_sizes(call):
    assert codes(meshtrace.trace(manual(lambda x: SIZED[call](x, 1)))) == ["invalid-call"]
    assert codes(meshtrace.trace(manual(lambda x: SIZED[call](x, 0)), real=True)) == []
