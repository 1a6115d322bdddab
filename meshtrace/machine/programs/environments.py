"""Programs that would set up an environment. The job runs in ours, so they only run commands."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from meshtrace.machine.programs.hosts import run_tasks
from meshtrace.machine.programs.options import split_options

_UV_SWITCHES = """
    active all-extras all-groups all-packages clear compile-bytecode dev exact frozen gui-script
    inexact isolated locked m managed-python module n native-tls no-active no-binary no-build
    no-build-isolation no-cache no-config no-default-groups no-dev no-editable no-env-file no-index
    no-managed-python no-progress no-project no-python-downloads no-sources no-sync offline only-dev
    preview q quiet refresh reinstall relocatable s script seed system-site-packages U upgrade v
    verbose allow-existing
""".split()  # noqa: SIM905


def nothing(words: Sequence[str]) -> int:
    return 0


def uv(words: Sequence[str]) -> int:
    before, command = split_options(words, _UV_SWITCHES)
    options, rest = split_options(command[1:], _UV_SWITCHES)
    if command[:1] == ["venv"]:
        (folder := Path(rest[0] if rest else ".venv", "bin")).mkdir(parents=True, exist_ok=True)
        (folder / "activate").touch()
    if command[:1] != ["run"] or not rest:
        return 0
    if options.keys() & {"m", "module"}:
        rest = [sys.executable, "-m", *rest]
    elif rest[0].endswith(".py") or options.keys() & {"s", "script"}:
        rest = [sys.executable, *rest]
    folder_first = ["env", "-C", (before | options).get("directory", ".")]
    if "env-file" in options:
        rest = ["sh", "-ac", '. "$0" && exec "$@"', os.path.abspath(options["env-file"]), *rest]
    return run_tasks([([*folder_first, *rest], {})])


def conda(words: Sequence[str]) -> int:
    if words[:1] != ["run"]:
        return 0
    _, command = split_options(words[1:], ("no-capture-output", "live-stream", "v", "verbose"))
    return run_tasks([(command, {})])
