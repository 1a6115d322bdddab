"""`merge` on the dumps of simulated NCCL jobs, whose culprits are known."""

import json
import os
import pickle
import random

import msgspec
import pytest

from meshtrace.records.flight.dumps import Dump
from meshtrace.records.flight.groups import groups_of
from meshtrace.records.flight.summaries import summarise
from meshtrace.records.flight.waits import find_hang
from tests.records.simulated_dumps import NAMES, completed, dump_of, grid, schedule_of, write_dumps

GROUPS = grid(2, 4)
CALLS = [(1, "_all_gather_base", 8), (2, "all_reduce", 4), (0, "all_reduce", 1)] * 4


def healthy(groups=GROUPS, calls=CALLS):
    return {rank: schedule_of(rank, groups, calls) for rank in groups["0"]}


@pytest.fixture
def merged(cli, tmp_path):
    def merge(folder):
        (tmp_path / "merged.json").unlink(missing_ok=True)
        result = cli("merge", folder, "-o", "merged.json")
        findings = json.loads((tmp_path / "merged.json").read_text())["findings"]
        assert result.code == any(each["severity"] == "error" for each in findings)
        return {each["code"]: each for each in findings}

    return merge


@pytest.fixture
def stuck(tmp_path):
    """Rank 5 has stopped in its own code."""
    schedules = healthy()
    del schedules[5][6:]
    return write_dumps(tmp_path / "dumps", schedules, GROUPS)


def test_a_job_that_did_not_hang_is_quiet(merged, tmp_path):
    assert merged(write_dumps(tmp_path / "dumps", healthy(), GROUPS)) == {}


def test_the_chain_of_waits_and_the_culprits_last_call_are_shown(merged, stuck):
    assert merged(stuck)["rank-timeout"]["message"].splitlines() == [
        "7 ranks wait for rank 5",
        "  rank 5 is in no call: it stopped in its own code, or left the others' path",
        "    last issued: all_reduce (call 2) over group 0 (default_pg)  f32[1] -> f32[1]",
        "  The chain of waits:",
        "    ranks 4,6,7 wait for rank 5 in all_gather (call 3) over group 2  f32[8] -> f32[8]",
        "    rank 1 waits for rank 5 in all_reduce (call 3) over group 4  f32[4] -> f32[4]",
        "    ranks 0,2,3 wait for ranks 4,6,7 in all_reduce (call 3) over group 3 and 2 more groups"
        "  f32[4] -> f32[4]",
    ]


@pytest.mark.parametrize("seed", range(16))
def test_exactly_the_ranks_that_were_stopped_or_changed_are_named(seed, merged, tmp_path):
    draw = random.Random(seed)
    groups = grid(draw.randint(3, 4), draw.randint(3, 4))
    calls = [(draw.randrange(3), draw.choice(NAMES), draw.randint(1, 9)) for _ in range(30)]
    schedules, at = healthy(groups, calls), draw.randint(10, 25)
    is_mismatch = seed % 3 == 0
    culprits = sorted(draw.sample(groups["0"], 1 if is_mismatch else draw.randint(1, 3)))
    for rank, schedule in schedules.items():
        # The CPU runs ahead of the GPU, by another number of calls on each rank.
        del schedule[at + draw.randint(4, 30) :]
        if rank in culprits:
            schedule[at:] = [(*schedule[at][:2], 99), *schedule[at + 1 :]] if is_mismatch else []
    keep = draw.choice([None, 21])
    found = merged(write_dumps(tmp_path / "dumps", schedules, groups, as_json=seed % 2, keep=keep))
    assert (found.pop("dump-wrapped", None) is None) == (keep is None)
    code = "rank-mismatch" if is_mismatch else "rank-timeout"
    assert {name: each["culprits"] for name, each in found.items()} == {code: culprits}


def test_a_rank_that_takes_two_groups_in_another_order_is_named(merged, tmp_path):
    groups, calls = grid(3, 3), [(1, "all_reduce", 1), (0, "all_reduce", 2)]
    schedules = healthy(groups, calls)
    schedules[4].reverse()
    assert merged(write_dumps(tmp_path / "dumps", schedules, groups))["deadlock"]["culprits"] == [4]


def test_missing_and_truncated_dumps_are_named_and_the_rest_is_read(merged, stuck):
    (stuck / "nccl_trace_rank_7").unlink()
    os.truncate(stuck / "nccl_trace_rank_2", 200)
    found = merged(stuck)
    assert found["rank-timeout"]["culprits"] == [5] and found["rank-failed"]["ranks"] == [2, 7]
    assert "nccl_trace_rank_2: cut short" in found["rank-failed"]["message"]


def test_a_rank_that_died_without_a_dump_is_the_culprit(merged, stuck):
    (stuck / "nccl_trace_rank_5").unlink()
    assert merged(stuck)["rank-timeout"]["culprits"] == [5]


def test_a_pickle_may_name_no_class(merged, stuck, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (stuck / "nccl_trace_rank_0").write_bytes(pickle.dumps({"version": MakesAFolder()}))
    assert "plain data only" in merged(stuck)["rank-failed"]["message"]
    assert not (tmp_path / "made").exists()


def test_the_dumps_of_two_runs_are_refused(cli, stuck):
    write_dumps(stuck / "earlier", healthy(), GROUPS)
    result = cli("merge", stuck, "-o", "merged.json")
    assert result.code == 2 and "are both of rank 0" in result.err


@pytest.mark.parametrize("seed", range(4))
def test_every_wait_is_explained(seed):
    """Ranks in any order of groups, of which any are lost."""
    draw = random.Random(seed)
    for number in range(50):
        schedules = {
            rank: schedule_of(rank, GROUPS, draw.sample(CALLS, draw.randint(1, 4)))
            for rank in GROUPS["0"]
        }
        done, kept = completed(schedules, GROUPS), draw.sample(GROUPS["0"], draw.randint(5, 8))
        dumps = {n: dump_of(n, schedules[n], done[n], GROUPS) for n in sorted(kept)}
        summaries = {n: summarise(msgspec.convert(each, Dump)) for n, each in dumps.items()}
        hang = find_hang(summaries, groups_of(summaries, 8))
        waiting = {rank for rank in kept if done[rank] < len(schedules[rank])}
        explained = {rank for layer in hang.chain for each in layer for rank in each.calls}
        assert hang.standing.keys() == waiting <= explained | hang.culprits.keys(), number
