"""A saved program: a zip file with ``program.json`` and the raw bytes of its constants."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from meshtrace.errors import FormatError
from meshtrace.ir.files import write_files
from meshtrace.ir.trace_json import newer_format

PROGRAM_FORMAT = 1
MAX_BYTES = 4 << 30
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


class Node(msgspec.Struct, frozen=True):
    """Nodes are numbered after the inputs. Arguments are encoded as in ``literals``."""

    op: str
    args: list[Any]
    kwargs: dict[str, Any]


class Graph(msgspec.Struct, frozen=True):
    inputs: int
    nodes: list[Node]
    output: Any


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


def write_program(path: Path, program: Program, constants: Mapping[str, bytes]) -> None:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in {_INDEX: msgspec.json.encode(program), **constants}.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    write_files({path: data.getvalue()})


def read_program(path: Path) -> tuple[Program, dict[str, bytes]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise FormatError(path, None, "it unpacks to more than the limit of 4 GiB")
            files = {name: archive.read(name) for name in archive.namelist()}
        if _INDEX not in files:
            raise FormatError(path, None, "not a program written by meshtrace.save")
        document = msgspec.json.decode(files.pop(_INDEX), type=dict)
        version = document.get("format")
        if isinstance(version, int) and version != PROGRAM_FORMAT:
            raise FormatError(path, None, newer_format("program", version, PROGRAM_FORMAT))
        return msgspec.convert(document, Program), files
    except FormatError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise FormatError(path, None, f"cannot read it: {error.strerror}") from None
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError) as error:
        raise FormatError(path, None, f"damaged, or not a saved program: {error}") from None
