"""Dumps in the form of torch's two NCCL backends, from a simulation with one GPU stream a rank.

A schedule holds a group, a name and what is sent, for each call:

- a collective, and its size;
- `all_gather`, and the size of each member;
- `coalesced`, and the sizes of the broadcasts in one coalescing manager;
- `batch` or `transfer`, and a kind and a peer for each transfer;
- `split`, for `split_group`.
"""

import json
import pickle
from collections import Counter

NAMES = ["all_reduce", "_all_gather_base", "_reduce_scatter_base"]
TRANSFERS = ("batch", "transfer")


def grid(rows, columns):
    """The groups of a 2-D mesh by their names, the world first."""
    world = range(rows * columns)
    groups = [world, *(world[n * columns :][:columns] for n in range(rows))]
    groups += [world[n::columns] for n in range(columns)]
    return {str(number): list(ranks) for number, ranks in enumerate(groups)}


def schedule_of(rank, groups, calls):
    """`calls` has an axis, a name and a size for each. The axes are the world, rows and columns."""
    own = [name for name, ranks in groups.items() if rank in ranks]
    return [(own[axis], name, size) for axis, name, size in calls]


def _meetings(rank, schedule, groups):
    """For each call, what it takes part in. Each of these starts with the ranks that must come."""
    counts = Counter()
    for group, name, sent in schedule:
        keys = [(tuple(groups[group]), group)]
        if name in TRANSFERS:
            keys = [
                ((rank, peer) if kind == "send" else (peer, rank), group, 0) for kind, peer in sent
            ]
        meetings = set()
        for key in keys:
            counts[key] += 1
            meetings.add((*key, counts[key], None if name in TRANSFERS else (name, sent)))
        yield meetings


def completed(schedules, groups):
    """How many calls each rank gets through. One ends when all that it meets have stood at it."""
    left = {rank: list(_meetings(rank, each, groups)) for rank, each in schedules.items()}
    while True:
        heads = {rank: each[0] if each else set() for rank, each in left.items()}
        met = {
            each
            for head in heads.values()
            for each in head
            if all(each in heads[n] for n in each[0])
        }
        if not met:
            return {rank: len(schedules[rank]) - len(each) for rank, each in left.items()}
        for rank, head in heads.items():
            head -= met
            if left[rank] and not head:
                del left[rank][0]


def _entries(rank, members, name, sent, backend):
    """The name and the two sides of each entry that a call leaves, but for a batch's end."""
    own = members.index(rank)
    if name in TRANSFERS:
        arrows = {"send": "->", "recv": "<-"}
        return [(f"{kind} {own}{arrows[kind]}{members.index(n)}", [8], [8]) for kind, n in sent]
    if name == "coalesced":
        return [("broadcast", [size], [size]) for size in sent]
    if name == "all_gather" and backend == "nccl":
        return [("_broadcast_oop", [size], [size]) for size in sent]
    if name == "all_gather":
        return [(name, [sent[own]], sent)]
    return [] if name == "split" else [(name, [sent], [sent])]


def dump_of(rank, schedule, done, groups, keep=None, backend="nccl"):
    """`keep` is the size of the recorder, or "unfinished" for a dump of those calls alone."""
    own = [name for name, ranks in groups.items() if rank in ranks]
    about = dict.fromkeys(own, "undefined") | {"0": "default_pg"}
    counts, ops, entries = Counter(), Counter(), []
    status = {
        name: {"last_enqueued_collective": -1, "last_completed_collective": -1} for name in own
    }
    for place, (group, name, sent) in enumerate(schedule):
        made, is_p2p = _entries(rank, groups[group], name, sent, backend), name in TRANSFERS
        states = [place < done] * len(made)
        if backend == "nccl" and name in ("batch", "coalesced", "all_gather"):
            made, states = [*made, ("coalesced", [], [])], [False] * len(made) + [place < done]
        elif (
            name == "batch"
        ):  # Each transfer returns a Work that is done, and the batch has no hook.
            states = [True] * len(made)
        ops[group] += len(made) or 1
        for index, ((title, inputs, outputs), is_done) in enumerate(zip(made, states, strict=True)):
            counts[group, is_p2p] += backend == "nccl2" or index == 0
            entries.append(
                {
                    "record_id": len(entries),
                    "pg_id": own.index(group),
                    "process_group": (group, about[group]),
                    "profiling_name": f"{backend}:{title}",
                    "collective_seq_id": counts[group, False],
                    "p2p_seq_id": counts[group, True],
                    "input_sizes": [[size] for size in inputs],
                    "output_sizes": [[size] for size in outputs],
                    "input_dtypes": ["Float"] * len(inputs),
                    "output_dtypes": ["Float"] * len(outputs),
                    "state": "completed" if is_done else "scheduled",
                    "retired": is_done,
                    "is_p2p": is_p2p,
                    "frames": [],
                }
            )
        if made or backend == "nccl2":
            count = ops[group] if backend == "nccl2" else counts[group, is_p2p]
            status[group]["last_enqueued_collective"] = count
            if place < done:
                status[group]["last_completed_collective"] = count
    if keep == "unfinished":
        entries = [each for each in entries if not each["retired"]]
    elif keep:
        entries = entries[-keep:]
    return {
        "version": "2.10",
        "pg_config": {n: {"name": n, "desc": about[n], "ranks": str(groups[n])} for n in own},
        "pg_status": {str(number): status[name] for number, name in enumerate(own)},
        "entries": entries,
    }


def write_dumps(folder, schedules, groups, *, as_json=False, **options):
    folder.mkdir()
    for rank, done in completed(schedules, groups).items():
        dump = dump_of(rank, schedules[rank], done, groups, **options)
        data = json.dumps(dump).encode() if as_json else pickle.dumps(dump)
        (folder / f"nccl_trace_rank_{rank}").write_bytes(data)
    return folder
