"""The jobs of examples/stacks against real gloo ranks."""

import pytest

import meshtrace
from examples.stacks import stacks
from tests.builders import ROOT
from tests.real_runs import as_gloo_lists_it, job_of, on_gloo

pytestmark = pytest.mark.stacks


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_trl_makes_the_calls_that_it_makes_without_meshtrace(kind):
    job = (2, ROOT / "examples/stacks/trl_lora.py", kind)
    trace = meshtrace.trace(job_of(*job, steps=9, device="cpu"))
    assert not trace.findings and as_gloo_lists_it(trace) == on_gloo({kind: job})[kind]


@pytest.mark.parametrize(
    "name", ["zero1", "zero2_offload", "zero3", "trainer_zero3_offload", "megatron"]
)
def test_real_ranks_keep_the_golden_that_a_trace_has_written(cli, name, monkeypatch):
    monkeypatch.chdir(ROOT)
    result = cli("check", "--real", f"{stacks.__file__}::{name}")
    assert result.code == 0, result.out + result.err
