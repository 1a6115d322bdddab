"""A saved program: a zip file with ``program.json`` and the raw bytes of its constants."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch

from meshtrace.errors import FormatError, UsageError
from meshtrace.ir.files import write_files
from meshtrace.ir.trace_json import newer_format
from meshtrace.opaque.call_checks import Training

PROGRAM_FORMAT = 3
MAX_BYTES = 4 << 30
MAX_INDEX_BYTES = 256 << 20
_INDEX = "program.json"
#: A pair is the range of a dynamic size, and None a size that differs between ranks.
Size = int | tuple[int, int | None] | None


class Tensor(msgspec.Struct, frozen=True):
    dtype: str
    shape: list[Size]
    #: For a DTensor: an index into ``Program.meshes``, and the encoded placements.
    mesh: int | None = None
    placements: Any = None


class Input(msgspec.Struct, frozen=True):
    #: ``state`` comes from the state dict, and ``constant`` from the file.
    kind: Literal["state", "constant", "argument"]
    name: str
    is_parameter: bool = False
    tensor: Tensor | None = None
    #: For an argument that is no tensor: the encoded value that was baked in.
    value: Any = None
    requires_grad: bool = False


class Node(msgspec.Struct, frozen=True):
    """Nodes are numbered after the inputs. Arguments are encoded as in ``literals``."""

    op: str
    args: list[Any]
    kwargs: dict[str, Any]


class Graph(msgspec.Struct, frozen=True):
    inputs: int
    nodes: list[Node]
    output: Any


class OtherMesh(msgspec.Struct, frozen=True):
    sizes: dict[str, int]
    #: The name of a weight that lies on it.
    weight: str


class Program(msgspec.Struct, frozen=True):
    format: int
    torch: str
    mesh: dict[str, int]
    #: For each mesh in use: the name of each of its axes, and the axes of ``mesh`` that it spans.
    meshes: list[list[tuple[str, list[str]]]]
    inputs: list[Input]
    #: The first checks the inputs' sizes, and the last is the program. Between them lie the bodies
    #: of higher-order ops.
    graphs: list[Graph]
    in_spec: str
    out_spec: str
    #: None if the program is for inference, as all of format 1 are.
    training: Training | None = None
    #: If it was saved among real peers: a random name for that run, and the export's number.
    run: tuple[str, int] | None = None
    #: Further root meshes. ``roots`` has for each of ``meshes`` 0, or a number of these from 1 on.
    other_meshes: list[OtherMesh] = []
    roots: list[int] | None = None

    def meshes_by_root(self) -> list[tuple[int, list[tuple[str, list[str]]]]]:
        roots = [0] * len(self.meshes) if self.roots is None else self.roots
        return list(zip(roots, self.meshes, strict=True))


def constant_entry(index: int) -> str:
    return f"constants/{index}"


def write_program(path: Path, program: Program, constants: Mapping[str, bytes]) -> None:
    if sum(map(len, constants.values())) > MAX_BYTES:
        raise UsageError("cannot save more than 4 GiB of constants; make them persistent buffers")
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in {_INDEX: msgspec.json.encode(program), **constants}.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    write_files({path: data.getvalue()})


def read_program(path: Path) -> Program:
    with _opened(path) as archive:
        if _INDEX not in archive.namelist():
            raise FormatError(path, None, "not a program written by meshtrace.save")
        if archive.getinfo(_INDEX).file_size > MAX_INDEX_BYTES:
            raise FormatError(path, None, "its graph unpacks to more than the limit of 256 MiB")
        document = msgspec.json.decode(_unpack(archive, _INDEX), type=dict)
        version = document.get("format")
        if isinstance(version, int) and not 1 <= version <= PROGRAM_FORMAT:
            raise FormatError(path, None, newer_format("program", version, PROGRAM_FORMAT))
        return msgspec.convert(document | ({"training": None} if version == 1 else {}), Program)


def read_constants(path: Path, program: Program) -> dict[str, bytes]:
    """Return the bytes of each constant, by its name.

    Nothing is unpacked until all sizes are right.
    """
    wanted = {
        constant_entry(index): each
        for index, each in enumerate(program.inputs)
        if each.kind == "constant"
    }
    with _opened(path) as archive:
        sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
        for entry, each in wanted.items():
            if sizes.get(entry) != (size := _bytes_of(each.tensor)):
                held = sizes.get(entry, "none")
                raise ValueError(f"the constant {each.name} takes {size} bytes, and has {held}")
        if sum(sizes[entry] for entry in wanted) > MAX_BYTES:
            raise FormatError(path, None, "it unpacks to more than the limit of 4 GiB")
        return {each.name: _unpack(archive, entry) for entry, each in wanted.items()}


def _bytes_of(tensor: Tensor | None) -> int:
    dtype = tensor and vars(torch).get(tensor.dtype)
    if tensor is None or not isinstance(dtype, torch.dtype):
        raise ValueError("a constant has no dtype")
    return math.prod(msgspec.convert(tensor.shape, list[int])) * dtype.itemsize


def _unpack(archive: zipfile.ZipFile, name: str) -> bytes:
    """Unpack an entry, and no more than the size that it declares. zipfile can limit only two
    methods so.
    """
    entry = archive.getinfo(name)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is neither stored nor deflated")
    with archive.open(entry) as stream:
        return stream.read(entry.file_size)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except FormatError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise FormatError(path, None, f"cannot read it: {error.strerror}") from None
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError) as error:
        raise FormatError(path, None, f"damaged, or not a saved program: {error}") from None
