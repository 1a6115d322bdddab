"""A dump's entries as collectives, with what a trace of the same job adds to them."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import cast

import msgspec

from meshtrace.ir import Collective, Schedule, Trace
from meshtrace.ir.collective import TensorType
from meshtrace.ir.layout import Layout
from meshtrace.ir.modules import common_module
from meshtrace.records.flight.dumps import (
    FramedDump,
    FramedEntry,
    Shapes,
    call_named,
    elements,
    read_dump,
)
from meshtrace.records.flight.groups import Group
from meshtrace.records.flight.summaries import SAME_SIZES

_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
#: So many of a group's calls on each side of one are held against the trace.
_CONTEXT = 32


@dataclass(frozen=True, slots=True)
class Sighting:
    """A call of a dump. Its ``step`` and ``phase`` mean something only as the flags say."""

    call: Collective | None
    #: As the dump names them.
    name: str
    group: Group
    number: int
    is_in_trace: bool = False
    step: int | None = None


class Calls:
    """It reads a dump again, and only if that is to be shown."""

    def __init__(
        self,
        paths: Mapping[int, Path],
        groups: Mapping[str, Group],
        world_size: int,
        trace: Trace | None,
    ) -> None:
        self._groups, self._world_size, self._trace = groups, world_size, trace
        self.entries = cache(
            lambda rank: cast(FramedDump, read_dump(paths[rank], FramedDump)).entries
        )

    def collective(self, entry: FramedEntry) -> Collective | None:
        (kind, peer), members = (
            call_named(entry.profiling_name),
            self._groups[entry.process_group[0]].members,
        )
        if kind is None or (peer or 0) >= len(members):
            return None
        is_world = len(members) == self._world_size
        return Collective(
            kind=kind,
            axes=("world",) * is_world,
            ranks=None if is_world else tuple(dict.fromkeys(members)),
            peer=peer,
            inputs=_tensors(entry.input_sizes, entry.input_dtypes),
            outputs=_tensors(entry.output_sizes, entry.output_dtypes),
            source=entry.source,
            backend="gloo" if entry.profiling_name.startswith("gloo") else "nccl",
        )

    def sighting(self, rank: int, place: int) -> Sighting:
        entry = self.entries(rank)[place]
        group, call = self._groups[entry.process_group[0]], self.collective(entry)
        seen = Sighting(call, entry.profiling_name, group, entry.collective_seq_id)
        if call is None or self._trace is None:
            return seen
        alike = (e for e in self.entries(rank) if e.process_group[0] == group.name)
        history = [e for e in alike if _is_transfer(e) == (call.peer is not None)]
        at = next(index for index, each in enumerate(history) if each is entry)
        around = {
            n - at: history[n]
            for n in range(max(at - _CONTEXT, 0), min(at + _CONTEXT, len(history)))
        }
        if call.peer is None:  # A dump may have gaps.
            around = {e.collective_seq_id - seen.number: e for e in around.values()}
        queues = _queues(self._trace, rank, group, of_transfers=call.peer is not None)
        found = max(
            (queue.find(around, seen.number) for queue in queues),
            default=None,
            key=lambda each: each[:2],
        )
        if found is None or not found[2]:
            return seen
        _, step, places = found
        sources, first = {each.source for each in places}, places[0]
        call = msgspec.structs.replace(
            call,
            axes=first.axes,
            ranks=first.ranks,
            phase=first.phase,
            module=common_module(each.module for each in places) or None,
            source=first.source if len(sources) == 1 else call.source,
        )
        return Sighting(call, seen.name, group, seen.number, True, None if step < 0 else step)


def _is_transfer(entry: FramedEntry) -> bool | None:
    kind, peer = call_named(entry.profiling_name)
    return None if kind is None else peer is not None


def _tensors(shapes: Shapes, dtypes: Sequence[str]) -> tuple[TensorType, ...]:
    names = (_DTYPES.get(each, each.lower()) for each in dtypes)
    return tuple(
        TensorType(
            name if re.fullmatch(r"[a-z]\w{0,39}", name, re.ASCII) else "unknown",
            tuple(max(n, 0) for n in shape),
        )
        for name, shape in zip(names, shapes, strict=False)
    )


class _Queue:
    """A trace's calls on one group. Its last step stands for all later ones."""

    def __init__(self, calls: Sequence[Collective], last_step: int, *, is_counted: bool) -> None:
        self._calls = [call for call in calls if call.step <= last_step]
        self._period = sum(call.step == last_step for call in calls)
        self._is_counted = is_counted

    def _at(self, index: int) -> tuple[Collective, int] | None:
        """Return the call, and its step."""
        if index < 0 or (index >= len(self._calls) and not self._period):
            return None
        later = max(0, (index - len(self._calls)) // (self._period or 1) + 1)
        call = self._calls[index - later * self._period]
        return call, call.step + later

    def _score(self, around: Mapping[int, FramedEntry], index: int) -> int:
        """Return how many calls match without a break, on both sides.

        None does unless the middle does.
        """
        score = 0
        for offsets in (
            sorted((n for n in around if n <= 0), reverse=True),
            sorted(n for n in around if n > 0),
        ):
            for offset in offsets:
                found = self._at(index + offset)
                if found is None or not _matches(around[offset], found[0]):
                    break
                score += 1
            if not score:
                break
        return score

    def find(
        self, around: Mapping[int, FramedEntry], number: int
    ) -> tuple[int, int, list[Collective]]:
        """Return a score, the step or -1, and the calls that it may be.

        The count gives the step only if the calls before it bear that out. A job that also
        evaluates or saves has made more calls than its steps have.
        """
        indices = range(len(self._calls) + _CONTEXT * bool(self._period) + self._period)
        scores = {index: self._score(around, index) for index in indices}
        best = max(scores.values(), default=0)
        counted = self._at(number - 1) if self._is_counted else None
        if counted and self._score(around, number - 1) >= max(best, sum(n <= 0 for n in around)):
            return max(best, 1), counted[1], [counted[0]]
        found = (self._at(index) for index, score in scores.items() if score == best > 0)
        return best, -1, [each[0] for each in found if each]


def _matches(entry: FramedEntry, call: Collective) -> bool:
    kind, peer = call_named(entry.profiling_name)
    if entry.profiling_name == "gloo:all_reduce" and call.kind == "reduce_scatter":
        kind = call.kind
    sizes = [tensor.numel for tensor in call.inputs]
    has_sizes = kind in (*SAME_SIZES, "send") and not call.pickled and None not in sizes
    is_as_large = not has_sizes or elements(entry.input_sizes) == sum(filter(None, sizes))
    return (kind, peer) == (call.kind, call.peer) and is_as_large


def _queues(trace: Trace, rank: int, group: Group, *, of_transfers: bool) -> list[_Queue]:
    """A rank that was not traced may be of any kind that was."""
    layout, members = Layout(trace.mesh, trace.mesh_ranks), set(group.members)

    @cache
    def is_the_group(call: Collective) -> bool:
        theirs = set(layout.members(call, rank))
        return theirs == members if group.is_listed else theirs >= members

    def on_the_group(schedule: Schedule) -> dict[Hashable, list[Collective]]:
        calls: dict[Hashable, list[Collective]] = defaultdict(list)
        for call in schedule.collectives:
            if (call.peer is not None) == of_transfers and is_the_group(call):
                calls[call.group, call.channel].append(call)
        return calls

    own = [each for each in trace.schedules if rank in each.ranks]
    return [
        _Queue(calls, schedule.steps or 1, is_counted=bool(schedule.steps) and not of_transfers)
        for schedule in own or trace.schedules
        for calls in on_the_group(schedule).values()
    ]
