"""One communication call, as one rank sees it."""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Literal, get_args

import msgspec

from meshtrace.ir.words import format_group_of

CollectiveKind = Literal[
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
Phase = Literal["forward", "backward", "update"]
#: Whose rules decide how calls meet. An eager NCCL group made its communicator up front. Lone
#: transfers have one for each pair under ``nccl`` and ``nccl-eager-pairs``, and else the group's.
Backend = Literal["gloo", "nccl", "nccl-shared", "nccl-eager", "nccl-eager-pairs"]
KINDS: tuple[str, ...] = get_args(CollectiveKind)
PHASES: tuple[str, ...] = get_args(Phase)
SHORT_DTYPES = {
    "bfloat16": "bf16",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"complex{bits}": f"c{bits}" for bits in (32, 64, 128)},
}


# None of these can be part of a cycle, and the collector would visit every one again and again.
class TensorType(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """A dtype and a shape. A symbolic size is a string such as ``"s0"`` or ``"2*s0"``."""

    dtype: str
    shape: tuple[int | str, ...]
    #: Only with symbolic sizes: the shape in the traced step, None where it depends on data.
    values: tuple[int | None, ...] | None = None
    #: Only with sizes that depend on data: the most that each can be, where that is known.
    bounds: tuple[int | None, ...] | None = None

    @property
    def sizes(self) -> tuple[int | None, ...]:
        if self.values is not None:
            return self.values
        return tuple(size if isinstance(size, int) else None for size in self.shape)

    @property
    def numel(self) -> int | None:
        known = [size for size in self.sizes if size is not None]
        return math.prod(known) if len(known) == len(self.shape) else None


class Cause(msgspec.Struct, frozen=True, gc=False):
    """Why a collective is there.

    Attributes:
        kind: ``explicit`` if code asked for a redistribution, ``implicit`` if an op needed one,
            ``gradient`` for the backward of one, and ``direct`` for a call that bypasses DTensor.
        op: The op that forced it, the call that asked for it, or what it is the backward of.
        change: Such as ``tp: Shard(0) -> Replicate``, for each axis that changes.
        argument: For an implicit one, which argument of the op had to change.
        by: For a direct one, ``"user"`` or the library that made the call.
        recomputed: Whether this is a forward collective that runs again in backward.
        cpu_fallback: Whether this all_gather stands in, on a CPU mesh, for the all_to_all that
            GPUs would run.

    Example:
        >>> cause = trace.collectives()[0].cause
        >>> cause.kind, cause.change
        ('explicit', 'tp: Partial -> Replicate')
    """

    kind: Literal["explicit", "implicit", "gradient", "direct"]
    op: str | None = None
    change: str | None = None
    argument: str | None = None
    by: str | None = None
    recomputed: bool = False
    cpu_fallback: bool = False


class Member(msgspec.Struct, frozen=True, gc=False):
    """A call that a compiler has joined into a bucket, as it would have been by itself."""

    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    module: str | None = None
    source: str | None = None
    cause: Cause | None = None
    library: str | None = None


class Collective(msgspec.Struct, frozen=True, gc=False, kw_only=True):
    """One call. Nothing in it names the calling rank, so ranks that agree have equal values.

    Attributes:
        kind: Such as ``all_gather``, ``all_reduce`` or ``send``.
        axes: The mesh axes that the group spans; empty for a group outside the mesh.
        step: In a job, 0 for the set-up and then 1, 2 and so on. A program has the one step 1.
        phase: ``forward``, ``backward`` or, in a job from a step's last backward on, ``update``.
        compiled: Whether the call is part of a compiled graph.
        reduce: The reduction, such as ``sum``, if the call makes one.
        inputs: The ``dtype`` and ``shape`` of each local tensor that goes in.
        outputs: The same for each that comes out.
        module: The name of the module that it ran in.
        source: The user's own line, as ``file:line``, or a package's if none of theirs is running.
        library: If that line has called an installed package, the line there that makes the call.
        cause: Why it is there.
        ranks: The global ranks of a group outside the mesh, in group order.
        layout: For an axis of a second mesh, its size and the distance between its ranks.
        pickled: Whether it carries Python objects, whose sizes no check compares.
        root: The root of a rooted collective, as a position within the group.
        peer: The other end of a send or recv, as a position within the group. A recv from any
            rank has none.
        tag: The tag of a send or recv.
        splits: For an uneven all_to_all, the rows sent to each member and received from each.
        channel: Tells apart process groups of the same ranks, in the order that they were made.
        wait: How many later calls the rank starts before it waits for this one; None if it
            never waits.
        asynchronous: Whether the caller asked for a handle, as with ``async_op=True`` or ``isend``.
        batch: For a transfer in a batch, whether it ``starts`` the batch or ``joins`` it.
        scale: The factor of a premul_sum, or that by which FSDP scales a sum.
        position: For an uneven all_to_all, this rank's position, whose share it does not send.
        backend: Whose rules the call follows: ``gloo``, or a name that starts with ``nccl``.
        unused: Whether nothing reads the result.
        repeats: How many calls back the same value was sent over the same group.
        members: For a bucket, the ``inputs``, ``outputs``, ``module``, ``source`` and ``cause`` of
            each call that Inductor joined into it.

    Example:
        >>> call = trace.collectives()[0]
        >>> print(call)
        all_reduce(sum) tp  f32[4,8] -> f32[4,8]
        >>> call.phase, call.module, call.group, call.group_size(trace.mesh)
        ('forward', '2', ('tp',), 2)
    """

    kind: CollectiveKind
    axes: tuple[str, ...]
    step: int = 1
    phase: Phase = "forward"
    compiled: bool = False
    reduce: str | None = None
    inputs: tuple[TensorType, ...] = ()
    outputs: tuple[TensorType, ...] = ()
    module: str | None = None
    source: str | None = None
    library: str | None = None
    cause: Cause | None = None
    ranks: tuple[int, ...] | None = None
    layout: tuple[int, int] | None = None
    pickled: bool = False
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    splits: tuple[tuple[int | None, ...], tuple[int | None, ...]] | None = None
    channel: int = 0
    wait: int | None = 0
    asynchronous: bool = False
    batch: Literal["starts", "joins"] | None = None
    scale: float | None = None
    position: int | None = None
    backend: Backend = "gloo"
    unused: bool = False
    repeats: int | None = None
    members: tuple[Member, ...] = ()

    @property
    def signature(self) -> Hashable:
        """What a golden compares, besides the wait: nothing about where the call came from."""
        return (
            self.phase,
            self.kind,
            self.group,
            self.call_attributes,
            self.splits,
            self.position,
            tuple((tensor.dtype, tensor.sizes, tensor.bounds) for tensor in self.inputs),
            tuple((tensor.dtype, tensor.sizes, tensor.bounds) for tensor in self.outputs),
        )

    @property
    def call_attributes(self) -> Hashable:
        """The part of the signature that says how the call is made, whatever its sizes."""
        return (
            self.reduce,
            self.scale,
            self.root,
            self.peer,
            self.tag if self.backend == "gloo" else 0,
            self.asynchronous,
            self.batch,
            self.layout,
        )

    @property
    def group(self) -> tuple[str, ...] | tuple[int, ...]:
        """The mesh axes that the group spans, or its ranks if it is outside the mesh."""
        return self.axes if self.ranks is None else self.ranks

    def group_size(self, mesh: Mapping[str, int]) -> int:
        """Return how many ranks take part."""
        if self.ranks is not None:
            return len(self.ranks)
        return self.layout[0] if self.layout else math.prod(mesh[axis] for axis in self.axes)

    def __str__(self) -> str:
        return f"{format_call(self)}  {format_payload(self)}".rstrip()


def unbucketed(call: Collective) -> list[Collective]:
    """Return a bucket's members as calls of their own, or else the call itself."""
    fields = (msgspec.structs.asdict(member) for member in call.members)
    return [msgspec.structs.replace(call, members=(), **each) for each in fields] or [call]


def format_group(call: Collective) -> str:
    return format_group_of(call.axes, call.ranks)


def format_tensor(tensor: TensorType) -> str:
    def text(size: int | str, value: int | None, bound: int | None) -> str:
        if isinstance(size, str) and value is not None:
            return f"{size}={value}"
        return str(size) if bound is None else f"{size}<={bound}"

    sizes = map(text, tensor.shape, tensor.sizes, tensor.bounds or itertools.repeat(None))
    return f"{SHORT_DTYPES.get(tensor.dtype, tensor.dtype)}[{','.join(sizes)}]"


def _format_tensors(tensors: Iterable[TensorType]) -> str:
    runs = ((text, len(list(run))) for text, run in itertools.groupby(map(format_tensor, tensors)))
    return " ".join(text if count == 1 else f"{count}*{text}" for text, count in runs)


def format_call(call: Collective) -> str:
    """Return the part of a collective before its tensors."""
    words = [call.kind + (f"({call.reduce})" if call.reduce else ""), format_group(call)]
    if call.root is not None:
        words.append(f"root={call.root}")
    if call.peer is not None:
        words.append(f"peer={call.peer}")
    if call.splits is not None:
        sides = (",".join("?" if n is None else str(n) for n in side) for side in call.splits)
        words.append(f"splits={'/'.join(sides)}")
    return " ".join(words)


def format_in_full(call: Collective, *more: str) -> str:
    """Return a collective with the words after its tensors, which say how the call is made."""
    words = [
        f"own={call.position}" * (call.position is not None),
        f"scale={call.scale}" * (call.scale is not None),
        f"tag={call.tag}" * (call.tag != 0 and call.backend == "gloo"),
        {"starts": "batch", "joins": "+batch", None: ""}[call.batch],
        "async" * call.asynchronous,
        *more,
    ]
    return f"{call}  {' '.join(filter(None, words))}".rstrip()


def format_payload(call: Collective) -> str:
    inputs, outputs = _format_tensors(call.inputs), _format_tensors(call.outputs)
    return f"{inputs} -> {outputs}".strip() if outputs else inputs
