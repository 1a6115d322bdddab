"""Reading a profile's file, plain or gzipped."""

import gzip
import zlib
from pathlib import Path
from typing import Any

import msgspec

from meshtrace.errors import FormatError
from meshtrace.ir.cost import format_bytes

MAX_BYTES = 2 << 30
#: The names of a profile's keys all stand this near to its start.
_HEAD_BYTES = 1 << 16
_SIGNS = (b'"traceEvents"', b'"schemaVersion"', b'"deviceProperties"')


class Arguments(msgspec.Struct, gc=False):
    #: It links a kernel to the op that launched it.
    link: int | None = msgspec.field(default=None, name="External id")
    shapes: list[Any] = msgspec.field(default=[], name="Input Dims")
    dtypes: list[str] = msgspec.field(default=[], name="Input type")
    collective: str = msgspec.field(default="", name="Collective name")
    dtype: str = ""
    count_in: int = msgspec.field(default=0, name="In msg nelems")
    count_out: int = msgspec.field(default=0, name="Out msg nelems")
    group: str | int = msgspec.field(default="", name="Process Group Name")
    group_size: int = msgspec.field(default=0, name="Group size")
    group_ranks: str | list[int] = msgspec.field(default="", name="Process Group Ranks")
    first_rank: int = msgspec.field(default=-1, name="Global rank start")
    rank_stride: int = msgspec.field(default=-1, name="Global rank stride")


class Event(msgspec.Struct, gc=False):
    """Times are in microseconds."""

    name: str = ""
    cat: str = ""
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: Arguments = msgspec.field(default_factory=Arguments)

    @property
    def end(self) -> float:
        return self.ts + self.dur


class GroupConfig(msgspec.Struct):
    pg_name: str | int = ""
    ranks: list[int] = []


class Distributed(msgspec.Struct):
    rank: int = 0
    world_size: int = 1
    pg_count: int = 1
    pg_config: list[GroupConfig] = []


class Device(msgspec.Struct, rename="camel"):
    name: str = ""
    total_global_mem: int = 0
    compute_major: int = 0
    compute_minor: int = 0


class Document(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    distributed_info: Distributed | None = None
    device_properties: list[Device] = []


def _read(path: Path, limit: int) -> bytes:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        return file.read(limit)


def is_a_profile(path: Path) -> bool:
    if not (path.is_file() and path.name.endswith((".json", ".json.gz"))) or path.name[0] == ".":
        return False
    try:
        head = _read(path, _HEAD_BYTES)
    except (OSError, EOFError, zlib.error):
        return path.suffix == ".gz"  # Reading it will name the damage.
    return any(sign in head for sign in _SIGNS)


def read_document(path: Path) -> Document:
    try:
        if len(data := _read(path, MAX_BYTES + 1)) > MAX_BYTES:
            limit = format_bytes(MAX_BYTES)
            raise FormatError(path, None, f"larger than the limit of {limit}; profile fewer steps")
        return msgspec.json.decode(data.decode("utf-8-sig", "replace"), type=Document, strict=False)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise FormatError(path, None, f"cannot read it: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise FormatError(
            path, None, f"not a profile of torch.profiler, or cut short: {error}"
        ) from None
