"""The trainers of examples/jobs against gloo."""

import pytest

import meshtrace
from tests.builders import ROOT
from tests.real_runs import as_gloo_lists_it, job_of, on_gloo

pytestmark = pytest.mark.stacks


@pytest.mark.parametrize("name", ["hf_trainer.py", "accelerate_loop.py", "lightning_module.py"])
def test_each_rank_makes_the_calls_that_it_makes_on_gloo(name):
    job = (2, ROOT / "examples/jobs" / name)
    trace = meshtrace.trace(job_of(*job, steps=9))
    assert not trace.findings and as_gloo_lists_it(trace) == on_gloo({name: job})[name]
