"""A job: the user's own launch command, and how to trace it."""

import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, get_args

from meshtrace.errors import UsageError, require_bool, require_one_of
from meshtrace.ir.budget import Policy
from meshtrace.ir.trace_json import MAX_STEPS
from meshtrace.worker.workloads import Command, Device, Outline, TraceBackend, Workload

_TORCHRUN, _OLD_LAUNCHER = "torch.distributed.run", "torch.distributed.launch"
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_EXAMPLE = "torchrun --nproc-per-node 8 train.py"
#: The options of torchrun that take no value, so that its script can be told without its parser.
_SWITCH = re.compile(
    r"-m|--(module|standalone|no.python|run.path|virtual.local.rank|use.env)|.*=.*"
)


class _Words(NamedTuple):
    env: dict[str, str]
    launcher: str | None
    rest: tuple[str, ...]

    @classmethod
    def of(cls, command: object, *, may_be_plain: bool = False) -> "_Words":
        words = list(split_command(command))
        env: dict[str, str] = {}
        while words and ((pair := _ASSIGNMENT.fullmatch(words[0])) or words[0] == "env"):
            env |= {pair[1]: pair[2]} if pair else {}
            words.pop(0)
        if not words:
            raise UsageError(f"a job needs its command, such as `{_EXAMPLE}`")
        program, *rest = words
        if Path(program).name == "torchrun":
            return cls(env, _TORCHRUN, tuple(rest))
        rest = rest[1:] if rest[:1] == ["-u"] else rest
        is_python = Path(program).name.startswith("python")
        if is_python and rest[:2] in (["-m", _TORCHRUN], ["-m", _OLD_LAUNCHER]):
            return cls(env, rest[1], tuple(rest[2:]))
        if is_python and may_be_plain:
            return cls(env, None, tuple(rest))
        raise UsageError(
            f"unknown launcher {program!r}: a job starts with torchrun, or with python -m "
            f"{_TORCHRUN}. Give the same script to that, as in `{_EXAMPLE}`."
        )

    @property
    def script(self) -> str:
        """The stem of the script, or the last part of the module's name."""
        words = iter(self.rest)
        for word in words:
            if not word.startswith("-"):
                is_file = word.endswith(".py") or os.sep in word
                return Path(word).stem if is_file else word.rpartition(".")[2]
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Job(Workload):
    """A launch command, with the options of ``meshtrace.job``.

    Attributes:
        command: The words of the command.
        name: Its name, which also names its golden.
        file: The file that defines it; empty for one from the command line.
        line: The line in that file.
        steps, device, backend, env, cwd, network, reference: As given to ``job``.
        allow, forbid, budgets: Likewise.

    Example:
        >>> job = meshtrace.job("torchrun --nproc-per-node 8 train.py --lr 0.1")
        >>> job.name, job.steps, job.command[-2:]
        ('train', 3, ('--lr', '0.1'))
    """

    command: tuple[str, ...]
    name: str = ""
    file: str = ""
    line: int = 1
    steps: int = 3
    device: Device = "cuda"
    backend: TraceBackend | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str = field(default_factory=os.getcwd)
    network: bool = False
    reference: tuple[str, ...] | None = None
    allow: Sequence[str] = ()
    forbid: Sequence[str] = ()
    budgets: Sequence[str] = ()
    #: Whether the name was given, so that a variable's does not replace it.
    _is_named: bool = field(default=False, repr=False)
    _module: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        words = _Words.of(self.command)
        if self.reference is not None:
            _Words.of(self.reference, may_be_plain=True)
        if not isinstance(self.name, str):
            raise UsageError(f"a job's name must be a string; got {self.name!r}")
        object.__setattr__(self, "name", self.name or words.script)
        if type(self.steps) is not int or not 1 <= self.steps <= MAX_STEPS:
            raise UsageError(f"steps must be a number from 1 to {MAX_STEPS:,}; got {self.steps!r}")
        require_one_of("device", self.device, get_args(Device))
        if self.backend is not None:
            require_one_of("backend", self.backend, get_args(TraceBackend))
        require_bool("network", self.network)
        if not isinstance(self.env, Mapping) or not all(
            isinstance(each, str) for pair in self.env.items() for each in pair
        ):
            raise UsageError(
                f'env must map strings to strings, such as {{"A": "1"}}; got {self.env!r}'
            )
        Policy.of(self.allow, self.forbid, self.budgets).check()

    def with_options(self, **options: Any) -> Self:
        """A copy with other options.

        Args:
            options: Any of the attributes.

        Example:
            >>> meshtrace.job("torchrun train.py").with_options(steps=5).steps
            5
        """
        for option in options.keys() & {"mesh", "compile"}:
            raise UsageError(f"--{option} is for programs; the job {self.name} chooses its own")
        return dataclasses.replace(self, **options)

    def outline(self, origin: str | None = None) -> Outline:
        """The job's name, place, command and policy.

        Args:
            origin: The name of its folder of goldens; by default the stem of its file.

        Example:
            >>> meshtrace.job("torchrun train.py", name="small").outline().name
            'small'
        """
        words = _Words.of(self.command)
        command = self._command(words)
        if self.reference is not None:
            reference = self._command(_Words.of(self.reference, may_be_plain=True))
            command = dataclasses.replace(command, reference=reference)
        origin = origin or (Path(self.file).stem if self.file else words.script)
        policy = Policy.of(self.allow, self.forbid, self.budgets)
        return Outline(
            self.name, origin, self.file, self.line, {}, policy, command, network=self.network
        )

    def _command(self, words: _Words) -> Command:
        return Command(
            launcher=words.launcher,
            words=words.rest,
            cwd=self.cwd,
            env={**self.env, **words.env},
            steps=self.steps,
            device=self.device,
            backend=self.backend,
        )

    def _home(self) -> str | None:
        return self._module

    def _held_as(self, variable: str) -> Self:
        return self if self._is_named else self.with_options(name=variable)


def job(
    command: str | Sequence[str | os.PathLike[str]],
    *,
    name: str | None = None,
    steps: int = 3,
    device: Device = "cuda",
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    reference: str | Sequence[str] | None = None,
    allow: Sequence[str] = (),
    forbid: Sequence[str] = (),
    budgets: Sequence[str] = (),
    backend: TraceBackend | None = None,
    network: bool = False,
) -> Job:
    """Name a launch command, so that it can be traced and checked wherever a program can.

    Args:
        command: The ``torchrun`` command, as a string or as a list of its words.
        name: By default the name of the variable that holds the job, or else the script's stem.
        steps: How many optimizer steps to run. A script that ends sooner is fine.
        device: ``"cuda"`` for the script to find its GPUs and NCCL, or ``"cpu"`` to find none.
        backend: ``"aot_eager"`` or ``"inductor"``, in place of what the script asks for.
        env: Variables to set for the script.
        cwd: The folder to run in, as seen from the file that defines the job; by default its own.
        network: Whether the script may open connections, as for streamed data.
        reference: For ``verify``, another ``torchrun`` or ``python`` command that must compute the
            same. By default it is this command on one rank.
        allow: Warnings to leave out, as for a program.
        forbid: Warnings to make errors.
        budgets: Rules such as ``"at most 2 GiB over tp"``, which the last step must keep.

    Example:
        >>> llama = meshtrace.job("torchrun --nnodes 64 --nproc-per-node 8 train.py", steps=4)
        >>> llama.steps, llama.device
        (4, 'cuda')
    """
    caller = sys._getframe(1)
    file = caller.f_code.co_filename
    folder = Path(file).absolute().parent if os.path.isfile(file) else Path.cwd()
    return Job(
        command=split_command(command),
        name="" if name is None else name,
        file=file if os.path.isfile(file) else "",
        line=caller.f_lineno,
        steps=steps,
        device=device,
        backend=backend,
        network=network,
        env={} if env is None else env,
        cwd=os.path.normpath(folder / (cwd or "")),
        reference=None if reference is None else split_command(reference),
        allow=allow,
        forbid=forbid,
        budgets=budgets,
        _is_named=name is not None,
        _module=caller.f_globals.get("__name__"),
    )
