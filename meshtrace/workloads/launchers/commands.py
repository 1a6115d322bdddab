"""A job's launch command, split into its words and variables. This loads no torch."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshtrace.errors import UsageError

_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_EXAMPLE = "torchrun --nproc-per-node 8 train.py"
_TORCHRUN = re.compile(r"(.*/)?torchrun|torch\.distributed\.(run|launch)")
#: The options of torchrun that take no value, so that its script can be told without its parser.
_SWITCH = re.compile(
    r"-m|--(module|standalone|no.python|run.path|virtual.local.rank|use.env)|.*=.*"
)
_SCRIPT = re.compile(r"[^-][^=\s]*\.(py|sh|slurm|sbatch)")


@dataclass(frozen=True, kw_only=True)
class Command:
    words: tuple[str, ...]
    cwd: str
    env: Mapping[str, str]

    @property
    def name(self) -> str:
        """The stem of the script, or the last part of the module's name."""
        script = _script_among(self.words)
        is_file = _SCRIPT.fullmatch(script) or os.sep in script
        return Path(script).stem if is_file else script.rpartition(".")[2]


def parse_command(given: object, *, cwd: str, env: Mapping[str, str]) -> Command:
    words, env = list(split_command(given)), dict(env)
    while words and ((pair := _ASSIGNMENT.fullmatch(words[0])) or _is_plain_env(words)):
        env |= {pair[1]: pair[2]} if pair else {}
        words.pop(0)
    if not words or not words[0]:
        raise UsageError(f"a job needs its command, such as `{_EXAMPLE}`")
    if any("\0" in word for word in (*words, *env, *env.values())):
        raise UsageError("a job's command and variables cannot hold a null character")
    return Command(words=tuple(words), cwd=cwd, env=env)


def _is_plain_env(words: Sequence[str]) -> bool:
    return words[0] == "env" and not "".join(words[1:2]).startswith("-")


def _script_among(given: Sequence[str]) -> str:
    """Return the word that names the job, as far as can be told without running the command."""
    words = iter(given)
    if any(_TORCHRUN.fullmatch(word) for word in words):
        for word in words:
            if not word.startswith("-"):
                return word
            if word != "--" and not _SWITCH.fullmatch(word):
                next(words, None)
    for before, word in zip(("", *given), given, strict=False):
        if _SCRIPT.fullmatch(word) or (before in ("-m", "--module") and "=" not in word):
            return word
    return given[0]


def split_command(command: object) -> tuple[str, ...]:
    if isinstance(command, str):
        try:
            return tuple(shlex.split(command.replace("\\\n", " ")))
        except ValueError as error:
            raise UsageError(f"cannot read the command {command!r}: {error}") from None
    if not isinstance(command, Sequence) or not all(
        isinstance(word, str | os.PathLike) for word in command
    ):
        raise UsageError(f'a command is a string such as "{_EXAMPLE}", or a list of its words')
    return tuple(map(str, command))
