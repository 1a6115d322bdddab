"""A folder with a small script for each of our programs, which goes first on the PATH."""

import os
import shlex
import sys
from pathlib import Path

from meshtrace.machine.programs.gpu_tools import TOOLKIT

#: The function that each program runs, which takes its arguments and returns its status.
_PROGRAMS = {
    "nvidia-smi": "gpu_tools:nvidia_smi",
    "nvcc": "gpu_tools:nvcc",
    **{name: f"slurm:{name}" for name in ("srun", "sbatch", "salloc", "scontrol", "sinfo")},
    **dict.fromkeys(("squeue", "scancel", "sacct"), "environments:nothing"),
    **{name: f"hosts:{name}" for name in ("hostname", "ssh", "pdsh")},
    "uv": "environments:uv",
    **dict.fromkeys(("conda", "mamba", "micromamba"), "environments:conda"),
    **dict.fromkeys(("module", "ml"), "environments:nothing"),
}
#: Ranks find the first of these groups, and with GPUs the second. The rest are for launch commands.
_FOR_RANKS = ("sbatch", "scontrol", "sinfo", "squeue", "scancel", "sacct")
_OF_CUDA = ("nvidia-smi", "nvcc")


def folder_in(root: str, *, for_launching: bool) -> str:
    return f"{root}/{'launching' if for_launching else 'programs'}"


def variables_for(root: str, path: str) -> dict[str, str]:
    """Return the variables by which a rank finds its programs. ``path`` is its PATH so far."""
    ours = folder_in(root, for_launching=False)
    return {
        TOOLKIT: f"{root}/cuda",
        "PATH": path if ours in path else os.pathsep.join([ours, path]),
    }


def install_programs(root: str) -> None:
    """Write the programs into a server's scratch folder."""
    launching, of_ranks = (Path(folder_in(root, for_launching=each)) for each in (True, False))
    for folder in (launching, of_ranks, of_cuda := Path(root, "cuda", "bin")):
        folder.mkdir(parents=True)
    home = str(Path(__file__).parents[3])
    for name, function in _PROGRAMS.items():
        module, _, main = function.partition(":")
        code = (
            f"import sys; sys.path.append({home!r}); from {__package__}.{module} import {main}; "
            f"sys.exit({main}(sys.argv[1:]))"
        )
        script = (of_cuda if name in _OF_CUDA else launching) / name
        write_script(script, [sys.executable, "-P", "-c", code])
        if name in _FOR_RANKS:
            (of_ranks / name).symlink_to(script)
    (launching / "activate").touch()  # for conda's `source activate NAME`
    (launching / ".interpreter").symlink_to(os.path.realpath(sys.executable))


def write_script(path: Path, words: list[str]) -> None:
    """Write a program that runs these words, followed by its own arguments."""
    path.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n'))
    path.chmod(0o755)
