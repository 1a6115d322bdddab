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


def test_a_fault_in_the_evaluation_at_the_cut_is_the_jobs(tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 200, "save_steps": 200}
    arguments = "rare_trainers.py", "hf", json.dumps(settings | {"metric_for_best_model": "f1"})
    (error,) = meshtrace.trace(job_of(1, *arguments, cwd=tmp_path, until=12)).errors
    assert error.code == "rank-failed" and "eval_f1" in error.message


def test_a_save_by_the_clock_is_made(tmp_path):
    settings = json.dumps({"saving": {"train_time_interval": 3600}})
    trace = meshtrace.trace(
        job_of(1, "rare_trainers.py", "lightning", settings, cwd=tmp_path, until=12)
    )
    assert ("save", None) in {(e.what, e.step) for e in trace.met} and not trace.findings


def test_a_save_at_the_cut_follows_an_evaluation_if_the_real_ones_do(tmp_path):
    for eval_steps, evaluates in ((10, True), (9, False)):
        settings = {"eval_strategy": "steps", "eval_steps": eval_steps, "save_steps": 250}
        job = job_of(1, "rare_trainers.py", "hf", json.dumps(settings), cwd=tmp_path, until=12)
        met = {(each.what, each.step) for each in meshtrace.trace(job).met}
        assert ("save", None) in met and (("evaluation", None) in met) == evaluates
