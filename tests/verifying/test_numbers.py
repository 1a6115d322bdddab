"""Small errors that `verify` must find, and rounding that it must not."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import meshtrace
from tests import silent
from tests.builders import codes
from tests.silent import put, ramp

#: From the docstrings in silent.py.
WRONG = {
    "small_update_without_all_reduce": ("wrong-gradient", "it is 3; the reference has 4"),
    "small_bfloat16_sum": ("wrong-value", "it is 2.998859e-07; the reference has 9.983778e-07"),
    "nan_on_both_sides": ("not-compared", "output is NaN"),
    "running_statistics_of_local_rows": ("wrong-value", "it is 1.1; the reference has 1.033333"),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_numbers(name):
    error = meshtrace.verify(getattr(silent, name)).errors[0]
    assert error.code == WRONG[name][0] and WRONG[name][1] in error.message


def by_hand(layer, x):
    with torch.no_grad():
        layer.weight -= 1e-6 * layer.weight.grad


UPDATES = {
    "sgd": lambda layer, x: torch.optim.SGD(layer.parameters(), 1e-9).step(),
    # Adam's first update is the gradient's sign alone, so only the gradient can show the fault.
    "adam": lambda layer, x: torch.optim.Adam(layer.parameters()).step(),
    "by hand": by_hand,
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("reduces", [False, True])
def test_an_update_needs_its_all_reduce(update, reduces):
    @meshtrace.program({"dp": 2}, compile="manual", backward=False)
    def program(mesh):
        def step(layer, rows):
            layer(rows.to_local()).sum().backward()
            if reduces:
                dist.all_reduce(layer.weight.grad)
            UPDATES[update](layer, rows)
            layer.zero_grad()

        return step, (nn.Linear(2, 1, bias=False), put(ramp(2, 2), mesh, Shard(0)))

    assert bool(meshtrace.verify(program, "eager").errors) != reduces


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_sums_that_are_right(dtype):
    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        return (lambda x: x.sum().full_tensor()), (put((ramp(4) * 1e-7).to(dtype), mesh, Shard(0)),)

    assert not meshtrace.verify(program, "eager").findings


def test_a_masks_infinities_are_values_like_any():
    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        return torch.log, (put(ramp(4) - 1, mesh, Shard(0)),)

    assert not meshtrace.verify(program, "eager").findings


@pytest.mark.long
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_of_a_bias_before_a_batch_norm_is_noise(dtype, trains):
    @meshtrace.program({"tp": 2}, compile="manual", backward=not trains)
    def program(mesh):
        model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8), nn.BatchNorm1d(8)).to(dtype)
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
        x, target = torch.randn(2, 16, 8, dtype=dtype)

        def step():
            loss = (model(x) * target).square().mean()
            if trains:
                loss.backward()
                torch.optim.AdamW(model.parameters(), foreach=False).step()
            return loss

        return step, ()

    assert codes(meshtrace.verify(program, "eager")) == []


@pytest.mark.parametrize("factor", [1, 1.01])
def test_noise_in_one_gradient_excuses_no_other(factor):
    @meshtrace.program({"dp": 2}, compile="manual")
    def program(mesh):
        model = fully_shard(nn.Linear(4, 4), mesh=mesh)
        model.set_gradient_divide_factor(1.0)
        model.set_force_sum_reduction_for_comms(True)
        scale = factor if mesh.size() > 1 else 1

        def step(rows):
            y = model(rows.to_local().view(-1, 3, 4))
            y = y * scale + (y - y * scale).detach()
            return DTensor.from_local(y.softmax(1) * ramp(3, 1), mesh, [Shard(0)])

        return step, (put(torch.randn(4, 12), mesh, Shard(0)),)

    messages = [error.message.split("\n")[0] for error in meshtrace.verify(program, "eager").errors]
    assert messages == ["the gradient of weight is wrong on ranks 0,1"] * (factor != 1)


def test_an_rtol_of_ones_own_applies_to_the_update_too():
    errors = meshtrace.verify(silent.small_update_without_all_reduce, "eager", rtol=1e-3).errors
    assert [error.code for error in errors] == ["wrong-gradient", "wrong-value"]


@pytest.mark.parametrize("reduces", [False, True])
def test_gradients_of_master_weights(reduces):
    @meshtrace.program({"dp": 2}, compile="manual", backward=False)
    def program(mesh):
        layer = nn.Linear(2, 1, bias=False).bfloat16()
        master = layer.weight.detach().float()

        def step(rows):
            layer(rows.to_local()).sum().backward()
            master.grad, layer.weight.grad = layer.weight.grad.float(), None
            if reduces:
                dist.all_reduce(master.grad)
            torch.optim.SGD([master], 1e-6).step()

        return step, (put(ramp(2, 2).bfloat16(), mesh, Shard(0)),)

    assert codes(meshtrace.verify(program, "eager")) == ["wrong-gradient"] * (not reduces)


@pytest.mark.parametrize("factor", [1, 1.2])
def test_mixed_precision_has_the_tolerances_of_its_narrow_dtype(factor):
    @meshtrace.program({"dp": 2}, compile="manual", backward=False)
    def program(mesh):
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
        fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

        def step(rows):
            loss = model(rows.to_local()).float().square().mean()
            (loss * (factor if mesh.size() > 1 else 1)).backward()

        return step, (put(torch.randn(16, 8), mesh, Shard(0)),)

    assert codes(meshtrace.verify(program, "eager")) == ["wrong-gradient"] * (factor != 1)
