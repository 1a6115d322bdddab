"""Blame on random jobs with batches, uneven gathers and coalesced calls, on both NCCL backends."""

import random

import msgspec
import pytest

from meshtrace.records.flight.dumps import Dump
from meshtrace.records.flight.groups import groups_of
from meshtrace.records.flight.mismatches import find_disagreements
from meshtrace.records.flight.summaries import summarise
from meshtrace.records.flight.waits import find_hang
from tests.records.simulated_dumps import NAMES, completed, dump_of, grid

BACKENDS = ["nccl", "nccl2"]


def random_job(draw, groups, batches=5):
    """Schedules that are cut from one order of all calls, and so cannot hang by themselves."""
    schedules = {rank: [] for rank in groups["0"]}
    for _ in range(60):
        group, members = draw.choice(list(groups.items()))
        sizes = tuple(draw.sample(range(1, 20), len(members)))
        name = draw.choice(
            [*NAMES, "all_gather", "coalesced", "split", *["batch"] * batches, "transfer"]
        )
        if name not in ("batch", "transfer"):
            sent = sizes if name == "all_gather" else sizes[:2] if name == "coalesced" else sizes[0]
            for rank in members:
                schedules[rank].append((group, name, sent))
            continue
        ring = list(zip(members, [*members[1:], members[0]], strict=True))
        pairs = [draw.sample(members, 2) for _ in range(1 if name == "transfer" else 3)]
        pairs = draw.choice([pairs, ring, ring[:-1]]) if name == "batch" else pairs
        for rank, schedule in schedules.items():
            sent = [("send", b) for a, b in pairs if a == rank]
            sent += [("recv", a) for a, b in pairs if b == rank]
            if sent and name == "batch" and schedule and schedule[-1][:2] == (group, name):
                # As in 1F1B, a rank's batch may meet two of its peer's.
                sent += schedule.pop()[2] if draw.random() < 0.5 else []
            if sent:
                schedule.append((group, name, draw.sample(sent, len(sent))))
    return {rank: [*each, ("0", "all_reduce", 1)] for rank, each in schedules.items()}


def verdict(schedules, groups, draw, lost=(), **options):
    """Return the mismatches and the culprits. Each CPU runs ahead of its GPU by some calls."""
    dumps = {
        rank: dump_of(rank, issued(schedules[rank], done, draw), done, groups, **options)
        for rank, done in completed(schedules, groups).items()
        if rank not in lost
    }
    summaries = {rank: summarise(msgspec.convert(each, Dump)) for rank, each in dumps.items()}
    known = groups_of(summaries, len(schedules))
    hang = find_hang(summaries, known)
    return find_disagreements(summaries, known), dict(hang.culprits) if hang else None


def issued(schedule, done, draw):
    return schedule[: done + 1 + draw.choice([0, 0, 1, 3, 8])]


def stalled_job(seed, batches=5):
    draw = random.Random(seed)
    groups = grid(draw.randint(2, 3), draw.randint(2, 3))
    schedules, culprit = random_job(draw, groups, batches), draw.choice(groups["0"])
    del schedules[culprit][draw.randrange(len(schedules[culprit])) :]
    # A split blocks the CPU, and leaves no entry that could show who waits in it.
    done = completed(schedules, groups)
    for rank, each in schedules.items():
        each[done[rank] :] = [call for call in each[done[rank] :] if call[1] != "split"]
    return schedules, groups, draw, culprit


@pytest.mark.parametrize("keep", [None, 40])
@pytest.mark.parametrize("backend", BACKENDS)
def test_only_the_rank_that_stalled_is_blamed(backend, keep):
    for seed in range(60):
        *job, culprit = stalled_job(seed)
        assert verdict(*job, backend=backend, keep=keep) == ([], {culprit: "idle"}), seed


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stalled_rank_that_wrote_no_dump_is_blamed(backend):
    for seed in range(60):
        *job, culprit = stalled_job(seed)
        assert verdict(*job, [culprit], backend=backend) == ([], {culprit: "silent"}), seed


@pytest.mark.parametrize("backend", BACKENDS)
def test_dumps_of_unfinished_calls_alone_are_enough_without_batches(backend):
    for seed in range(20):
        *job, culprit = stalled_job(seed, batches=0)
        assert verdict(*job, backend=backend, keep="unfinished") == ([], {culprit: "idle"}), seed


@pytest.mark.parametrize("keep", [None, 40])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_ring_of_batches_with_one_collective_a_step(backend, keep):
    draw, groups = random.Random(0), {"0": list(range(6))}
    for _ in range(20):
        schedules = {}
        for rank in groups["0"]:
            batch = ("0", "batch", [("recv", (rank - 1) % 6), ("send", (rank + 1) % 6)])
            schedules[rank] = [*[batch] * 4, ("0", "all_reduce", 1)] * 12
        culprit = draw.randrange(6)
        del schedules[culprit][draw.randrange(30, 55) :]
        found = verdict(schedules, groups, draw, backend=backend, keep=keep)
        assert found == ([], {culprit: "idle"})


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_batch_and_a_collective_in_another_order_are_a_deadlock(backend):
    reduce = ("0", "all_reduce", 1)
    schedules = {0: [("0", "batch", [("recv", 1)])], 1: [reduce], 2: [reduce]}
    _, culprits = verdict(schedules, {"0": [0, 1, 2]}, random.Random(0), backend=backend)
    assert set(culprits.values()) == {"circle"}


@pytest.mark.parametrize("keep", [None, 7, 30])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_job_that_ran_to_its_end_is_quiet(backend, keep):
    for seed in range(20):
        draw, groups = random.Random(seed), grid(2, 3)
        job = random_job(draw, groups)
        assert verdict(job, groups, draw, backend=backend, keep=keep) == ([], None), seed


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rank_that_gathers_other_sizes_is_still_a_mismatch(backend):
    schedules = {n: [("0", "all_gather", (2, 1, 3) if n == 1 else (1, 2, 3))] for n in range(3)}
    (found,), _ = verdict(schedules, {"0": [0, 1, 2]}, random.Random(0), backend=backend)
    assert found.culprits == [1]
