"""What is kept of each rank's dump. It is a few numbers a call, so that thousands fit in memory."""

import zlib
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from meshtrace.ir.collective import CollectiveKind
from meshtrace.records.flight.dumps import Dump, DumpEntry, Shapes, Status, call_named, elements

DEFAULT_GROUP = "default_pg"
#: In these each member gives as many elements as any other.
SAME_SIZES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")


class Call(NamedTuple):
    #: Its place among the entries of the dump.
    place: int
    group: str
    kind: CollectiveKind | None
    #: Its number among the group's collectives, from 1. A transfer has a peer instead.
    number: int
    peer: int | None = None
    has_started: bool = False


@dataclass(slots=True)
class History:
    """A rank's collectives in one group."""

    numbers: array = field(default_factory=lambda: array("q"))
    #: Hashes of all that the members must agree in.
    signatures: array = field(default_factory=lambda: array("I"))
    places: array = field(default_factory=lambda: array("I"))
    #: The number of the last one that is known to be complete.
    completed: int = 0


@dataclass(kw_only=True)
class Summary:
    is_gloo: bool
    entries: int
    #: How many calls the recorder had dropped to make room. None if it left out finished ones.
    dropped: int | None
    #: By name: each group's description, and its members as the dump writes them.
    groups: dict[str, tuple[str, str]]
    histories: dict[str, History]
    #: By group, kind and peer: the places of the rank's transfers.
    transfers: dict[tuple[str, CollectiveKind, int], array]
    #: The groups in which it has made transfers, and whose status so tells nothing.
    with_transfers: set[str]
    status: dict[str, Status]
    #: For each group, and for each peer, the first call that has not finished. In order.
    unfinished: list[Call]
    #: The size of the world by its all_gathers, for gloo, which may list no members.
    world_size: int


def summarise(dump: Dump) -> Summary:
    entries = dump.entries
    histories: dict[str, History] = defaultdict(History)
    transfers: dict[tuple[str, CollectiveKind, int], array] = defaultdict(lambda: array("I"))
    unfinished: dict[int, DumpEntry] = {}
    lasts: dict[str, DumpEntry] = {}
    for place, entry in enumerate(entries):
        group, number = entry.process_group[0], entry.collective_seq_id
        lasts[group] = entry
        if not (is_finished := entry.is_finished):
            unfinished[place] = entry
        elif unfinished:
            _finish_batch(entry, place, unfinished)
        kind, peer = call_named(entry.profiling_name)
        if kind and peer is not None:
            transfers[group, kind, peer].append(place)
        elif not entry.is_p2p:
            history = histories[group]
            history.completed = number if is_finished else history.completed
            if not history.numbers or history.numbers[-1] < number:
                history.numbers.append(number)
                history.places.append(place)
                sizes = entry.input_sizes if kind in SAME_SIZES else ()
                history.signatures.append(_signature(kind, sizes, entry.input_dtypes))

    is_gloo = any(entry.profiling_name.startswith("gloo") for entry in lasts.values())
    groups = {name: (entry.process_group[1], "[]") for name, entry in lasts.items()}
    groups |= {name: (each.desc, each.ranks) for name, each in dump.pg_config.items() if name}
    first: dict[tuple[str, CollectiveKind | None, int | None], Call] = {}
    for place, entry in unfinished.items():
        group, (kind, peer) = entry.process_group[0], call_named(entry.profiling_name)
        call = Call(place, group, kind, entry.collective_seq_id, peer, entry.state == "started")
        if peer is not None:
            first.setdefault((group, kind, peer), call)
        elif not entry.is_p2p and (is_gloo or call.number > histories[group].completed):
            first.setdefault((group, None, None), call)
    return Summary(
        is_gloo=is_gloo,
        entries=len(entries),
        dropped=entries[0].record_id if len(unfinished) < len(entries) else None,
        groups=groups,
        histories=dict(histories),
        transfers=dict(transfers),
        with_transfers={name for name, entry in lasts.items() if entry.p2p_seq_id},
        status=_status_by_name(dump, lasts),
        unfinished=list(first.values()),
        world_size=_gathered_ranks(entries) if is_gloo else 0,
    )


@lru_cache(maxsize=4096)
def _signature(kind: CollectiveKind | None, sizes: Shapes, dtypes: tuple[str, ...]) -> int:
    """Return a hash of a call that is the same in every process, unlike Python's ``hash``."""
    return zlib.crc32(repr((kind, elements(sizes), dtypes[: bool(sizes)])).encode())


def _finish_batch(end: DumpEntry, place: int, unfinished: dict[int, DumpEntry]) -> None:
    """Give a batch's calls their state.

    On NCCL the calls of a batch have no state of their own. One more entry follows with it.
    """
    if not end.profiling_name.endswith("coalesced"):
        return
    key = (end.process_group, end.collective_seq_id, end.p2p_seq_id)
    while (each := unfinished.get(place := place - 1)) is not None:
        if (each.process_group, each.collective_seq_id, each.p2p_seq_id) != key:
            break
        del unfinished[place]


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
