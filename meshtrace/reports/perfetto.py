"""Estimates as Chrome's trace events, which Perfetto opens: a process for each kind of rank."""

import itertools
import json
from collections.abc import Iterator, Sequence

from meshtrace.ir import Trace
from meshtrace.ir.estimates import RankEstimate
from meshtrace.ir.words import format_mesh, name_ranks


def perfetto_text(traces: Sequence[Trace]) -> str:
    numbers, events = itertools.count(1), list[dict[str, object]]()
    for trace in traces:
        for kind in trace.estimate.ranks if trace.estimate else ():
            assert trace.estimate is not None
            name = f"{trace.program} {format_mesh(trace.mesh)}, {name_ranks(kind.ranks)} (estimate)"
            events += _events(kind, name, trace.estimate.step_seconds, numbers)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"


def _events(
    kind: RankEstimate, name: str, seconds: float, numbers: Iterator[int]
) -> Iterator[dict[str, object]]:
    pid = next(numbers)
    streams = dict.fromkeys(("compute", *(span.stream for span in kind.spans)))
    threads = {stream: next(numbers) for stream in streams}
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    for stream, tid in threads.items():
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": stream}}
    for span in kind.spans:
        # Perfetto drops a slice that reaches into the next, as rounding could make it do.
        start, end = round(span.start * 1e9), round(span.end * 1e9)
        yield {
            "ph": "X",
            "name": span.name,
            "cat": span.phase,
            "pid": pid,
            "tid": threads[span.stream],
            "ts": start / 1e3,
            "dur": max(end - start - 2, 0) / 1e3,
            "args": {"source": span.source or ""},
        }
    for index, size in enumerate(kind.memory):
        time = round(index * seconds / len(kind.memory) * 1e6, 3)
        yield {"ph": "C", "name": "live memory", "pid": pid, "ts": time, "args": {"bytes": size}}
