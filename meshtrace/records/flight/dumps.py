"""The format of a dump, which is the same pickled and as JSON."""

import io
import json
import math
import pickle
import re
from functools import cache
from pathlib import Path
from typing import Annotated, NoReturn

import msgspec

from meshtrace.errors import FormatError
from meshtrace.ir.collective import KINDS, CollectiveKind
from meshtrace.ir.cost import format_bytes
from meshtrace.ir.trace_json import MAX_WORLD

MAX_DUMP_BYTES = 1 << 28
_Count = Annotated[int, msgspec.Meta(ge=-1, lt=1 << 62)]
Shapes = tuple[tuple[_Count, ...], ...]
_TRANSFER = re.compile(r":(send|recv) \d+(?:->|<-)(\d{1,9})")
#: ProcessGroupNCCL runs an uneven call as one of these for each member.
_SHARES: dict[str, CollectiveKind] = {
    "_broadcast_oop": "all_gather",
    "_reduce_oop": "reduce_scatter",
}
#: The longest first, since reduce_scatter and all_reduce_barrier hold the names of others.
_BY_NAME: list[CollectiveKind] = sorted(KINDS, key=lambda kind: (kind != "barrier", -len(kind)))  # type: ignore[arg-type]


class DumpEntry(msgspec.Struct, gc=False):
    """One call of a rank."""

    record_id: _Count
    #: Its name and its description.
    process_group: tuple[str, str]
    profiling_name: str
    collective_seq_id: _Count
    p2p_seq_id: _Count = 0
    pg_id: int = -1
    is_p2p: bool = False
    input_sizes: Shapes = ()
    output_sizes: Shapes = ()
    input_dtypes: tuple[str, ...] = ()
    output_dtypes: tuple[str, ...] = ()
    state: str = "scheduled"
    retired: bool = False

    @property
    def is_gloo(self) -> bool:
        return self.profiling_name.startswith("gloo")

    @property
    def is_nccl2(self) -> bool:
        """Whether it is from ProcessGroupNCCL2, or another backend that torch records by a hook."""
        return self.profiling_name.startswith("nccl") and self.profiling_name[4:5] != ":"

    @property
    def is_finished(self) -> bool:
        """gloo and the hook may know no state but ``retired``, which a call also gets when it times
        out on gloo.
        """
        return self.state == "completed" or (self.retired and (self.is_gloo or self.is_nccl2))

    @property
    def number(self) -> int:
        """Its number among the group's transfers, or else among its collectives."""
        return self.p2p_seq_id if self.is_p2p else self.collective_seq_id

    @property
    def ends_a_batch(self) -> bool:
        """Whether it only holds the state of the calls before it, which were coalesced."""
        return self.profiling_name.endswith(":coalesced")

    @property
    def is_uneven(self) -> bool:
        """Whether it may be a call on a list of tensors of different sizes, or a share of one."""
        operation = self.profiling_name.partition(":")[2]
        if operation != "all_gather":
            return operation in _SHARES
        sizes = list(map(math.prod, self.output_sizes))
        return len(set(sizes)) > 1 or (self.is_nccl2 and len(sizes) < 2)


class Frame(msgspec.Struct):
    filename: str
    line: int


class FramedEntry(DumpEntry):
    #: The innermost first.
    frames: tuple[Frame, ...] = ()

    @property
    def source(self) -> str | None:
        """The job ran on another machine, so torch's files are told by their folder's name."""
        own = (f for f in self.frames if not re.search(r"[/\\]torch[/\\]|^<", f.filename))
        return next((f"{frame.filename}:{frame.line}" for frame in own), None)


class Group(msgspec.Struct):
    desc: str = ""
    #: Such as ``"[0, 1]"``.
    ranks: str = "[]"


class Status(msgspec.Struct):
    """After a transfer, ProcessGroupNCCL counts the group's transfers here, not its collectives.

    The other backends count all its ops together, and their hook also counts ``split_group``.
    """

    last_enqueued_collective: _Count
    last_completed_collective: _Count


class Dump(msgspec.Struct):
    version: str
    #: By a group's name, and by its ``pg_id``.
    pg_config: dict[str, Group] = {}
    pg_status: dict[str, Status] = {}
    entries: list[DumpEntry] = []


class FramedDump(Dump):
    entries: list[FramedEntry] = []  # type: ignore[assignment]


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and a dump holds plain data only")


def read_dump(path: Path, kind: type[Dump] = Dump) -> Dump:
    try:
        if path.stat().st_size > MAX_DUMP_BYTES:
            raise ValueError(f"larger than the limit of {format_bytes(MAX_DUMP_BYTES)}")
        data = path.read_bytes()
        if data.startswith(pickle.PROTO):
            # From a stream that cannot peek, pickle reads one opcode at a time.
            plain = _PlainUnpickler(io.BufferedReader(io.BytesIO(data))).load()
            return msgspec.convert(plain, kind, strict=False)
        # The JSON form writes its counts as strings.
        return msgspec.json.decode(data.decode("utf-8-sig"), type=kind, strict=False)
    except OSError as error:
        raise FormatError(path, None, f"cannot read it: {error.strerror}") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = str(error) or type(error).__name__
        raise FormatError(path, None, f"cut short, or no dump: {cause}") from None


@cache
def members_in(text: str) -> tuple[int, ...]:
    members = msgspec.convert(json.loads(text), tuple[int, ...])
    if members and not 0 <= min(members) <= max(members) < MAX_WORLD:
        raise ValueError(f"a group has a rank beyond the limit of {MAX_WORLD:,}")
    return members


@cache
def call_named(name: str) -> tuple[CollectiveKind | None, int | None]:
    """Return the kind and, for a transfer, the peer's place in the group.

    A batch's end has no kind.

    >>> call_named("nccl:_reduce_scatter_base"), call_named("nccl:recv 3<-0")
    (('reduce_scatter', None), ('recv', 0))
    """
    if transfer := _TRANSFER.search(name):
        return "send" if transfer[1] == "send" else "recv", int(transfer[2])
    if whole := _SHARES.get(name.partition(":")[2]):
        return whole, None
    letters = name.lower().replace("_", "")
    return next((kind for kind in _BY_NAME if kind.replace("_", "") in letters), None), None


def elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))
