"""All that a rank asks of its GPU, in the order that it asks. No rate is assumed in it."""

from typing import Literal, get_args

import msgspec

from meshtrace.ir.collective import Collective, Phase
from meshtrace.ir.estimates import Occasion, Use

USES: tuple[Use, ...] = get_args(Use)
#: The format in which a matrix product is computed.
Precision = Literal["8-bit", "16-bit", "tf32", "full"]
KernelKind = Literal[
    "matmul", "attention", "convolution", "elementwise", "reduction", "copy", "host copy"
]
#: ``fastest`` is cuDNN's and FlashAttention 3, and ``flash`` is FlashAttention 2 and its like.
AttentionKernel = Literal["fastest", "flash", "efficient"]
#: The stream that the model computes on. Others are numbered in the order of their first use.
MAIN_STREAM = 0
#: In the place of a stream: the host's own memory and work. Each number below it is the pool of a
#: CUDA graph.
HOST = -1


class Place(msgspec.Struct, frozen=True):
    phase: Phase
    module: str | None
    source: str | None
    #: The user's own line, where ``source`` lies in a package.
    caller: str | None = None
    is_recomputed: bool = False


class Work(msgspec.Struct, frozen=True):
    """What one kernel does."""

    #: Read and written.
    bytes: int
    flops: int = 0
    precision: Precision = "16-bit"
    kind: KernelKind = "elementwise"
    #: For a matmul, the size that it sums over. For a causal attention with as many queries as
    #: keys, their number.
    depth: int = 0
    #: For attention: its kernel, and the width of a head.
    attention: AttentionKernel = "flash"
    head: int = 128
    #: The rows of a matmul's matrices start at multiples of so many bytes. Fast kernels need 16.
    alignment: int = 16
    #: How many times as long as usual a convolution takes for its FLOPs.
    slowdown: float = 1


class Kernel(msgspec.Struct, frozen=True):
    stream: int
    work: Work
    place: Place
    #: The host's microseconds since the last entry that has any, as ``host_costs`` counts them.
    launch: float = 0.0


class Allocate(msgspec.Struct):
    """``use`` is often known only later, as when a tensor turns out to be a gradient."""

    buffer: int
    bytes: int
    stream: int
    place: Place
    use: Use = "activations"


class Free(msgspec.Struct, frozen=True):
    buffer: int


class EmptyCache(msgspec.Struct, frozen=True):
    """The script asks the allocator to give its free blocks back."""


class Start(msgspec.Struct, frozen=True):
    """A collective starts once the stream has come this far. The stream does not wait for it."""

    stream: int
    number: int
    call: Collective
    launch: float = 0.0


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


class Sync(msgspec.Struct, frozen=True):
    """The host waits for a stream, for an event, or with neither for the whole GPU."""

    stream: int | None = None
    event: int | None = None
    launch: float = 0.0


class Tokens(msgspec.Struct, frozen=True):
    """A forward looks so many tokens up in an embedding of so many rows."""

    count: int
    rows: int
    place: Place
    has_gradient: bool


class Moment(msgspec.Struct, frozen=True):
    """What the run is at from here on. ``step`` is the one under way, or else the last one done."""

    what: Occasion | Literal["step"]
    step: int


class Boundary(msgspec.Struct, frozen=True):
    """The set-up is over, or a step is."""


MemoryEntry = Allocate | Free | EmptyCache | Moment
TapeEntry = MemoryEntry | Kernel | Start | Wait | Record | Await | Sync | Tokens | Boundary


class Tape(msgspec.Struct, frozen=True, kw_only=True):
    #: The set-up and the traced steps. It ends with a Boundary.
    entries: list[TapeEntry]
    #: What happens to memory after those. Steps that reach no new peak are left out.
    rest: list[MemoryEntry] = []
    #: The steps after which it has saved, and the one after which it left its loop, if it did.
    saves: frozenset[int] = frozenset()
    last_step: int | None = None
    #: How many samples a step gives the model, if it gives it a tensor.
    samples: int | None = None
    has_gpus: bool
    #: How many ranks the launcher puts on a host. None leaves that to the hardware.
    ranks_per_host: int | None = None
    allocator_options: str = ""
    has_nvls: bool = True
    #: Ops that may do arithmetic of which no formula is known.
    unknown_ops: tuple[str, ...] = ()

    @property
    def boundaries(self) -> list[int]:
        return [index for index, entry in enumerate(self.entries) if type(entry) is Boundary]

    @property
    def whole(self) -> list[TapeEntry]:
        return [*self.entries, *self.rest]

    def without_steps(self, first: int) -> "Tape":
        """Return it without the activations of the steps from ``first`` on."""
        rest, dropped, is_dropped = list[MemoryEntry](), set[int](), False
        for entry in self.rest:
            if type(entry) is Moment:
                is_dropped = entry.what == "step" and entry.step >= first
            elif type(entry) is Allocate and is_dropped and entry.use in ("activations", "other"):
                dropped.add(entry.buffer)
            if not (isinstance(entry, Allocate | Free) and entry.buffer in dropped):
                rest.append(entry)
        return msgspec.structs.replace(self, rest=rest)

    def step(self, number: int) -> list[TapeEntry]:
        """Return the entries from the end of the step before to the end of this one."""
        first, last = self.boundaries[number - 1 : number + 1]
        return self.entries[first + 1 : last + 1]
