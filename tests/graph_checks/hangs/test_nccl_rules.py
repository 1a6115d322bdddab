"""The replay under NCCL's rules, against a simulation that takes one step at a time."""

import random
from itertools import pairwise

from msgspec.structs import replace

from meshtrace.graph_checks.hangs.agreement import check_agreement
from meshtrace.ir.finding import findings_of
from tests.builders import call, trace_of

WORLD = 3
WITH_PAIRS, LAZY = ("nccl", "nccl-eager-pairs"), ("nccl", "nccl-shared")


def verdict(by_rank, steps=None):
    """With `steps` the calls are those of a job, which has used no group before."""
    trace = trace_of(by_rank, {"tp": len(by_rank)})
    schedules = tuple(replace(each, steps=steps) for each in trace.schedules)
    return {f.code for f in findings_of(check_agreement(replace(trace, schedules=schedules)))}


def entries_of(calls):
    starts = [i for i, c in enumerate(calls) if c.batch != "joins"]
    return [range(a, b) for a, b in pairwise([*starts, len(calls)])]


def stream_of(c):
    return c.peer if c.peer is not None and c.batch is None and c.backend in WITH_PAIRS else "group"


def hangs(job, makes_its_group):
    """The size of each call is its name, which its partners share."""
    entries = {rank: entries_of(calls) for rank, calls in job.items()}
    name = {(r, i): (c.inputs or c.outputs)[0].shape for r in job for i, c in enumerate(job[r])}
    issued, done = dict.fromkeys(job, 0), set()

    def running(rank):
        heads = {}
        for entry in entries[rank][: issued[rank]]:
            if any((rank, i) not in done for i in entry):
                heads.setdefault(stream_of(job[rank][entry[0]]), entry)
        return {(rank, i) for entry in heads.values() for i in entry}

    def streams(rank):
        return {stream_of(job[rank][entry[0]]) for entry in entries[rank][: issued[rank]]}

    def is_blocked(rank):
        sent = entries[rank][: issued[rank]]
        count = sent[-1].stop if sent else 0
        awaited = (
            e for e in sent for i in e if min(i + 1 + job[rank][i].wait, len(job[rank])) <= count
        )
        is_making = makes_its_group and "group" in streams(rank)
        if is_making and any("group" not in streams(peer) for peer in job):
            return True
        return any((rank, i) not in done for e in awaited for i in e) or any(
            rank not in streams(peer) for peer in streams(rank) - {"group"}
        )

    while True:
        before = (dict(issued), len(done))
        for rank in job:
            issued[rank] += issued[rank] < len(entries[rank]) and not is_blocked(rank)
        live = set().union(*map(running, job))
        done |= {a for a in live if all(b in live for b in name if name[b] == name[a])}
        if before == (issued, len(done)):
            return len(done) < len(name) or any(map(is_blocked, job))


def random_job(rng, backend):
    """Calls that match, in an order and in batches that may hang."""
    lanes = {rank: {} for rank in range(WORLD)}
    for size in range(1, rng.randint(2, 7)):
        a, b = rng.sample(range(WORLD), 2)
        batch = rng.choice([None, "starts"])
        ends = {a: ("send", b, batch), b: ("recv", a, batch)}
        if rng.random() < 0.2:
            ends = dict.fromkeys(range(WORLD), ("all_reduce", None, None))
        for rank, (kind, peer, batch) in ends.items():
            lane = (kind, peer, batch if backend in WITH_PAIRS else None)
            lanes[rank].setdefault(lane, []).append((size, kind, peer, batch))
    job = {}
    for rank, waiting in lanes.items():
        job[rank] = calls = []
        while heads := sorted(filter(None, waiting.values())):
            size, kind, peer, batch = (rng.choice(heads) if rng.random() < 0.5 else heads[0]).pop(0)
            joins = batch and calls and calls[-1].batch and rng.random() < 0.6
            manner = {"batch": "joins" if joins else batch, "wait": rng.choice([0, 1, 9, 9])}
            calls.append(
                call(kind, size=size, peer=peer, backend=backend, tag=rng.randrange(9), **manner)
            )
    return job


def test_against_a_simulation():
    rng, outcomes = random.Random(0), []
    for _ in range(1500):
        backend, steps = (
            rng.choice([*WITH_PAIRS, "nccl-shared", "nccl-eager"]),
            rng.choice([None, 1]),
        )
        job = random_job(rng, backend)
        outcomes.append(hangs(job, bool(steps) and backend in LAZY))
        assert verdict(job, steps) == ({"deadlock"} if outcomes[-1] else set()), job
    assert min(outcomes.count(True), outcomes.count(False)) > 200


def exchange(*batch):
    return {
        rank: [
            call(kind, peer=1 - rank, backend="nccl", wait=1, batch=place)
            for kind, place in zip(("recv", "send"), batch, strict=True)
        ]
        for rank in (0, 1)
    }


def test_only_a_batch_lets_both_ranks_receive_first():
    assert verdict(exchange("starts", "joins")) == set()
    assert verdict(exchange("starts", "starts")) == verdict(exchange(None, None)) == {"deadlock"}


def test_a_batched_send_does_not_meet_a_lone_recv():
    def job(backend):
        send = call("send", peer=1, batch="starts", backend=backend)
        return {0: [send], 1: [call("recv", peer=0, backend=backend)]}

    assert verdict(job("nccl")) == verdict(job("nccl-eager-pairs")) == {"rank-mismatch"}
    assert (
        verdict(job("gloo")) == verdict(job("nccl-eager")) == verdict(job("nccl-shared")) == set()
    )
