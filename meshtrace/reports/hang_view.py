"""The ranks of a hang side by side: what each did last, where it waits, and what would follow."""

from collections.abc import Sequence
from typing import NamedTuple

from meshtrace.ir import Collective, Finding, Trace
from meshtrace.ir.finding import Stuck

_BEFORE, _AFTER, _MAX_COLUMNS = 4, 2, 4


class Column(NamedTuple):
    ranks: tuple[int, ...]
    #: It is filled up with None at its start, so that the calls which wait stand in one row.
    before: Sequence[Collective | None]
    call: Collective | None
    after: Sequence[Collective]


def columns_of(finding: Finding, trace: Trace) -> list[Column]:
    return [_column(each, trace) for each in finding.stuck[:_MAX_COLUMNS]]


def _column(stuck: Stuck, trace: Trace) -> Column:
    """A hang in a later step has no neighbours, since the trace holds only the first steps."""
    own = (each.collectives for each in trace.schedules if set(stuck.ranks) & set(each.ranks))
    calls, at = next(own, ()), 0
    if stuck.call is None:
        steps = max((each.steps or 1 for each in trace.schedules), default=1)
        calls = () if trace.reached and trace.reached.step > steps else calls
        at = len(calls)
    elif stuck.call in calls:
        at = calls.index(stuck.call)
    else:
        calls = ()
    before = [*[None] * _BEFORE, *calls[:at][-_BEFORE:]][-_BEFORE:]
    return Column(stuck.ranks, before, stuck.call, calls[at + 1 : at + 1 + _AFTER])
