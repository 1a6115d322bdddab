"""A dump's entries as collectives, with what a trace of the same job adds to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import cast

import msgspec

from meshtrace.ir import Collective, Trace
from meshtrace.ir.collective import TensorType
from meshtrace.ir.modules import common_module
from meshtrace.records.dtypes import dtype_named
from meshtrace.records.flight.against import find_in_trace
from meshtrace.records.flight.dumps import (
    FramedDump,
    FramedEntry,
    Shapes,
    call_named,
    read_dump,
)
from meshtrace.records.flight.groups import Group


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
            backend="gloo" if entry.is_gloo else "nccl",
        )

    def peer_of(self, rank: int, place: int) -> int | None:
        """Return the global rank at the other end, if the entry is a transfer."""
        entry = self.entries(rank)[place]
        peer, members = (
            call_named(entry.profiling_name)[1],
            self._groups[entry.process_group[0]].members,
        )
        return members[peer] if peer is not None and peer < len(members) else None

    def sighting(self, rank: int, place: int) -> Sighting:
        entry = self.entries(rank)[place]
        group, call = self._groups[entry.process_group[0]], self.collective(entry)
        seen = Sighting(call, entry.profiling_name, group, entry.collective_seq_id)
        if call is None or self._trace is None:
            return seen
        if (found := find_in_trace(self._trace, rank, group, self.entries(rank), place)) is None:
            return seen
        places = found.calls
        sources, first = {each.source for each in places}, places[0]
        call = msgspec.structs.replace(
            call,
            axes=first.axes,
            ranks=first.ranks,
            phase=first.phase,
            module=common_module(each.module for each in places) or None,
            source=first.source if len(sources) == 1 else call.source,
        )
        return Sighting(call, seen.name, group, seen.number, True, found.step)


def _tensors(shapes: Shapes, dtypes: Sequence[str]) -> tuple[TensorType, ...]:
    return tuple(
        TensorType(dtype_named(name), tuple(max(n, 0) for n in shape))
        for name, shape in zip(dtypes, shapes, strict=False)
    )
