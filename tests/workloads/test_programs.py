import os
import re
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import meshtrace
from meshtrace import UsageError
from tests.builders import codes, line_of

STATE = []


def announce(*numbers):
    """A step whose one collective has these numbers as its shape."""
    return (lambda: dist.all_reduce(torch.empty(numbers))), ()


def shapes(trace):
    return [trace.collectives(rank=rank)[0].inputs[0].shape for rank in trace.traced_ranks]


@pytest.mark.parametrize(
    ("ranks", "traced"), [("auto", (0, 3)), ("all", (0, 1, 2, 3)), ([2, 1, 2], (1, 2))]
)
def test_choosing_ranks(ranks, traced):
    program = meshtrace.program({"tp": 4}, compile="manual")(lambda mesh: announce(1 << 21))
    assert meshtrace.trace(program, ranks).traced_ranks == traced


def test_the_ranks_whose_values_are_needed_are_traced_too():
    program = meshtrace.program({"tp": 4}, compile="manual")(lambda mesh: announce(1))
    assert meshtrace.trace(program).traced_ranks == (0, 1, 2, 3)


def test_each_rank_is_fresh_and_equally_seeded():
    captured = 7

    @meshtrace.program({"tp": 3}, compile="manual", tensors="real")
    def program(mesh):
        STATE.append(1)
        return announce(len(STATE), captured, int(torch.randint(1, 99, ())), os.getpid() % 997)

    seen = shapes(meshtrace.trace(program, "all"))
    assert {shape[:2] for shape in seen} == {(1, 7)} and STATE == []
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [1, 1, 1, 3]


def test_a_program_that_raises_shows_its_own_traceback():
    @meshtrace.program({"tp": 2})
    def program(mesh):
        raise KeyError("no such layer")

    (finding,) = meshtrace.trace(program).findings
    assert (finding.code, finding.ranks) == ("rank-failed", (0, 1))
    assert finding.message.startswith("ranks 0,1 raised KeyError: 'no such layer'\n")
    assert re.findall(r'File ".*/(.*)"', finding.message) == ["test_programs.py"]
    assert line_of(finding.source) == 'raise KeyError("no such layer")'


@pytest.mark.parametrize(
    ("builder", "advice"),
    [
        (lambda mesh: None, "it returned None"),
        (lambda mesh: torch.nn.ReLU(), "it returned a ReLU"),
        (lambda mesh: (torch.relu, torch.ones(2)), "One argument needs its comma"),
        (lambda mesh: (3, ()), "fn must be callable"),
        (lambda mesh: (torch.relu, (), ()), "kwargs must be a dict"),
        (lambda mesh: (torch.relu, ()), "nn.ModuleList"),
    ],
)
def test_a_wrong_return_value_says_what_to_do(builder, advice):
    program = meshtrace.program({"tp": 2}, compile="blocks")(builder)
    (finding,) = meshtrace.trace(program).errors
    assert advice in finding.message and "Traceback" not in finding.message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a mesh"),
        ({"mesh": (2, 2)}, "must map axis names to sizes"),
        ({"mesh": {"tp": 0}}, "'tp' needs a whole size of 1 or more"),
        ({"mesh": {"tp": 2.0}}, "'tp' needs a whole size"),
        ({"mesh": {"a": 1 << 20, "b": 2}}, "the limit is 1,048,576"),
        ({"mesh": {"tp": 2}, "compile": "block"}, "Did you mean 'blocks'"),
        ({"mesh": {"tp": 2}, "tensors": "meta"}, "choose from fake, real"),
        ({"mesh": {"tp": 2}, "compile_options": {"dynamics": 1}}, "Did you mean 'dynamic'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message):
        meshtrace.program(**options)(lambda mesh: None)


def test_bad_calls():
    lock = threading.Lock()
    program = meshtrace.program({"tp": 2})
    with pytest.raises(UsageError, match="function of one argument"):
        program(lambda: None)
    with pytest.raises(UsageError, match="expected a program, got function"):
        meshtrace.trace(lambda mesh: None)
    with pytest.raises(UsageError, match="rank 2 is outside the mesh"):
        meshtrace.trace(program(lambda mesh: None), [2])
    with pytest.raises(UsageError, match="Create that object inside"):
        meshtrace.trace(program(lambda mesh: lock))


def summed(step, *inputs, **options):
    def build(mesh):
        return (lambda *given: funcol.all_reduce(step(*given), "sum", mesh)), inputs

    return meshtrace.trace(meshtrace.program({"dp": 2}, **options)(build))


@pytest.mark.parametrize("tensors", ["fake", "real"])
def test_tolist_breaks_no_graph(tensors):
    options = {"tensors": tensors, "compile_options": {"fullgraph": True}}
    trace = summed(lambda x, n: x * n.tolist()[0], torch.ones(4), torch.tensor([1, 1]), **options)
    assert not trace.findings and len(trace.collectives()) == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda: torch.ones(4, 2)[torch.full((3,), 9000)],
        lambda: torch.linalg.inv(torch.zeros(2, 2)),
        lambda: torch.ones(2, dtype=torch.long) // torch.zeros(2, dtype=torch.long),
    ],
)
def test_the_values_of_placeholders_fail_only_if_they_are_to_be_real(step):
    assert not summed(step, compile="manual").findings
    assert codes(summed(step, compile="manual", tensors="real")) == ["rank-failed"]


def test_shapes_of_placeholders_that_do_not_fit_still_fail():
    assert codes(summed(lambda: torch.ones(2) + torch.ones(3), compile="manual")) == ["rank-failed"]


def test_a_large_product_of_placeholders_is_not_computed():
    def step():
        small, large = (torch.ones(size, size) for size in (8, 512))
        assert [float((x @ x)[0, 0]) for x in (small, large)] == [8, 1]  # 1 is the stand-in.
        return small

    assert not summed(step, compile="manual").findings


def test_a_kernel_that_needs_a_gpu_gives_a_warning_for_small_inputs_too():
    def step(x):
        @torch.library.custom_op("tests::flash", mutates_args=())
        def flash(x: torch.Tensor) -> torch.Tensor:
            import flash_attn

            return flash_attn.run(x)

        flash.register_fake(torch.empty_like)
        return flash(x)

    assert codes(summed(step, torch.ones(4), compile="manual")) == ["unseen-kernel"]


@pytest.mark.parametrize(
    ("sends", "traced", "found"), [(True, (0,), []), (False, (0, 1), ["rank-mismatch"])]
)
def test_an_unlisted_rank_shows_only_if_a_listed_one_waits_for_it_in_vain(sends, traced, found):
    def step():
        if dist.get_rank() == 0:
            return dist.recv(torch.empty(2), 1)
        if sends:
            dist.send(torch.ones(2), 0)
            raise ValueError("no concern of rank 0")

    program = meshtrace.program({"pp": 2}, compile="manual")(lambda mesh: (step, ()))
    trace = meshtrace.trace(program, [0])
    assert (trace.traced_ranks, codes(trace)) == (traced, found)
