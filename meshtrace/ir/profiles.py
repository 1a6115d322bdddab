"""What a Kineto profile tells of one rank of a real job."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from meshtrace.ir.collective import Collective
from meshtrace.ir.layout import Layout


class TimedCall(NamedTuple):
    #: Each side of it is one flat tensor.
    call: Collective
    #: None if the profile has no kernel for it.
    seconds: float | None


class TimedOp(NamedTuple):
    """An op with the time of its kernels. Its shapes and dtypes are empty unless recorded."""

    name: str
    kernel: str
    seconds: float
    shapes: Sequence[Sequence[int]]
    dtypes: Sequence[str]


class ProfiledGpu(NamedTuple):
    name: str
    capability: float
    memory: int


class Profile(NamedTuple):
    name: str
    rank: int
    world_size: int
    gpu: ProfiledGpu | None
    #: How long each of its whole steps took on the host.
    steps: Sequence[float]
    calls: Sequence[TimedCall]
    ops: Sequence[TimedOp]


def outline_of(call: Collective, layout: Layout, rank: int) -> tuple[Hashable, ...]:
    """Return what a profile knows of a call. Its count of elements is last, or None if unknown."""
    tensors = call.outputs if call.kind == "scatter" else call.inputs or call.outputs
    members = tuple(sorted(layout.members(call, rank)))
    if call.kind == "barrier" or not tensors:
        return call.kind, members, None, 0
    counts = [each.numel for each in tensors]
    count = None if call.pickled or None in counts else sum(filter(None, counts))
    return call.kind, members, tensors[0].dtype, count


def as_in(
    ours: Sequence[tuple[Hashable, ...]], real: Sequence[tuple[Hashable, ...]]
) -> list[tuple[Hashable, ...]]:
    """Return the outlines of a real step, without the counts that a trace cannot know."""
    known = set(ours)
    return [e if e in known or (*e[:-1], None) not in known else (*e[:-1], None) for e in real]


def is_rotation(ours: Sequence[Hashable], real: Sequence[Hashable]) -> bool:
    """Return whether two steps are equal, but for where in the loop each is taken to start.

    >>> is_rotation("abc", "cab"), is_rotation("abc", "acb")
    (True, False)
    """
    numbers: dict[Hashable, int] = {}
    a, b = ("".join(chr(numbers.setdefault(e, len(numbers))) for e in s) for s in (ours, real))
    return len(a) == len(b) and b in a + a
