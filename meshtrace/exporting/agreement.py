"""Whether the other ranks have baked the same numbers into their graphs.

Nothing shows that a number was computed from the rank while the module was built. So each rank that
exports leaves a digest of its program in the job's store, and ``save`` and ``load`` compare those.
"""

import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import torch.distributed as dist

from meshtrace._torch.c10d import default_store
from meshtrace.errors import UsageError
from meshtrace.exporting import schema

#: How long ``save`` waits for a rank that has not begun to export, and for one that has.
_SECONDS_TO_BEGIN, _SECONDS_TO_END = 2.0, 600.0
_REMEDY = "Keep what differs by rank in a persistent buffer, which each rank loads for itself."


class Digest(NamedTuple):
    #: Equal for programs with the same weights and inputs.
    key: str
    #: A hash of each constant, and then of each op with its arguments.
    parts: tuple[int, ...]


#: By run and key: this rank's exports, each with the place of each part.
_own: dict[tuple[str, str], list[tuple[Digest, Sequence[str]]]] = defaultdict(list)


def digest_of(program: schema.Program, constants: Mapping[str, bytes]) -> Digest:
    """``constants`` are in the order of the program's inputs."""
    encode = msgspec.json.encode
    named = [each for each in program.inputs if each.kind != "constant"]
    key = zlib.crc32(encode([program.mesh, named, program.training]))
    steps = (encode(each) for graph in program.graphs for each in (*graph.nodes, graph.output))
    return Digest(f"{key:x}", tuple(map(zlib.crc32, (*constants.values(), *steps))))


def run_id() -> str | None:
    """Return a name for this run that all ranks share, or None if the rank has no real peers."""
    if (store := default_store()) is None:
        return None
    return store.compare_set("meshtrace/run", "", uuid.uuid4().hex).decode()


@contextmanager
def exporting() -> Iterator[None]:
    """Tell the other ranks that this one may soon have a digest."""
    store = default_store()
    if store is not None:
        store.add(f"meshtrace/{dist.get_rank()}/exporting", 1)
    try:
        yield
    finally:
        if store is not None:
            store.add(f"meshtrace/{dist.get_rank()}/exporting", -1)


def publish(digest: Digest, places: Sequence[str]) -> None:
    if (store := default_store()) is not None:
        (exports := _own[run_id() or "", digest.key]).append((digest, places))
        known = [each.parts for each, _ in exports]
        store.set(f"meshtrace/{dist.get_rank()}/{digest.key}", msgspec.json.encode(known).decode())


def is_confirmed(digest: Digest, places: Sequence[str], ranks: Iterable[int]) -> bool:
    """Return whether all these ranks have exported the same. It raises if one differs."""
    if (store := default_store()) is None:
        return False
    exports = [each for each, _ in _own[run_id() or "", digest.key]]
    if digest not in exports:  # The user has changed the graph since.
        return False
    start, count, has_all = time.monotonic(), exports.index(digest) + 1, True
    for rank in ranks:
        while True:
            is_busy = store.add(f"meshtrace/{rank}/exporting", 0) > 0
            key = f"meshtrace/{rank}/{digest.key}"
            theirs = msgspec.json.decode(store.get(key)) if store.check([key]) else []
            is_late = time.monotonic() - start > (_SECONDS_TO_END if is_busy else _SECONDS_TO_BEGIN)
            if list(digest.parts) in theirs or len(theirs) >= count or is_late:
                break
            time.sleep(0.02)
        if list(digest.parts) not in theirs and len(theirs) >= count:
            place = _first_difference(digest.parts, theirs[count - 1], places)
            raise UsageError(
                f"cannot save one file for all ranks: {place} differs between rank "
                f"{dist.get_rank()} and rank {rank}. {_REMEDY}"
            )
        has_all &= list(digest.parts) in theirs
    return has_all


def require_like_own(program: schema.Program, constants: Mapping[str, bytes]) -> None:
    """Raise if this rank has exported the same module in this run, and got another program."""
    if program.run is None or program.run != run_id():
        return
    digest = digest_of(program, constants)
    exports = _own[program.run, digest.key]
    if exports and all(each != digest for each, _ in exports):
        own, places = exports[-1]
        raise UsageError(
            f"the file is another rank's: {_first_difference(own.parts, digest.parts, places)} "
            f"differs from what rank {dist.get_rank()} has exported. {_REMEDY}"
        )


def _first_difference(ours: Sequence[int], theirs: Sequence[int], places: Sequence[str]) -> str:
    triples = zip(places, ours, theirs, strict=False)
    return next((place for place, a, b in triples if a != b), places[-1])
