"""A failure leads with its cause, once, and torch's internals wait behind --verbose."""

import pytest
import torch
from torch.distributed.tensor import Shard

import meshtrace
from tests.builders import ROOT
from tests.silent import put

#: From the docstrings in messages.py.
WORDS = {
    "clip_over_two_meshes": ["lie on two meshes, with 0.weight on (dp, tp) and 2.weight on (dp)"],
    "uneven_hidden_size": ["5 does not divide by tp=2, so from_local guessed", "Pass DTensors"],
    "unused_compiled_output": ["an output of a compiled region is unused", "call .detach()"],
}


@pytest.mark.parametrize("name", WORDS)
def test_the_cause_comes_first(cli, name):
    target = f"{ROOT}/tests/messages.py::{name}"
    result = cli("trace", target)
    printed = result.out + result.err
    assert result.code == 1 and printed.count("rank-failed") == 1
    assert all(words in " ".join(printed.split()) for words in WORDS[name]), printed
    assert len(result.out.splitlines()) < 20 and "/torch/" not in result.out
    assert "Traceback" not in result.err
    assert "/torch/" in cli("trace", target, "--verbose").out


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda x: x + torch.ones(12), "failed: an op got both a DTensor and a plain tensor"),
        (lambda x: x.view(3, 4), "failed: a view splits a sharded dimension"),
        (lambda x: x.to_local().view(7 + x.device_mesh.get_rank()), "(the figures are rank 0's)"),
    ],
)
def test_one_headline_for_all_ranks(step, words):
    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        return step, (put(torch.ones(12), mesh, Shard(0)),)

    (error,) = meshtrace.trace(program).errors
    assert error.ranks == (0, 1) and words in error.message.splitlines()[0]
