"""All that a rank asks of its GPU, in the order that it asks. No hardware is assumed in it."""

from typing import Literal, get_args

import msgspec

from meshtrace.ir.collective import Collective, Phase
from meshtrace.ir.estimates import Use

USES: tuple[Use, ...] = get_args(Use)
#: The format in which a matrix product is computed.
Precision = Literal["8-bit", "16-bit", "tf32", "full"]
#: The stream that the model computes on. Others are numbered in the order of their first use.
MAIN_STREAM = 0


class Place(msgspec.Struct, frozen=True):
    phase: Phase
    module: str | None
    source: str | None


class Work(msgspec.Struct, frozen=True):
    """What one kernel does."""

    #: Read and written.
    bytes: int
    flops: int = 0
    precision: Precision = "16-bit"
    is_attention: bool = False


class Kernel(msgspec.Struct, frozen=True):
    stream: int
    work: Work
    place: Place


class Allocate(msgspec.Struct):
    """``use`` is often known only later, as when a tensor turns out to be a gradient."""

    buffer: int
    bytes: int
    stream: int
    place: Place
    use: Use = "activations"


class Free(msgspec.Struct, frozen=True):
    buffer: int


class Start(msgspec.Struct, frozen=True):
    """A collective starts once the stream has come this far. The stream does not wait for it."""

    stream: int
    number: int
    call: Collective


class Wait(msgspec.Struct, frozen=True):
    """The stream waits for the collective with this number."""

    stream: int
    number: int


class Record(msgspec.Struct, frozen=True):
    stream: int
    event: int


class Await(msgspec.Struct, frozen=True):
    """The stream waits until another has come to where it recorded the event."""

    stream: int
    event: int


class Boundary(msgspec.Struct, frozen=True):
    """The set-up is over, or a step is."""


TapeEntry = Kernel | Allocate | Free | Start | Wait | Record | Await | Boundary


class Tape(msgspec.Struct, frozen=True, kw_only=True):
    """It ends with a Boundary. What lies between that and the one before is the steady step."""

    entries: list[TapeEntry]
    has_gpus: bool
    #: Whether the rank's environment turns on the allocator's expandable segments.
    expandable_segments: bool
    #: Ops that may do arithmetic of which no formula is known.
    unknown_ops: tuple[str, ...] = ()

    @property
    def boundaries(self) -> list[int]:
        return [index for index, entry in enumerate(self.entries) if type(entry) is Boundary]
