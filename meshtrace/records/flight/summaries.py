"""What is kept of each rank's dump. It is a few numbers a call, so that thousands fit in memory."""

import bisect
import itertools
import math
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from meshtrace.ir.collective import CollectiveKind
from meshtrace.records.flight.dumps import Dump, DumpEntry, Shapes, Status, call_named, elements

DEFAULT_GROUP = "default_pg"
#: In these each member gives as many elements as any other.
SAME_SIZES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
#: The signature of a call whose first entries the recorder may have dropped.
UNKNOWN = 0


class Link(NamedTuple):
    """One direction of a rank's transfers with a peer."""

    group: str
    kind: CollectiveKind
    #: Its place in the group.
    peer: int


class Call(NamedTuple):
    #: Its place among the entries of the dump.
    place: int
    group: str
    kind: CollectiveKind | None
    #: Its number among the group's collectives, from 1. A transfer has a peer instead.
    number: int
    peer: int | None = None
    has_started: bool = False
    #: How many of the next entries are in one batch with it.
    joined: int = 0
    #: Whether the dump lists it as finished, and its peer only suggests that it is not.
    is_presumed: bool = False

    @property
    def places(self) -> range:
        return range(self.place, self.place + self.joined + 1)


@dataclass(slots=True)
class History:
    """A rank's collectives in one group."""

    numbers: array = field(default_factory=lambda: array("q"))
    #: Hashes of all that the members must agree in.
    signatures: array = field(default_factory=lambda: array("I"))
    places: array = field(default_factory=lambda: array("I"))
    #: The number of the last one that is known to be complete.
    completed: int = 0

    def place_of(self, number: int) -> int | None:
        index = bisect.bisect_left(self.numbers, number)
        return self.places[index] if number in self.numbers[index : index + 1] else None


@dataclass(kw_only=True)
class Summary:
    is_gloo: bool
    is_nccl2: bool
    #: The places of its last call, and of its last finished collective. -1 if it has none.
    last: int
    reached: int
    #: How many calls the recorder had dropped to make room. None if it left out finished ones.
    dropped: int | None
    #: By name: each group's description, and its members as the dump writes them.
    groups: dict[str, tuple[str, str]]
    histories: dict[str, History]
    #: The places of the rank's transfers.
    transfers: dict[Link, array]
    #: The groups in which it has made transfers, and whose status so tells nothing.
    with_transfers: set[str]
    status: dict[str, Status]
    #: For each group, and for each peer, the first call that has not finished. In order.
    unfinished: list[Call]
    #: The size of the world by its all_gathers, for gloo, which may list no members.
    world_size: int


def summarise(dump: Dump) -> Summary:
    entries = dump.entries
    unfinished = {place: each for place, each in enumerate(entries) if not each.is_finished}
    lists_all = len(unfinished) < len(entries)
    blocks = list(_blocks(entries))
    for place in _finished_with_their_batch(dump, blocks, lists_all=lists_all):
        unfinished.pop(place, None)

    histories: dict[str, History] = defaultdict(History)
    transfers: dict[Link, array] = defaultdict(lambda: array("I"))
    lasts: dict[str, DumpEntry] = {}
    starts_within = bool(entries and entries[0].record_id) and (
        entries[0].ends_a_batch or any(0 in block for block in blocks[:1])
    )
    joined = {block[0]: len(block) - 1 for block in blocks}
    last = reached = -1
    for place, entry in enumerate(entries):
        group, number = entry.process_group[0], entry.collective_seq_id
        lasts[group], last = entry, last if entry.ends_a_batch else place
        kind, peer = call_named(entry.profiling_name)
        if kind and peer is not None:
            transfers[Link(group, kind, peer)].append(place)
        elif not entry.is_p2p:
            history = histories[group]
            if place not in unfinished:
                history.completed, reached = number, place
            if not history.numbers or history.numbers[-1] < number:
                history.numbers.append(number)
                history.places.append(place)
                signature = _signature_of(entries[place : place + joined.get(place, 0) + 1], kind)
                history.signatures.append(UNKNOWN if starts_within and not place else signature)

    is_gloo = any(entry.is_gloo for entry in lasts.values())
    groups = {name: (entry.process_group[1], "[]") for name, entry in lasts.items()}
    groups |= {name: (each.desc, each.ranks) for name, each in dump.pg_config.items() if name}
    first: dict[tuple[str, CollectiveKind | None, int | None], Call] = {}
    for place, entry in unfinished.items():
        group, (kind, peer) = entry.process_group[0], call_named(entry.profiling_name)
        more = joined.get(place, 0)
        has_started = entries[place + more].state == "started"
        call = Call(place, group, kind, entry.collective_seq_id, peer, has_started, more)
        if peer is not None:
            first.setdefault((group, kind, peer), call)
        elif not entry.is_p2p and (is_gloo or call.number > histories[group].completed):
            first.setdefault((group, None, None), call)
    return Summary(
        is_gloo=is_gloo,
        is_nccl2=any(entry.is_nccl2 for entry in lasts.values()),
        last=last,
        reached=reached,
        dropped=entries[0].record_id if lists_all or _has_no_gap(entries, blocks) else None,
        groups=groups,
        histories=dict(histories),
        transfers=dict(transfers),
        with_transfers={name for name, entry in lasts.items() if entry.p2p_seq_id},
        status=_status_by_name(dump, lasts),
        unfinished=list(first.values()),
        world_size=_gathered_ranks(entries) if is_gloo else 0,
    )


def _has_no_gap(entries: Sequence[DumpEntry], blocks: Sequence[range]) -> bool:
    """Return whether a dump holds all calls from the rank's first, and each batch with its end."""
    is_dense = bool(entries) and entries[-1].record_id == len(entries) - 1
    return is_dense and all(entries[block[-1]].ends_a_batch for block in blocks)


def _blocks(entries: Sequence[DumpEntry]) -> Iterator[range]:
    """Yield the places of each run of entries that were coalesced, and so share their numbers."""
    keys = ((each.process_group, each.collective_seq_id, each.p2p_seq_id) for each in entries)
    start = 0
    for _, run in itertools.groupby(keys):
        end = start + len(list(run))
        if end - start > 1:
            yield range(start, end)
        start = end


def _finished_with_their_batch(
    dump: Dump, blocks: Sequence[range], *, lists_all: bool
) -> Iterator[int]:
    """Yield the places of coalesced calls that have finished.

    They have no state of their own. The entry after them has it, and a dump of unfinished calls
    leaves that one out once it has finished.
    """
    entries = dump.entries
    for block in blocks:
        end = entries[block[-1]]
        if end.is_finished if end.ends_a_batch else not lists_all:
            yield from block
    if lists_all:
        return
    # A finished batch of one then looks like a lone transfer, but for the gap after it.
    batching = {entries[each[0]].process_group for each in blocks if entries[each[0]].is_p2p}
    listed = {entry.record_id for entry in entries}
    for place, entry in enumerate(entries):
        is_batched = entry.is_p2p and entry.process_group in batching and not entry.ends_a_batch
        if is_batched and entry.record_id + 1 not in listed:
            status = dump.pg_status.get(str(entry.pg_id), Status(0, -1))
            is_drained = status.last_completed_collective == status.last_enqueued_collective
            if is_drained or entry is not entries[-1]:
                yield place


def _signature_of(entries: Sequence[DumpEntry], kind: CollectiveKind | None) -> int:
    """``entries`` are those that share a number."""
    first = entries[0]
    if kind == "all_gather" and first.is_uneven:  # Only the outputs are the same on all members.
        sizes = tuple(
            size for each in entries for size in each.output_sizes if not each.ends_a_batch
        )
        return _signature(
            kind, sizes if len(sizes) > 1 else (), first.input_dtypes, each_apart=True
        )
    sizes = tuple(size for each in entries for size in each.input_sizes if not each.ends_a_batch)
    return _signature(kind, sizes if kind in SAME_SIZES else (), first.input_dtypes)


@lru_cache(maxsize=4096)
def _signature(
    kind: CollectiveKind | None, sizes: Shapes, dtypes: tuple[str, ...], *, each_apart: bool = False
) -> int:
    """Return a hash of a call that is the same in every process, unlike Python's ``hash``."""
    counts = tuple(map(math.prod, sizes)) if each_apart else elements(sizes)
    return zlib.crc32(repr((kind, counts, dtypes[: bool(sizes)])).encode())


def _status_by_name(dump: Dump, lasts: dict[str, DumpEntry]) -> dict[str, Status]:
    """Return each group's status by its name.

    Only an entry links a status to a name. But both count up as a rank makes its groups.
    """
    links = {name: str(entry.pg_id) for name, entry in lasts.items()}
    if all(key.isdecimal() and len(key) < 10 for key in (*dump.pg_config, *dump.pg_status)):
        names, ids = sorted(dump.pg_config, key=int), sorted(dump.pg_status, key=int)
        in_order = dict(zip(names, ids, strict=False))
        if len(names) == len(ids) and links.items() <= in_order.items():
            links = in_order
    return {
        name: dump.pg_status[n] for name, n in ({"0": "0"} | links).items() if n in dump.pg_status
    }


def _gathered_ranks(entries: list[DumpEntry]) -> int:
    for entry in entries:
        if entry.process_group[1] == DEFAULT_GROUP and entry.profiling_name == "gloo:all_gather":
            return elements(entry.output_sizes) // (elements(entry.input_sizes) or 1)
    return 0
