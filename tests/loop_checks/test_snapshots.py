"""Trials run side by side, each from its snapshot, and a lost one costs no other its reply."""

import os
import time

import pytest

from meshtrace.loop_checks.branches.snapshots import Resumed, Snapshot, Trial, run_trials


def snapshot_that(action):
    try:
        return Snapshot()
    except Resumed as resumed:
        try:
            resumed.reply(action(resumed.order))
        finally:
            os._exit(1)


@pytest.mark.parametrize("at_once", [1, 3])
def test_replies_keep_the_order_of_their_trials(at_once):
    seen = []

    def act(order):
        if order == "dies":
            os._exit(1)
        time.sleep({"hangs": 600, "slow": 0.2}.get(order, 0))
        seen.append(order)
        return seen

    snapshot = snapshot_that(act)
    seen.append("after the snapshot")
    orders = {"slow": 60, "dies": 60, "hangs": 0.1, "quick": 60}
    replies = run_trials([Trial(snapshot, *each) for each in orders.items()], at_once)
    snapshot.close()
    assert replies == [["slow"], None, None, ["quick"]]


@pytest.mark.parametrize(("at_once", "first"), [(1, None), (2, "met")])
def test_only_so_many_run_at_once(tmp_path, at_once, first):
    def meet(order):
        (tmp_path / order).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        return "met"

    snapshot = snapshot_that(meet)
    trials = [Trial(snapshot, "a", 60 if first else 1), Trial(snapshot, "b", 60)]
    assert run_trials(trials, at_once) == [first, "met"]
    snapshot.close()
