"""``meshtrace.record``: watching a step of the user's own job, on their cluster."""

import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch.groups import axis_sizes
from meshtrace._torch.version import format_version, require_supported_torch, torch_version
from meshtrace.api.observers import RECORDING
from meshtrace.capture.capturing import Capture
from meshtrace.capture.groups import DeclaredGroups
from meshtrace.capture.stream import Stream
from meshtrace.errors import MeshtraceError, UsageError
from meshtrace.ir import Finding
from meshtrace.ir.journal import Journal, JournalEntry
from meshtrace.ir.traces import GOLDEN_FORMAT
from meshtrace.records.headers import RECORD_FORMAT, RESTART_FOLDER, Header
from meshtrace.tracing.failures.failure import Raised

#: A later block in this process goes on where the last one for that file stopped.
_journals: dict[Path, Journal] = {}
_RUN = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID")
_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


@contextmanager
def record(folder: str | os.PathLike[str], mesh: DeviceMesh, name: str = "step") -> Iterator[None]:
    """Write this rank's collectives to a file in ``folder`` as they start; see ``meshtrace merge``.

    It communicates nothing itself and leaves the compiler alone.

    Args:
        folder: Where to write. A second block in one process adds to its file, and a job
            that its launcher restarted writes to ``restart-N`` inside it.
        mesh: The job's mesh, or a slice of it. Its axes name the groups.
        name: The name of the trace, and so of its golden.

    Example:
        >>> with meshtrace.record("records", mesh):
        ...     torch.distributed.barrier(mesh.get_group("tp"))
    """
    require_supported_torch()
    if not isinstance(mesh, DeviceMesh):
        raise UsageError(
            f"record takes a folder and the job's DeviceMesh, not a {type(mesh).__name__}"
        )
    if any(journal.sink for journal in _journals.values()):
        raise UsageError("meshtrace.record is already recording in this process")
    root = mesh._get_root_mesh()
    order = tuple(root.mesh.flatten().tolist())
    if sorted(order) != list(range(dist.get_world_size())):
        raise UsageError(
            f"record needs a mesh of all {dist.get_world_size()} ranks, or a slice of one; "
            f"this one has {len(order)}"
        )
    header = Header(
        format=RECORD_FORMAT,
        rank=dist.get_rank(),
        program=name,
        origin=Path(sys.argv[0]).stem or "job",
        torch=format_version(torch_version()),
        mesh=axis_sizes(root),
        mesh_ranks=None if list(order) == sorted(order) else order,
        axes=tuple(axis_sizes(root)),
        golden_format=GOLDEN_FORMAT,
        run=" ".join(os.environ.get(variable, "") for variable in _RUN),
    )
    restarts = (os.environ.get(variable, "") for variable in _RESTART_COUNTS)
    if count := sum(int(text) for text in restarts if text.isdecimal()):
        folder = Path(folder, RESTART_FOLDER.format(count))
    path = Path(folder, f"rank-{header.rank:05}.jsonl").absolute()
    resumed = path in _journals and path.exists()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not resumed:
            _keep_if_unfinished(path)
        file = path.open("ab" if resumed else "wb", buffering=0)
    except OSError as error:
        raise MeshtraceError(f"cannot write {path}: {error.strerror}") from None

    journal = _journals[path] = _journals[path] if resumed else Journal()
    capture = Capture(stream := Stream(DeclaredGroups(root), journal, None))
    for observer in RECORDING:
        capture.add(observer(stream))
    with file:
        if not resumed:
            file.write(msgspec.json.encode(header) + b"\n")
        journal.sink = file.write
        try:
            journal.add(JournalEntry(finished=False))
            with capture.installed(threads=False), capture.step():
                yield
        except Exception as error:
            raised = Raised.of(error)
            message = f"rank {header.rank} raised {raised}"
            finding = Finding.of("rank-failed", message, source=raised.source)
            journal.add(
                JournalEntry(finding=msgspec.structs.replace(finding, internals=raised.internals))
            )
            raise
        finally:
            journal.sink = None


def _keep_if_unfinished(path: Path) -> None:
    """Move a record aside if its run crashed, since that is the one that the user needs."""
    if path.exists() and not path.read_bytes().rstrip().endswith(b'"finished":true}'):
        names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))
