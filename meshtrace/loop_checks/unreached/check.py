"""Puts together what the ranks know of the evaluations and saves that were skipped."""

from collections.abc import Collection, Sequence, Set
from typing import NamedTuple

import msgspec

from meshtrace.ir import Trace
from meshtrace.ir.traces import Unreached
from meshtrace.tracing.results import Run


class Skipped(NamedTuple):
    unreached: Unreached
    #: The lines of its calls, and the functions of the user's that these call.
    lines: Sequence[str]
    functions: Sequence[str]


class Skips(NamedTuple):
    """One rank's report."""

    skipped: Sequence[Skipped]
    #: "evaluation" or "save", with each line and each function that was running during one.
    seen: Set[tuple[str, str]]
    #: The tests that wait for a count, with each function that this rank would call behind them.
    called: Set[tuple[str, str]]


def with_unreached(trace: Trace, run: Run) -> Trace:
    ranks = run.reports(Skips).values()
    found = dict[tuple[str, str], Unreached]()
    for each in (each for own in ranks for each in own.skipped if not _has_run(each, ranks)):
        found.setdefault((each.unreached.what, each.unreached.source), each.unreached)
    return msgspec.structs.replace(trace, unreached=tuple(found.values()))


def _has_run(skipped: Skipped, ranks: Collection[Skips]) -> bool:
    """A call of the same function from elsewhere counts, unless only some ranks call it here."""
    what, source = skipped.unreached.what, skipped.unreached.source
    of_all = (e for e in skipped.functions if all((source, e) in own.called for own in ranks))
    return any((what, each) in own.seen for each in (*skipped.lines, *of_all) for own in ranks)
