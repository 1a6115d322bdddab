import os
import re
import threading

import pytest
import torch
import torch.distributed as dist

import meshtrace
from meshtrace import UsageError
from tests.builders import line_of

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
        return announce(len(STATE), captured, int(torch.randint(1, 999, ())), os.getpid() % 9973)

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
