"""One communication call, as one rank sees it."""

import math
from collections.abc import Hashable, Mapping
from typing import Literal, get_args

import msgspec

Kind = Literal[
    "all_gather",
    "all_reduce",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "barrier",
    "send",
    "recv",
]
Phase = Literal["forward", "backward"]
KINDS: tuple[str, ...] = get_args(Kind)
PHASES: tuple[str, ...] = get_args(Phase)


class TensorType(msgspec.Struct, frozen=True, omit_defaults=True):
    """A dtype and a shape. A symbolic size is a string such as ``"s0"`` or ``"2*s0"``."""

    dtype: str
    shape: tuple[int | str, ...]
    #: Only with symbolic sizes: the shape in the traced step, None where it depends on data.
    values: tuple[int | None, ...] | None = None

    @property
    def sizes(self) -> tuple[int | None, ...]:
        if self.values is not None:
            return self.values
        return tuple(size if isinstance(size, int) else None for size in self.shape)

    @property
    def numel(self) -> int | None:
        known = [size for size in self.sizes if size is not None]
        return math.prod(known) if len(known) == len(self.shape) else None


class Cause(msgspec.Struct, frozen=True):
    """Why a collective is there."""

    kind: Literal["explicit", "implicit", "gradient", "direct"]
    #: The op that forced it, the call that asked for it, or what it is the backward of.
    op: str | None = None
    #: Such as ``tp: Shard(0) -> Replicate``, for each axis that changes.
    change: str | None = None
    #: For an implicit one: which argument of the op had to change.
    argument: str | None = None
    #: For a direct one: "user", or the library that made the call.
    by: str | None = None
    #: Whether this is a forward collective that runs again in backward.
    recomputed: bool = False
    #: Whether this all_gather stands in, on a CPU mesh, for the all_to_all that GPUs would run.
    cpu_fallback: bool = False


class Collective(msgspec.Struct, frozen=True, kw_only=True):
    """One call. Nothing in it names the calling rank, so ranks that agree have equal values."""

    kind: Kind
    #: The mesh axes that the group spans; empty for a group outside the mesh.
    axes: tuple[str, ...]
    phase: Phase = "forward"
    compiled: bool = False
    reduce: str | None = None
    inputs: tuple[TensorType, ...] = ()
    outputs: tuple[TensorType, ...] = ()
    module: str | None = None
    source: str | None = None
    cause: Cause | None = None
    #: The global ranks of a group outside the mesh, in group order.
    ranks: tuple[int, ...] | None = None
    #: Positions within the group, not global ranks. A recv from any rank has no peer.
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    #: For an uneven all_to_all: the rows sent to each member, and the rows received from each.
    splits: tuple[tuple[int | None, ...], tuple[int | None, ...]] | None = None
    #: Tells apart process groups of the very same ranks, in the order that they were made.
    channel: int = 0
    #: How many later calls the rank starts before it waits for this one; None if it never does.
    wait: int | None = 0
    #: Whether nothing reads the result.
    unused: bool = False
    #: How many calls back the same value was sent over the same group.
    repeats: int | None = None

    @property
    def signature(self) -> Hashable:
        """What a golden compares: the communication, and nothing about where it came from."""
        return (
            self.phase,
            self.kind,
            self.group,
            self.reduce,
            self.root,
            self.peer,
            self.splits,
            tuple((tensor.dtype, tensor.sizes) for tensor in self.inputs),
            tuple((tensor.dtype, tensor.sizes) for tensor in self.outputs),
        )

    @property
    def group(self) -> tuple[str, ...] | tuple[int, ...]:
        return self.axes if self.ranks is None else self.ranks

    def group_size(self, mesh: Mapping[str, int]) -> int:
        if self.ranks is not None:
            return len(self.ranks)
        return math.prod(mesh[axis] for axis in self.axes)

    def __str__(self) -> str:
        from meshtrace.ir.notation import format_collective

        return format_collective(self)
