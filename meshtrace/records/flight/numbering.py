"""A dump's entries and a trace's calls in one form: the calls that share a number in their group.

Backends count differently. ProcessGroupNCCL gives one number to a batch, or to all that a
coalescing manager holds. It lists an uneven all_gather or reduce_scatter as one entry for each
member. Up to torch 2.15, gloo gives a reduce_scatter one number for each input, and lists it as
all_reduce.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from meshtrace.ir import Collective
from meshtrace.ir.collective import CollectiveKind
from meshtrace.records.flight.dumps import DumpEntry, call_named, elements
from meshtrace.records.flight.summaries import SAME_SIZES

_WITH_SIZES = (*SAME_SIZES, "send")


class Part(NamedTuple):
    """What a dump and a trace both tell of a call."""

    kind: CollectiveKind | None
    peer: int | None
    #: None fits any size.
    size: int | None


class Numbered(NamedTuple):
    """The calls of a trace that get one number."""

    calls: Sequence[Collective]
    parts: Sequence[Part]


def fit(ours: Sequence[Part], theirs: Sequence[Part]) -> bool:
    return len(ours) == len(theirs) and all(
        a[:2] == b[:2] and (a.size == b.size or None in (a.size, b.size))
        for a, b in zip(ours, theirs, strict=True)
    )


class Numbering:
    """A rank's collectives, or else its transfers, in one group."""

    def __init__(self, entries: Sequence[DumpEntry], group: str, *, of_transfers: bool) -> None:
        #: By number: the entries' places, and what they are.
        self.places: dict[int, list[int]] = defaultdict(list)
        for place, entry in enumerate(entries):
            kind, peer = call_named(entry.profiling_name)
            if kind and entry.process_group[0] == group and (peer is not None) == of_transfers:
                self.places[entry.number].append(place)
        self.parts = {n: _parts([entries[at] for at in each]) for n, each in self.places.items()}
        self._joins_batches = any(each.ends_a_batch for each in entries)
        self._splits_scatters = any(
            each.is_gloo and each.retired and each.state != "completed" and not each.is_p2p
            for each in entries
        )
        if self._joins_batches and entries[0].record_id and len(self.parts) > 1:
            del self.parts[min(self.parts)]  # The recorder may have dropped a part of it.

    def of_trace(self, calls: Sequence[Collective]) -> Iterator[Numbered]:
        """Yield a trace's calls on the group, as this rank's backend would number them."""
        parts = list(map(_part_of, calls))
        # A trace does not mark coalesced collectives, so the dump has to show which they are.
        blocks = {each for each in self.parts.values() if len(each) > 1 and each[0].peer is None}
        start = 0
        while start < len(calls):
            call, end = calls[start], start + _longest(blocks, parts, start)
            while self._joins_batches and end < len(calls) and calls[end].batch == "joins":
                end += 1
            if self._splits_scatters and call.kind == "reduce_scatter":
                yield from (
                    Numbered([call], [Part("all_reduce", None, t.numel)]) for t in call.inputs
                )
            else:
                yield Numbered(calls[start:end], parts[start:end])
            start = end


def _longest(blocks: Collection[Sequence[Part]], parts: Sequence[Part], start: int) -> int:
    fitting = (each for each in blocks if fit(each, parts[start : start + len(each)]))
    return max(map(len, fitting), default=1)


def _parts(entries: Sequence[DumpEntry]) -> tuple[Part, ...]:
    def part(entry: DumpEntry) -> Part:
        kind, peer = call_named(entry.profiling_name)
        has_size = kind in _WITH_SIZES and not entry.is_uneven
        return Part(kind, peer, elements(entry.input_sizes) if has_size else None)

    return tuple(map(part, entries[:1] if entries[0].is_uneven else entries))


def _part_of(call: Collective) -> Part:
    sizes = [tensor.numel for tensor in call.inputs]
    has_size = call.kind in _WITH_SIZES and not call.pickled and None not in sizes
    return Part(call.kind, call.peer, sum(filter(None, sizes)) if has_size else None)
