"""A failure leads with its cause, once, and torch's internals wait behind --verbose."""

import pytest

from tests.builders import ROOT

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
