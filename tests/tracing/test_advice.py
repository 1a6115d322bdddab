"""Where stock torch cannot run something, the message gives a way round, and that way works."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

import meshtrace
from examples import basics
from meshtrace._torch.version import torch_version


def branches(mesh):
    return (lambda x: x + 1 if x.sum() > 0 else x), (torch.randn(4),)


def loads_data(mesh):
    data = torch.utils.data.TensorDataset(torch.ones(8, 2))
    return torch.neg, next(iter(DataLoader(data, 2, sampler=DistributedSampler(data))))


@pytest.mark.parametrize("build", [branches, loads_data])
def test_reading_a_fake_value(build):
    program = meshtrace.program({"tp": 2}, compile="manual")(build)
    assert not meshtrace.trace(program, [0]).errors
    assert not meshtrace.trace(program.with_options(tensors="real"), [0]).errors


def test_splits_that_ranks_exchange():
    @meshtrace.program({"ep": 2}, compile="manual", tensors="real")
    def program(mesh):
        def step(sent):
            received = torch.ones_like(sent)
            dist.all_to_all_single(received, sent)
            tokens, room = torch.ones(int(sent.sum())), torch.empty(int(received.sum()))
            dist.all_to_all_single(room, tokens, received.tolist(), sent.tolist())

        return step, (torch.tensor([2, 3]) + 2 * mesh.get_rank(),)

    fake, real = (meshtrace.trace(program, real=real) for real in (False, True))
    assert not fake.errors and fake.schedules == real.schedules


class Embedded(nn.Module):
    def __init__(self, mesh, wait):
        super().__init__()
        style = RowwiseParallel(input_layouts=Replicate())
        self.embedding = parallelize_module(nn.Embedding(8, 8), mesh, style)
        self.layers, self.wait = nn.ModuleList([basics.parallel_mlp(mesh)]), wait

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.layers[0](x.clone() if self.wait else x)


@pytest.mark.extra
def test_a_pending_collective_into_a_compiled_block():
    def program(wait, compile):
        return meshtrace.program({"tp": 2}, compile=compile)(
            lambda mesh: (Embedded(mesh, wait), (torch.tensor([1, 6]),))
        )

    errors = meshtrace.trace(program(False, "blocks"), [0]).errors
    assert all("Pass x.clone()" in error.message for error in errors)
    assert errors or torch_version() > (2, 13)
    for way_round in (program(True, "blocks"), program(False, "whole")):
        assert not meshtrace.verify(way_round).errors


@pytest.mark.parametrize("once", [False, True])
def test_two_slices_of_one_mesh(once):
    @meshtrace.program({"dp": 2, "tp": 2})
    def program(mesh):
        tp = mesh["tp"]
        warm, x = (
            DTensor.from_local(torch.ones(3), each, [Shard(0)]).requires_grad_()
            for each in (tp, tp if once else mesh["tp"])
        )
        warm * 5
        return (lambda x: x * 5), (x,)

    errors = meshtrace.trace(program, [0]).errors
    assert all("Slice once" in error.message for error in errors)
    assert not errors if once else errors or torch_version() > (2, 13)


def test_mixing_fake_modes():
    def errors(breaks, reduces=False):
        @meshtrace.program({"tp": 2})
        def program(mesh):
            weight = basics.put(torch.ones(8, 4), mesh, Shard(0), grad=True)

            def step(tokens):
                hidden = nn.functional.embedding(tokens, weight)
                if reduces:
                    hidden = hidden.redistribute(placements=[Replicate()])
                if breaks:
                    torch._dynamo.graph_break()
                return hidden.full_tensor()

            return step, (DTensor.from_local(torch.tensor([1, 2]), mesh),)

        return [error.message for error in meshtrace.trace(program, [0]).errors]

    (message,) = errors(breaks=True)
    assert "Remove the break, or redistribute" in message
    assert errors(breaks=False) == []
    assert errors(breaks=True, reduces=True) == []
