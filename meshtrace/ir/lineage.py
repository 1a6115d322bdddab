"""Where a rank's values come from, as a graph that holds none of them.

Two ranks hold equal values if the same ops made them of the same data. ``fingerprints`` compares
the graphs of two ranks in that way.
"""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from meshtrace.ir.collective import CollectiveKind

Ranks = tuple[int, ...]


class Form(enum.IntEnum):
    COMPUTED = enum.auto()
    #: Made of its first operand element by element, or a part of it.
    MAPPED = enum.auto()
    #: Its operands, end to end.
    JOINED = enum.auto()
    DRAWN = enum.auto()
    #: A time, which no two ranks share.
    CLOCK = enum.auto()
    #: It came from outside torch, and its bytes are known.
    LOADED = enum.auto()
    #: Nothing is known of it, as of what an untraced rank sent. It is never held against a rank.
    UNKNOWN = enum.auto()
    DELIVERED = enum.auto()


#: The traits of a node, which it passes on: whether weights, data or unknowns went into it.
LEARNT, DATA, UNCERTAIN = 1, 2, 4
#: The ``op`` of a node that is a slice of its operand.
PART = 1


class Delivery(NamedTuple):
    """A collective, as one member makes it."""

    kind: CollectiveKind
    members: Ranks
    position: int
    #: Equal on all members.
    call: int
    #: Whether this member only gets what a root sends.
    is_passive: bool
    reduce: str | None = None

    @property
    def is_shared(self) -> bool:
        """Whether all members get the same."""
        return self.kind in ("all_reduce", "all_gather", "broadcast")


class Node(NamedTuple):
    form: Form
    #: Hashes of the op, of its floats or bytes, and of its integers and offsets.
    op: int
    numbers: int
    indices: int
    operands: tuple[int, ...]
    traits: int
    source: str | None
    delivery: Delivery | None = None
    #: Where data first meets weights: the lines that led to ``source``, the innermost first.
    callers: tuple[str, ...] = ()


#: By their numbers, operands first.
Nodes = Mapping[int, Node]


class Moment(NamedTuple):
    step: int
    #: The start of the step, the start of its optimizer's step, or the end of the run.
    stage: Literal[0, 1, 2]


@dataclass(kw_only=True)
class Weight:
    module: str
    shape: tuple[int, ...]
    #: Whether a module holds it, and not an optimizer alone.
    is_named: bool = True
    #: For a DTensor: this rank's position along each axis that cuts it, and those axes' groups.
    shard: tuple[int, ...] = ()
    cut_over: tuple[Ranks, ...] = ()
    #: The groups whose members must hold the same, each with who says so.
    replicas: tuple[tuple[Ranks, str], ...] = ()
    history: dict[Moment, int] = field(default_factory=dict)
    #: The first that an optimizer took or, with no optimizer, the one that the step left.
    gradient: int | None = None
    #: The groups over which that gradient must be the same, where no optimizer takes it.
    gradient_replicas: tuple[tuple[Ranks, str], ...] = ()
    #: On real ranks, hashes of its bytes.
    digests: dict[Moment, int] = field(default_factory=dict)
    gradient_digest: int | None = None


@dataclass(frozen=True, kw_only=True)
class Lineage:
    rank: int
    nodes: Nodes
    weights: Mapping[str, Weight]
    #: The groups of all its calls and weights.
    groups: tuple[Ranks, ...]
    #: Its sends and receives, which tell the stages of a pipeline apart.
    transfers: int
    #: Whether an optimizer took a step.
    has_update: bool
    #: The number of the first node that a backward has made.
    first_backward: int
    #: The nodes that went into a call, or came out of one.
    exchanged: frozenset[int]
    #: Those that it has sent as a root, each with the ranks that got it.
    broadcast: Mapping[int, Ranks]


class _Packed(dict[int, Node]):
    """Nodes that are pickled as plain tuples, which is several times as fast."""

    def __reduce__(self) -> tuple[object, ...]:
        return _unpacked, (list(self), list(map(tuple, self.values())))


def _unpacked(numbers: list[int], rows: list[tuple[object, ...]]) -> dict[int, Node]:
    return dict(zip(numbers, map(partial(tuple.__new__, Node), rows), strict=True))


def needed_for(roots: Iterable[int], nodes: Nodes) -> dict[int, Node]:
    waiting = list(needed := set(roots))
    while waiting:
        for each in nodes[waiting.pop()].operands:
            if each not in needed:
                needed.add(each)
                waiting.append(each)
    return _Packed((number, nodes[number]) for number in sorted(needed))
