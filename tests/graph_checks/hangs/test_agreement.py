import random

import pytest

from meshtrace.graph_checks.hangs import agreement
from meshtrace.ir import Schedule, TensorType
from meshtrace.ir.finding import findings_of
from tests.builders import call, trace_of

SQUARE = {"dp": 2, "tp": 2}
MEMBERS = {
    "tp": lambda r: (r & 2, r | 1),
    "dp": lambda r: (r & 1, r | 2),
    "dp+tp": lambda r: (0, 1, 2, 3),
}


def check_agreement(trace):
    return findings_of(agreement.check_agreement(trace))


def verdict(by_rank, mesh=SQUARE, **fields):
    return {finding.code for finding in check_agreement(trace_of(by_rank, mesh, **fields))}


def brute_force(by_rank):
    """Try every interleaving of starts and waits."""

    def partners(rank, index):
        """The calls that must start for this one to end; None for one that does not exist."""
        own = by_rank[rank][index]
        members = MEMBERS["+".join(own.axes)](rank)

        def lane(who, kind, peer):
            return [
                i
                for i, c in enumerate(by_rank[who])
                if (c.axes, c.peer) == (own.axes, peer) and (peer is None or c.kind == kind)
            ]

        number = lane(rank, own.kind, own.peer).index(index)
        if own.peer is None:
            lanes = {member: lane(member, None, None) for member in members}
        else:
            other = "recv" if own.kind == "send" else "send"
            lanes = {members[own.peer]: lane(members[own.peer], other, members.index(rank))}
        return [
            (who, found[number] if number < len(found) else None) for who, found in lanes.items()
        ]

    def essence(c):
        return (c.kind if c.peer is None else "p2p", c.reduce, c.inputs or c.outputs)

    needs = {(r, i): partners(r, i) for r in by_rank for i in range(len(by_rank[r]))}
    for (rank, index), others in needs.items():
        if any(
            i is None or essence(by_rank[w][i]) != essence(by_rank[rank][index]) for w, i in others
        ):
            return {"rank-mismatch"}

    def is_free(state, rank):
        return all(
            state[who] > i
            for index, c in enumerate(by_rank[rank][: state[rank]])
            if c.wait is not None and min(index + 1 + c.wait, len(by_rank[rank])) <= state[rank]
            for who, i in needs[rank, index]
        )

    seen, pending = set(), [(0, 0, 0, 0)]
    while pending:
        state = pending.pop()
        if state not in seen:
            seen.add(state)
            free = [rank for rank in range(4) if is_free(state, rank)]
            moves = [rank for rank in free if state[rank] < len(by_rank[rank])]
            if not moves and len(free) < 4:
                return {"deadlock"}
            pending += [tuple(n + (r == rank) for r, n in enumerate(state)) for rank in moves]
    return set()


def random_job(rng):
    """A right job, then a few slips."""
    by_rank = {rank: [] for rank in range(4)}
    for _ in range(rng.randint(1, 5)):
        axis = rng.choice(list(MEMBERS))
        members = MEMBERS[axis](rng.randrange(4))
        if rng.random() < 0.4:
            a, b = rng.sample(range(len(members)), 2)
            ends = {members[a]: ("send", b), members[b]: ("recv", a)}
        else:
            ends = dict.fromkeys(members, ("all_reduce", None))
        for rank, (kind, peer) in ends.items():
            by_rank[rank].append(
                call(kind, axis, peer=peer, wait=rng.choice([0, 0, 0, 1, 2, None]))
            )
    for _ in range(rng.randint(0, 3)):
        calls, slip = by_rank[rng.randrange(4)], rng.random()
        if slip < 0.85:
            rng.shuffle(calls)
        elif calls and slip < 0.92:
            calls.pop(rng.randrange(len(calls)))
        elif calls:
            calls[0] = call(calls[0].kind, "+".join(calls[0].axes), size=3, peer=calls[0].peer)
    return by_rank


def test_against_every_interleaving():
    rng, outcomes = random.Random(0), []
    for _ in range(1500):
        job = random_job(rng)
        outcomes.append(brute_force(job))
        assert verdict(job) == outcomes[-1], job
    assert all(outcomes.count(each) > 100 for each in (set(), {"deadlock"}, {"rank-mismatch"}))


def rows(sent, received):
    tensors = [(TensorType("float32", (sum(side), 2)),) for side in (sent, received)]
    return call("all_to_all", inputs=tensors[0], outputs=tensors[1], splits=(sent, received))


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (call(), call("all_gather"), "differ in kind"),
        (call(), call(size=2), "differ in size"),
        (call(), call(inputs=(TensorType("int32", (1024,)),)), "differ in dtype"),
        (call(), call(reduce="max"), "differ in reduction"),
        (call("broadcast", root=0), call("broadcast", root=1), "differ in root"),
        (
            rows((1, 2), (1, 3)),
            rows((3, 1), (1, 1)),
            "rank 0 sends 4 elements to rank 1, which expects 2",
        ),
        (rows((1, 2), (1, 2)), rows((1, 2), (1, 2)), "differ in splits"),
        (call(), call(channel=1), "no matching call"),
        (call("send", peer=1), call("recv", peer=0, tag=1), "no matching call"),
        (call("send", peer=1), call("recv", peer=0, size=2), "differ in size"),
    ],
)
def test_each_kind_of_mismatch(first, second, words):
    findings = check_agreement(trace_of({0: [call(), first], 1: [call(), second]}, {"tp": 2}))
    assert findings[0].code == "rank-mismatch" and words in findings[0].message


def test_ranks_that_rightly_differ():
    pair = {"tp": 2}
    assert not verdict({0: [rows((1, 2), (1, 3))], 1: [rows((3, 0), (2, 0))]}, pair)
    assert not verdict({0: [call("send", peer=1)], 1: [call("recv")]}, pair)
    assert not verdict({0: [call()], 1: [call()], 2: [call(size=1)] * 2, 3: [call(size=1)] * 2})
    assert not verdict({0: [call("send", "dp", peer=1)], 3: [call("recv", "dp", peer=0)]})
    by_column = {0: [call()], 2: [call()], 1: [], 3: []}
    assert verdict(by_column) and not verdict(by_column, mesh_ranks=(0, 2, 1, 3))


def test_a_rank_that_is_still_running_is_not_missing():
    import msgspec

    schedules = (Schedule((0,), (call(),), False), Schedule((1,), (), False))
    assert not check_agreement(
        msgspec.structs.replace(trace_of([], {"tp": 2}), schedules=schedules)
    )


def test_parallel_groups_that_fail_alike_are_one_finding():
    job = {rank: [call(reduce="max" if rank % 2 else "sum", source="m.py:3")] for rank in range(4)}
    (finding,) = check_agreement(trace_of(job, SQUARE))
    assert finding.message.splitlines() == [
        "ranks differ in reduction at call 1 over tp",
        "  ranks 0,2  forward all_reduce(sum) tp  f32[1024] -> f32[1024]",
        "             m.py:3",
        "  ranks 1,3  forward all_reduce(max) tp  f32[1024] -> f32[1024]",
        "             m.py:3",
    ]
