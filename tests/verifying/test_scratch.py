"""Arguments, captured tensors and attributes that a step writes to."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

import meshtrace
from tests.builders import codes
from tests.real_runs import job_of
from tests.silent import put, ramp


@pytest.mark.parametrize("reduces", [False, True])
def test_plain_tensors_that_differ_are_named_in_a_warning(reduces):
    @meshtrace.program({"dp": 2}, compile="manual")
    def program(mesh):
        module, captured = nn.Identity(), torch.zeros(2)
        module.totals = {"seen": torch.zeros(2)}

        def step(rows, given, cache):
            total = rows.to_local().sum(0)
            if reduces:
                dist.all_reduce(total)
            module.totals["seen"] = module.totals["seen"] + total
            captured.add_(total)
            given.copy_(total)
            cache.copy_(rows.to_local())
            return rows.sum()

        rows = put(ramp(4, 2), mesh, Shard(0))
        return step, (rows, torch.zeros(2), torch.zeros_like(rows.to_local()))

    trace = meshtrace.verify(program, "eager")
    assert not trace.errors
    assert [each.message.split("\n")[:2] for each in trace.findings] == [
        [
            "the step writes to captured, which may be wrong: on rank 0 at [0] it is 4; the reference has 16",
            "  So it is with 2 more tensors: args[1], totals['seen'].",
        ]
    ] * (not reduces)


def local_sum(total, rows):
    total.add_(DTensor.from_local(rows.to_local().sum(0), rows.device_mesh))


@pytest.mark.parametrize(
    ("write", "found"),
    [
        (lambda total, rows: total.add_(rows.sum(0).redistribute(None, [Replicate()])), []),
        (local_sum, ["wrong-value"]),
        (lambda total, rows: rows[1:2].zero_(), ["wrong-value"]),
        # On one rank the whole tensor is the shard itself, so only the reference's changes.
        (lambda total, rows: rows.full_tensor().zero_(), ["partly-compared"]),
    ],
)
def test_a_dtensor_must_be_right(write, found):
    @meshtrace.program({"dp": 2}, compile="manual", allow="implicit-redistribute")
    def program(mesh):
        def step(total, rows):
            write(total, rows)
            return torch.ones(1)

        return step, (put(torch.zeros(2), mesh, Replicate()), put(ramp(4, 2), mesh, Shard(0)))

    assert codes(meshtrace.verify(program, "eager")) == found


@pytest.mark.parametrize("reduces", [False, True])
def test_an_attribute_of_a_jobs_model(reduces, script):
    text = f"""
        model = DDP(nn.Linear(4, 4).cuda())
        model.module.centre, x = torch.zeros(4).cuda(), torch.randn(4, 4).chunk(world)[rank].cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            model(x).mean().backward()
            optimizer.step()
            model.module.centre += x.mean(0)
            if {reduces}:
                dist.all_reduce(model.module.centre, dist.ReduceOp.AVG)
    """
    trace = meshtrace.verify(job_of(2, script(text), steps=1), "eager")
    assert codes(trace) == ["partly-compared"] * (not reduces)
