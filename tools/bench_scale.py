"""How reading, diffing, rank agreement and merging grow with the input. It needs no torch."""

import random
import tempfile
import time
import timeit
from pathlib import Path

import msgspec
from sizes import is_tiny

from meshtrace.graph_checks.goldens.diff import compare
from meshtrace.graph_checks.goldens.golden_format import Golden, parse_golden
from meshtrace.graph_checks.hangs.agreement import check_agreement
from meshtrace.ir import Collective, TensorType, Trace
from meshtrace.ir.journal import Journal, JournalEntry
from meshtrace.ir.trace_json import read_traces, write_traces
from meshtrace.ir.traces import merge_schedules
from meshtrace.records.headers import RECORD_FORMAT, Header
from meshtrace.records.merging import merge_records


def calls(count, salt=0):
    """Irregular, so that little folds; ranks differ in their source lines."""
    rng = random.Random(0)
    sizes = ((TensorType("float32", (rng.randrange(1, 50),)),) for _ in range(count))
    return tuple(
        Collective(
            kind="all_gather",
            axes=(rng.choice(["dp", "tp"]),),
            inputs=size,
            outputs=size,
            source=f"m.py:{salt}",
        )
        for size in sizes
    )


def trace_of(by_rank):
    schedules = merge_schedules(by_rank)
    return Trace(
        program="p", mesh={"dp": 2, "tp": 2}, traced_ranks=tuple(by_rank), schedules=schedules
    )


def seconds(action, *args):
    """The least of three, since a first run's warm-up would flatter the growth."""
    return min(timeit.repeat(lambda: action(*args), "gc.enable()", time.process_time, 3, 1))


def measure(count, folder):
    base = calls(count)
    edited = tuple(call for index, call in enumerate(base) if index % 100)
    old, new = (Golden.of(trace_of({0: each})) for each in (base, edited))
    write_traces([trace_of({0: base})], folder / "t.json")
    world = 1024 * count // 100_000
    for rank in range(world):
        mesh = {"dp": world // 2, "tp": 2}
        header = Header(
            format=RECORD_FORMAT,
            rank=rank,
            program="p",
            origin="p",
            torch="",
            mesh=mesh,
            mesh_ranks=None,
            run="",
        )
        with (folder / f"rank-{rank}.jsonl").open("wb") as file:
            file.write(msgspec.json.encode(header) + b"\n")
            journal = Journal(file.write)
            for entry in (
                *(JournalEntry(call=call) for call in calls(424, rank % 16)),
                JournalEntry(finished=True),
            ):
                journal.add(entry)
    return {
        "write a golden": seconds(old.text),
        "read a golden": seconds(parse_golden, old.text()),
        "read a trace": seconds(read_traces, folder / "t.json"),
        "diff, 1% removed": seconds(compare, old, new),
        "agreement of 4 ranks": seconds(
            check_agreement, trace_of({r: calls(count, r) for r in range(4)})
        ),
        "merge and check, 102 and 1,024 ranks": seconds(
            lambda: check_agreement(merge_records(folder)[0])
        ),
    }


with tempfile.TemporaryDirectory() as name:
    count = 200 if is_tiny(__doc__) else 10_000
    small, large = measure(count, Path(name)), measure(10 * count, Path(name))
for times in (small, large):
    parts = ("read a trace", "read a golden", "diff, 1% removed", "agreement of 4 ranks")
    times["read, diffed and checked"] = sum(times[part] for part in parts)
for name in small:
    growth = large[name] / small[name]
    print(f"{name:<38}{small[name]:5.2f} s {large[name]:6.2f} s  times {growth:.1f}")
