"""What a TARGET on the command line stands for."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshtrace.errors import UsageError, not_one_of
from meshtrace.ir import Trace
from meshtrace.ir.trace_json import read_traces
from meshtrace.workloads.jobs import Job

_NOT_PROGRAMS = re.compile(r"[._].*|test_.*|.*_test\.py|conftest\.py|setup\.py")


@dataclass(frozen=True, slots=True)
class Target:
    """One file, one program or job in it, or a command."""

    path: Path
    name: str | None = None
    #: Found in a folder, where a file without programs is no mistake.
    optional: bool = False
    #: A job from the command line, which no file holds.
    job: Job | None = None

    @property
    def is_saved(self) -> bool:
        return self.path.suffix.lower() in (".json", ".jsonl")

    def saved(self) -> list[Trace]:
        traces = read_traces(self.path)
        chosen = [trace for trace in traces if self.name in (None, trace.program)]
        if not chosen:
            names = (trace.program for trace in traces)
            raise UsageError(f"{self.path}: {not_one_of('program', self.name, names)}")
        return chosen


def find_targets(arguments: Sequence[str | Job]) -> list[Target]:
    """Return the targets that the arguments name.

    Each program is named once, however the arguments overlap.
    """
    unique: dict[tuple[Path, str | None], Target] = {}
    for argument in arguments:
        for target in _expand(argument):
            unique.setdefault((target.path.resolve(), target.name), target)
    return [t for (path, name), t in unique.items() if name is None or (path, None) not in unique]


def _expand(argument: str | Job) -> list[Target]:
    if isinstance(argument, Job):
        return [Target(Path(), argument.name, job=argument)]
    file, separator, name = argument.partition("::")
    target = Target(Path(file), name if separator else None)
    if not file or not os.path.exists(file):
        hint = " To name a program, write file.py::name." if ":" in file else ""
        hint = " A command goes after `--`." if file.endswith("torchrun") else hint
        raise UsageError(
            f"{file!r} does not exist. Give a .py file, a folder or a saved trace.{hint}"
        )
    if target.path.is_dir():
        if separator:
            raise UsageError(f"{file} is a folder; to name a program, write file.py::{name}")
        if found := [Target(path, optional=True) for path in _program_files(target.path)]:
            return found
        raise UsageError(f"there is no file with a @meshtrace.program or a meshtrace.job in {file}")
    if target.path.suffix != ".py" and not target.is_saved:
        raise UsageError(f"{file} is neither a Python file (.py) nor a saved trace (.json)")
    return [target]


def _program_files(folder: Path) -> Iterator[Path]:
    """Yield the files below a folder that may define a workload.

    Loading a file runs it, so a script that cannot define a program is left alone.
    """
    for path in sorted(folder.iterdir()):
        if _NOT_PROGRAMS.fullmatch(path.name):
            continue
        if path.is_dir():
            if not path.is_symlink() and not (path / "pyvenv.cfg").exists():
                yield from _program_files(path)
        elif path.suffix == ".py" and defines_programs(path):
            yield path


def defines_programs(path: Path) -> bool:
    try:
        return (
            re.search(
                rb"program\w*\s*\(|meshtrace(\.job\s*\(| import [^#]*?\bjob\b)", path.read_bytes()
            )
            is not None
        )
    except OSError:
        return True  # Loading it will say what is wrong.
