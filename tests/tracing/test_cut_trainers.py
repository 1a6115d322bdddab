"""A trainer whose loop is cut short still evaluates and saves, if the whole job does."""

import json

import pytest

import meshtrace
from tests.real_runs import job_of

pytestmark = pytest.mark.stacks

#: An epoch has 50 batches, and the job 300.
SETTINGS = [
    ("lightning", {}),
    ("lightning", {"check_val_every_n_epoch": 4, "saving": {"every_n_train_steps": 250}}),
    ("lightning", {"check_val_every_n_epoch": 9, "saving": {"every_n_train_steps": 900}}),
    ("hf", {"eval_strategy": "steps", "eval_steps": 200, "save_steps": 250}),
]
MORE = [
    ("lightning", {"min_epochs": 3, "accumulate_grad_batches": 2, "streams": True}),
    ("lightning", {"val_check_interval": 10}),
    ("lightning", {"val_check_interval": 200, "check_val_every_n_epoch": None}),
    ("lightning", {"saving": {"every_n_epochs": 4}}),
    ("lightning", {"val_check_interval": 40, "max_steps": 30, "saving": {"every_n_epochs": 4}}),
    ("hf", {"eval_strategy": "epoch", "save_strategy": "no"}),
    ("hf", {}),
]


@pytest.mark.parametrize(
    ("stack", "settings"), SETTINGS + [pytest.param(*e, marks=pytest.mark.extra) for e in MORE]
)
def test_it_meets_what_the_whole_job_meets(tmp_path, stack, settings):
    arguments = "rare_trainers.py", stack, json.dumps(settings)
    whole, cut = (meshtrace.trace(job_of(1, *arguments, cwd=tmp_path, until=n)) for n in (999, 12))
    kinds = [{each.what for each in trace.met if each.step != 0} for trace in (whole, cut)]
    assert (kinds[1], cut.findings, cut.reached.ended) == (kinds[0], (), True)
    assert {each for each in cut.met if each.step} <= set(whole.met)
