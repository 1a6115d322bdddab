"""Arguments that several commands take, and the parsing of values."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from meshtrace.errors import UsageError
from meshtrace.estimating.hardware import known_hardware
from meshtrace.ir import ERROR_CODES, WARNING_CODES
from meshtrace.ir.budget import Policy
from meshtrace.ir.trace_json import MAX_WORLD
from meshtrace.tracing.choosing.chooser import RankChoice
from meshtrace.workloads.jobs import Job
from meshtrace.workloads.launchers.commands import split_command

_TARGET_HELP = (
    "file.py, file.py::name, a folder of such files, a saved trace (.json), or -- and then a "
    "launch command."
)

Targets = Annotated[
    list[str], typer.Argument(metavar="TARGET...", help=_TARGET_HELP, show_default=False)
]
OneTarget = Annotated[
    list[str], typer.Argument(metavar="TARGET", help=_TARGET_HELP, show_default=False)
]
Format = Annotated[str | None, typer.Option("--format", help="text, json or github.")]
JsonOutput = Annotated[Path | None, typer.Option("-o", "--output", help="Save as JSON.")]
Watch = Annotated[
    bool, typer.Option("--watch", help="Run again whenever a file that a workload reads changes.")
]
HARDWARE_HELP = f"{', '.join(known_hardware())}, or a TOML file."
OptionalHardware = Annotated[
    str | None, typer.Option("--hardware", metavar="NAME|FILE", help=HARDWARE_HELP)
]
GoldenDir = Annotated[
    str | None,
    typer.Option("--golden-dir", metavar="DIR", help="Where goldens lie (default: golden_graphs)."),
]


def targets(
    words: Sequence[str], name: str | None, reference: str | None = None
) -> list[str | Job]:
    """Return the targets.

    The words after ``--`` are a command, unless they are all files of targets.
    """
    arguments = sys.argv[1:]
    command = arguments[arguments.index("--") + 1 :] if "--" in arguments else []
    files = [Path(word.partition("::")[0]) for word in command]
    if all(file.is_dir() or file.suffix in (".py", ".json", ".jsonl") for file in files):
        if name is not None:
            raise UsageError("--name names a command, which goes after `--`")
        if reference is not None:
            raise UsageError("--reference is for a command after `--`; in a file, give reference=")
        return list(words)
    whole = shlex.split(command[0]) if len(command) == 1 else command
    other = None if reference is None else split_command(reference)
    return [*words[: -len(command)], Job(command=tuple(whole), name=name or "", reference=other)]


def require_separator(arguments: Sequence[str]) -> None:
    if "torchrun" in arguments and "--" not in arguments and not Path("torchrun").exists():
        at = arguments.index("torchrun")
        right = shlex.join(["meshtrace", *arguments[:at], "--", *arguments[at:]])
        raise UsageError(f"a command goes after `--`: {right}")


def one_target(words: Sequence[str], name: str | None) -> str | Job:
    first, *more = targets(words, name)
    if more:
        raise UsageError("this takes one target. A command goes after `--`, and its options too.")
    return first


def split_commas(values: Sequence[str] | None) -> list[str]:
    return [word for value in values or () for word in re.split(r"[,\s]+", value) if word]


def policy(forbid: Sequence[str] | None, allow: Sequence[str] | None) -> Policy:
    return Policy(allow=_rules(allow), forbid=_rules(forbid))


def _rules(values: Sequence[str] | None) -> tuple[str, ...]:
    """Split the values of a flag into rules.

    Commas or spaces part rules, but the words of a scope stay with their code.
    """
    rule = r"[^,\s]+(?:\s+(?:in|at)\s+[^,\s]+)*"
    rules: list[str] = []
    for text in ",".join(values or ()).split(","):
        found = re.findall(rule, text)
        are_rules = all(each.split()[0] in (*WARNING_CODES, *ERROR_CODES) for each in found[1:])
        rules += found if are_rules else [text]  # Reading it will say what a rule looks like.
    return tuple(rules)


def parse_ranks(text: str | None) -> RankChoice | None:
    if text is None:
        return None
    if text == "auto":
        return "auto"
    if text == "all":
        return "all"
    spans = [re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part) for part in split_commas([text])]
    ends = [(int(span[1]), int(span[2] or span[1])) for span in spans if span]
    if not ends or len(ends) < len(spans) or not all(a <= b < MAX_WORLD for a, b in ends):
        raise UsageError(f"--ranks takes auto, all or a list such as 0,4-7; got {text!r}")
    return [rank for first, last in ends for rank in range(first, last + 1)]


def check_output(path: Path | None, flag: str = "-o") -> None:
    if path is not None and path.suffix in (".py", ".golden", ".toml"):
        raise UsageError(f"{flag} must not overwrite {path}; for a trace, use a .json file")
