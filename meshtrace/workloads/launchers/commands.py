"""Splitting a launch command, and choosing its launcher. This loads no torch."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshtrace.errors import UsageError
from meshtrace.tracing.plans import Lazy, lazy

_TORCHRUN, _OLD_LAUNCHER = "torch.distributed.run", "torch.distributed.launch"
_RUN_TORCHRUN = lazy("workloads.launchers.torchrun:torchrun")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_EXAMPLE = "torchrun --nproc-per-node 8 train.py"
#: The options of torchrun that take no value, so that its script can be told without its parser.
_SWITCH = re.compile(
    r"-m|--(module|standalone|no.python|run.path|virtual.local.rank|use.env)|.*=.*"
)


@dataclass(frozen=True, kw_only=True)
class Command:
    #: It is called with ``words``, in the job's folder and with its variables.
    launcher: Lazy
    words: tuple[str, ...]
    cwd: str
    env: Mapping[str, str]
    #: The word that names the script or the module, as far as can be told without the launcher.
    script: str = "job"

    @property
    def name(self) -> str:
        """The stem of the script, or the last part of the module's name."""
        is_file = self.script.endswith(".py") or os.sep in self.script
        return Path(self.script).stem if is_file else self.script.rpartition(".")[2]


def parse_command(
    given: object, *, cwd: str, env: Mapping[str, str], has_gpus: bool, may_be_plain: bool = False
) -> Command:
    """Split a command, and choose its launcher.

    ``may_be_plain`` also accepts ``python script.py``, which is one rank with no launcher.
    """
    words, env = list(split_command(given)), dict(env)
    while words and ((pair := _ASSIGNMENT.fullmatch(words[0])) or words[0] == "env"):
        env |= {pair[1]: pair[2]} if pair else {}
        words.pop(0)
    if not words:
        raise UsageError(f"a job needs its command, such as `{_EXAMPLE}`")
    module, rest = _launcher_module(*words, may_be_plain=may_be_plain)
    launcher = _RUN_TORCHRUN.bind(module=module, has_gpus=has_gpus)
    return Command(launcher=launcher, words=rest, cwd=cwd, env=env, script=_script_among(rest))


def _launcher_module(
    program: str, *rest: str, may_be_plain: bool
) -> tuple[str | None, tuple[str, ...]]:
    """Return the module of torch's that reads the command, and the words that it gets."""
    if Path(program).name == "torchrun":
        return _TORCHRUN, rest
    rest = rest[1:] if rest[:1] == ("-u",) else rest
    is_python = Path(program).name.startswith("python")
    if is_python and rest[:2] in (("-m", _TORCHRUN), ("-m", _OLD_LAUNCHER)):
        return rest[1], rest[2:]
    if is_python and may_be_plain:
        return None, rest
    raise UsageError(
        f"unknown launcher {program!r}: a job starts with torchrun, or with python -m "
        f"{_TORCHRUN}. Give the same script to that, as in `{_EXAMPLE}`."
    )


def _script_among(given: Sequence[str]) -> str:
    words = iter(given)
    for word in words:
        if not word.startswith("-"):
            return word
        if word != "--" and not _SWITCH.fullmatch(word):
            next(words, None)
    return "job"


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
