"""Collectives that no dispatch mode is told of."""

from functools import partial

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.utils._mode_utils import no_dispatch

import meshtrace
from tests.builders import codes

TABLE = {"sum": dist.all_reduce}


def without_data():
    return torch.nn.Parameter(torch.ones(2)).detach()


def of_kernel(body, **options):
    @meshtrace.program({"tp": 2}, **{"compile": "manual"} | options)
    def program(mesh):
        @torch.library.custom_op("tests::op", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            body(y := x.clone())
            return y

        op.register_fake(torch.empty_like)
        return (lambda x: op(x)), (without_data(),)

    return program


def hidden(x):
    with no_dispatch():
        TABLE["sum"](x)


def after_numpy(x):
    numpy.sort(x.numpy())
    TABLE["sum"](x)


def if_large(x):
    if x.sum() > 100:
        TABLE["sum"](x)


@pytest.mark.parametrize("compile", ["manual", "whole"])
@pytest.mark.parametrize(
    "body", [lambda x: TABLE["sum"](x), partial(dist.all_reduce, op=dist.ReduceOp.MAX)]
)
def test_a_call_behind_a_table_or_a_partial(body, compile):
    trace = meshtrace.trace(of_kernel(body, compile=compile))
    assert (codes(trace), len(trace.collectives())) == ([], 1)


@pytest.mark.parametrize("body", [hidden, after_numpy])
def test_a_kernel_that_needs_data_is_never_passed_over(body):
    trace = meshtrace.trace(of_kernel(body))
    assert len(trace.collectives()) == 1 or codes(trace) == ["unknown-collective"]
    for real in (False, True):
        trace = meshtrace.trace(of_kernel(body, tensors="real"), real=real)
        assert (codes(trace), len(trace.collectives())) == ([], 1)


def test_a_kernel_that_decides_by_values_gets_a_finding():
    assert codes(meshtrace.trace(of_kernel(if_large))) == ["unknown-collective"]
    by_name = of_kernel(lambda x: x.numpy().sum() > 100 and getattr(dist, "all" + "_reduce")(x))
    assert codes(meshtrace.trace(by_name)) == ["unseen-kernel"]


@pytest.mark.parametrize(
    "body", [torch.Tensor.sin_, lambda x: numpy.sort(x.numpy()), lambda x: x.sum() > 1 and x.neg_()]
)
def test_kernels_that_only_compute_are_quiet(body):
    trace = meshtrace.trace(of_kernel(body))
    assert (codes(trace), len(trace.collectives())) == ([], 0)


def test_computing_with_modes_off_is_quiet():
    def body(x):
        with no_dispatch():
            x.clone()

    assert not meshtrace.trace(of_kernel(body), timeout=20).findings


def test_a_kernel_that_communicates_only_once_is_not_used_up_by_its_trial():
    calls = []
    once = of_kernel(lambda x: calls.append(1) or len(calls) > 1 or TABLE["sum"](x))
    assert codes(meshtrace.trace(once)) == ["unknown-collective"]


def summed(x):
    TABLE["sum"](y := x.clone())
    return y


REGISTER = {
    "register_kernel": lambda library: torch.library.register_kernel("tests::op", "cpu", summed),
    "keyset": lambda library: library.impl("op", lambda _, x: summed(x), "CPU", with_keyset=True),
    "composite": lambda library: library.impl("op", summed),
    "only on GPUs": lambda library: [
        library.impl("op", kernel, key) for kernel, key in ((torch.clone, "CPU"), (summed, "CUDA"))
    ],
}


@pytest.mark.parametrize("how", REGISTER)
def test_each_way_of_registering_a_kernel(how):
    @meshtrace.program({"tp": 2}, device="cuda" if "GPU" in how else "cpu")
    def program(mesh):
        library = torch.library.Library("tests", "DEF")
        library.define("op(Tensor x) -> Tensor")
        REGISTER[how](library)
        if how != "composite":
            library.impl("op", torch.empty_like, "Meta")
        return (lambda x, _=library: torch.ops.tests.op(x) * 2), (torch.ones(2),)

    trace = meshtrace.trace(program)
    assert (codes(trace), len(trace.collectives())) == ([], 1)


@pytest.mark.parametrize(
    ("device", "code"), [("cuda", "unknown-collective"), ("cpu", "unseen-kernel")]
)
def test_an_undecided_branch_is_judged_by_the_kernel_of_the_device(device, code):
    def on_gpus(x):
        dist.all_reduce(y := x.clone())
        return y

    @meshtrace.program({"tp": 2}, device=device)
    def program(mesh):
        op = torch.library.custom_op(
            "tests::op", lambda x: x.clone(), mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        op.register_kernel("cuda", on_gpus)
        op.register_fake(torch.empty_like)
        return (lambda x: torch.cond(x.sum() > 0, lambda y: op(y), torch.neg, (x,))), (
            without_data(),
        )

    assert codes(meshtrace.trace(program, ranks=[0])) == [code]


def test_gloos_count_shows_a_call_past_the_dispatcher():
    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        backend = mesh.get_group()._get_backend(torch.device("cpu"))
        return (lambda x: backend.allreduce([x]).wait() and None), (torch.ones(2),)

    (error,) = meshtrace.trace(program, real=True).errors
    assert error.code == "unknown-collective" and "1 more call over tp" in error.message
