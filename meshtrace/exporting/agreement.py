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
Parts = tuple[int, ...]


class Digest(NamedTuple):
    #: Equal for programs with the same weights and inputs.
    key: str
    #: A hash of each constant, and then of each op with its arguments.
    parts: Parts


#: By run and key: this rank's exports. Each has its parts and their places, for each mesh.
_own: dict[tuple[str, str], list[dict[Parts, Sequence[str]]]] = defaultdict(list)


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


def publish(digests: Iterable[tuple[Digest, Sequence[str]]]) -> dict[str, int]:
    """Publish one export. Return for each key how many exports have had it, this one included."""
    store, run = default_store(), run_id()
    assert store is not None and run is not None
    by_key: dict[str, dict[Parts, Sequence[str]]] = defaultdict(dict)
    for digest, places in digests:
        by_key[digest.key][digest.parts] = places
    for key, variants in by_key.items():
        _own[run, key].append(variants)
        known = msgspec.json.encode(list(map(list, _own[run, key])))
        store.set(f"meshtrace/{dist.get_rank()}/{key}", known.decode())
    return {key: len(_own[run, key]) for key in by_key}


def is_confirmed(digest: Digest, count: int, places: Sequence[str], ranks: Iterable[int]) -> bool:
    """Return whether all these ranks have exported the same. It raises if one differs.

    ``count`` is what ``publish`` gave. A rank's earlier exports were of other modules.
    """
    store, exports = default_store(), _own[run_id() or "", digest.key][count - 1 : count]
    if store is None or not any(digest.parts in each for each in exports):
        return False  # Or the user has changed the graph since.
    start, has_all = time.monotonic(), True
    for rank in ranks:
        while True:
            is_busy = store.add(f"meshtrace/{rank}/exporting", 0) > 0
            key = f"meshtrace/{rank}/{digest.key}"
            known = store.get(key) if store.check([key]) else b"[]"
            theirs = msgspec.json.decode(known, type=list[list[Parts]])[count - 1 :]
            if theirs or time.monotonic() - start > (
                _SECONDS_TO_END if is_busy else _SECONDS_TO_BEGIN
            ):
                break
            time.sleep(0.02)
        if theirs and digest.parts not in theirs[0]:
            place = _first_difference(digest.parts, theirs[0][0], places)
            raise UsageError(
                f"cannot save one file for all ranks: {place} differs between rank "
                f"{dist.get_rank()} and rank {rank}. {_REMEDY}"
            )
        has_all &= bool(theirs)
    return has_all


def require_like_own(program: schema.Program, constants: Mapping[str, bytes]) -> None:
    """Raise if this rank has exported the same module in this run, and got another program."""
    if program.run is None or program.run[0] != run_id():
        return
    (run, count), digest = program.run, digest_of(program, constants)
    for variants in _own[run, digest.key][count - 1 : count]:
        if digest.parts not in variants:
            own, places = next(iter(variants.items()))
            raise UsageError(
                f"the file is another rank's: {_first_difference(own, digest.parts, places)} "
                f"differs from what rank {dist.get_rank()} has exported. {_REMEDY}"
            )


def _first_difference(ours: Sequence[int], theirs: Sequence[int], places: Sequence[str]) -> str:
    triples = zip(places, ours, theirs, strict=False)
    return next((place for place, a, b in triples if a != b), places[-1])
