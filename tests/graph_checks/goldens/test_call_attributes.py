"""What format 2 holds beyond format 1: how each call is made, and where it is waited for."""

import dataclasses
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.fsdp import fully_shard

import meshtrace
from meshtrace.graph_checks.goldens.diff import compare
from meshtrace.graph_checks.goldens.golden_format import Golden, parse_golden
from meshtrace.ir.trace_json import write_traces
from tests.builders import call, trace_of


def made_synchronous(x, mesh, changed):
    if work := dist.all_reduce(x, async_op=not changed):
        work.wait()


def wait_moved(x, mesh, changed):
    work = dist.all_reduce(x, async_op=True)
    steps = [dist.barrier, work.wait]
    for step in reversed(steps) if changed else steps:
        step()


def functional_wait_moved(x, mesh, changed):
    first = funcol.all_reduce(x, "sum", mesh)
    first = first + 1 if changed else first
    return funcol.all_reduce(x, "max", mesh) + first


def premul(x, mesh, changed):
    dist.all_reduce(x, dist._make_nccl_premul_sum(0.25 if changed else 0.5))


def divide_factor(x, mesh, changed, *, sums=False):
    layer = fully_shard(nn.Linear(4, 4), mesh=mesh)
    layer.set_gradient_divide_factor(8.0 if changed else 4.0)
    layer.set_force_sum_reduction_for_comms(sums)
    return layer(x)


def divide_factor_of_a_sum(x, mesh, changed):
    return divide_factor(x, mesh, changed, sums=True)


def tag(x, mesh, changed):
    (dist.recv if dist.get_rank() else dist.send)(x, 1 - dist.get_rank(), tag=3 + changed)


def batched(x, mesh, changed):
    op, peer = dist.irecv if dist.get_rank() else dist.isend, 1 - dist.get_rank()
    if changed:
        works = dist.batch_isend_irecv([dist.P2POp(op, part, peer) for part in x.chunk(2)])
    else:
        works = [op(part, peer) for part in x.chunk(2)]
    for work in works:
        work.wait()


def arithmetic(x, mesh, changed):
    work = dist.all_reduce(x, async_op=True)
    y = torch.ones(3).sin() if changed else None
    dist.barrier()
    work.wait()
    return y


def both(step):
    def golden(changed):
        program = meshtrace.program({"tp": 2}, compile="manual")
        trace = meshtrace.trace(program(lambda mesh: (step, (torch.ones(4), mesh, changed))))
        assert not trace.errors, str(trace)
        return Golden.of(trace, keep_ranks=True)

    return golden(False), golden(True)


@pytest.mark.parametrize(
    "step",
    [
        made_synchronous,
        wait_moved,
        functional_wait_moved,
        premul,
        divide_factor,
        divide_factor_of_a_sum,
        tag,
        batched,
    ],
)
def test_format_1_does_not_see_the_change(step):
    old, new = both(step)
    second = parse_golden(old.text())
    first = dataclasses.replace(second, format=1)
    assert not compare(second, old) and compare(second, new)
    assert not compare(first, old) and not compare(first, new)


def test_arithmetic_between_the_calls_changes_nothing():
    old, new = both(arithmetic)
    assert old.text() == new.text()


def test_an_update_upgrades_format_1_and_keeps_its_comments(cli):
    write_traces([trace_of([call(asynchronous=True)])], Path("t.json"))
    golden = Path("golden_graphs/model/step.golden")
    golden.parent.mkdir(parents=True)
    golden.write_text(
        "# meshtrace golden 1\n# mine\nmesh dp=2 tp=4\nforward\n"
        "all_reduce(sum) tp f32[1024] -> f32[1024]\n"
    )
    assert cli("check", "t.json").code == cli("check", "t.json", "--update").code == 0
    assert all(words in golden.read_text() for words in ("golden 3\n", "# mine\n", " async\n"))
    write_traces([trace_of([call()])], Path("t.json"))
    assert cli("check", "t.json").code == 1


@pytest.mark.extra
def test_a_huge_repeat_against_a_small_golden(cli):
    head = "# meshtrace golden 2\nmesh tp=2\nforward\n"
    pair = "all_reduce(sum) tp f32[4] -> f32[4]\nall_gather tp f32[4] -> f32[8]\n"
    Path("big.golden").write_text(f"{head}repeat 450000\n{pair}end\n")
    Path("small.golden").write_text(f"{head}{pair}barrier tp\n")
    assert "899,998 collectives removed, 1 added" in cli("diff", "big.golden", "small.golden").out
