"""``meshtrace diff``: two goldens, two saved traces, or one of each."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from meshtrace.api.targets import Target
from meshtrace.errors import UsageError
from meshtrace.graph_checks.budgets.policies import is_complete
from meshtrace.graph_checks.goldens.diff import compare
from meshtrace.graph_checks.goldens.golden_format import MAX_BYTES, Golden, parse_golden
from meshtrace.graph_checks.goldens.graph_goldens import (
    compare_graphs,
    is_graph_golden,
    read_graph_golden,
)
from meshtrace.graph_checks.goldens.problems import OnlyOnOneSide
from meshtrace.graph_checks.goldens.profiled import compare_with_profiles
from meshtrace.graph_checks.goldens.store import Slot
from meshtrace.ir import Schedule, Trace
from meshtrace.ir.files import read_text
from meshtrace.ir.finding import Problem, findings_of
from meshtrace.reports.results import EstimateChanged, NoDifference, Result, Traced

_Side = dict[str, tuple[Trace, Golden]]


def diff_files(old: str, new: str) -> Iterator[Result]:
    results = list(_differences(old, new))
    traces = [each for each in results if isinstance(each, Trace)]
    yield from (Traced(each, "findings") if isinstance(each, Trace) else each for each in results)
    if len(traces) == len(results) and not any(trace.errors for trace in traces):
        yield NoDifference()


def _differences(old: str, new: str) -> Iterator[Trace | EstimateChanged]:
    """Yield each program's new side with a finding for each difference, and any change of its
    estimate.
    """
    targets = [
        Target(Path(file), name or None)
        for file, _, name in (s.partition("::") for s in (old, new))
    ]
    texts = [None if target.is_saved else _golden_text(target.path) for target in targets]
    graphs = [text is not None and is_graph_golden(text) for text in texts]
    if all(graphs):
        before_graphs, after_graphs = (read_graph_golden(target.path) for target in targets)
        found = compare_graphs(before_graphs, after_graphs, "normalised")
        yield _as_trace(targets[1].path, Golden({}, ())).with_findings(findings_of(found))
        return
    if any(graphs):
        raise UsageError("a golden of graphs can only be compared with another one")

    before, after = map(_read, targets, texts)
    if len(before) == len(after) == 1:
        before = dict(zip(after, before.values(), strict=True))
    elif texts != [None, None]:
        # A golden is of one program, so the other programs of a trace are beside the point.
        if not (shared := before.keys() & after.keys()):
            raise UsageError("the trace has several programs; choose one with trace.json::name")
        before, after = ({name: side[name] for name in shared} for side in (before, after))
    for name in {**before, **after}:
        if name in before and name in after:
            yield after[name][0].with_findings(findings_of(_compared(before[name], after[name])))
            was, now = before[name][0].estimate, after[name][0].estimate
            if was and now and was != now:
                yield EstimateChanged(name, was, now)
        else:
            alone = OnlyOnOneSide(old if name in before else new)
            yield {**before, **after}[name][0].with_findings(findings_of([alone]))


def _compared(old: tuple[Trace, Golden], new: tuple[Trace, Golden]) -> Iterable[Problem]:
    for (real, _), (other, golden) in ((new, old), (old, new)):
        if real.from_profiles:
            return compare_with_profiles(golden, other.mesh_ranks, real, is_real_new=real is new[0])
    return compare(old[1], new[1])


def _golden_text(path: Path) -> str:
    if path.suffix == ".py":
        raise UsageError(
            f"diff takes goldens and saved traces. Save one: meshtrace trace {path} -o new.json"
        )
    return read_text(path, MAX_BYTES)


def _read(target: Target, text: str | None) -> _Side:
    if text is not None:
        golden = parse_golden(text, target.path)
        trace = _as_trace(target.path, golden)
        return {trace.program: (trace, golden)}
    side: _Side = {}
    for trace in target.saved():
        if not is_complete(trace):
            reasons = (finding.message.partition("\n")[0] for finding in trace.errors)
            reason = next(reasons, "a rank did not finish")
            raise UsageError(
                f"the trace of {trace.program} in {target.path} is incomplete: {reason}"
            )
        name = trace.program if trace.program not in side else f"{trace.origin}/{trace.program}"
        side[name] = (
            msgspec.structs.replace(trace, findings=(), graphs=None),
            Golden.of(trace, keep_ranks=True),
        )
    return side


def _as_trace(path: Path, golden: Golden) -> Trace:
    schedules = tuple(
        Schedule(s.ranks or (), s.collectives, steps=s.steps) for s in golden.sections
    )
    ranks = tuple(sorted(rank for schedule in schedules for rank in schedule.ranks))
    return Trace(
        program=Slot.owning(path).name, mesh=golden.mesh, traced_ranks=ranks, schedules=schedules
    )
