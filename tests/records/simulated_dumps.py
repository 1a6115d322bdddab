"""Dumps in NCCL's form, from a simulation of a job with one GPU stream a rank."""

import json
import pickle

NAMES = ["all_reduce", "_all_gather_base", "_reduce_scatter_base"]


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


def completed(schedules, groups):
    """How many calls each rank gets through. One ends when all members stand at it."""
    done = dict.fromkeys(schedules, 0)

    def at(rank):
        return next(iter(schedules[rank][done[rank] :]), None)

    while ready := [n for n in done if at(n) and all(at(m) == at(n) for m in groups[at(n)[0]])]:
        for rank in ready:
            done[rank] += 1
    return done


def dump_of(rank, schedule, done, groups, keep=None, frames=()):
    own = [name for name, ranks in groups.items() if rank in ranks]
    about = dict.fromkeys(own, "undefined") | {"0": "default_pg"}
    issued, finished, entries = dict.fromkeys(own, 0), dict.fromkeys(own, 0), []
    for place, (group, name, size) in enumerate(schedule):
        issued[group] += 1
        finished[group] += place < done
        entries.append(
            {
                "record_id": place,
                "pg_id": own.index(group),
                "process_group": (group, about[group]),
                "profiling_name": f"nccl:{name}",
                "collective_seq_id": issued[group],
                "p2p_seq_id": 0,
                "op_id": issued[group],
                "time_created_ns": place,
                "input_sizes": [[size]],
                "output_sizes": [[size]],
                "input_dtypes": ["Float"],
                "output_dtypes": ["Float"],
                "state": "completed" if place < done else "scheduled",
                "retired": place < done,
                "timeout_ms": 600_000,
                "is_p2p": False,
                "frames": list(frames),
            }
        )
    return {
        "version": "2.10",
        "pg_config": {n: {"name": n, "desc": about[n], "ranks": str(groups[n])} for n in own},
        "pg_status": {
            str(number): {
                "last_enqueued_collective": issued[name] or -1,
                "last_completed_collective": finished[name] or -1,
            }
            for number, name in enumerate(own)
        },
        "entries": entries[-(keep or len(entries)) :],
    }


def write_dumps(folder, schedules, groups, *, as_json=False, keep=None):
    folder.mkdir()
    for rank, done in completed(schedules, groups).items():
        dump = dump_of(rank, schedules[rank], done, groups, keep)
        data = json.dumps(dump).encode() if as_json else pickle.dumps(dump)
        (folder / f"nccl_trace_rank_{rank}").write_bytes(data)
    return folder
