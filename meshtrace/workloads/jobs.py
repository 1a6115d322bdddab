"""A job: the user's own launch command, and how to trace it."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, get_args

from meshtrace._torch.frames import source_name
from meshtrace.errors import UsageError, require_bool, require_one_of
from meshtrace.ir.budget import Policy
from meshtrace.ir.trace_json import MAX_STEPS
from meshtrace.machine.specs import Machine, TraceBackend
from meshtrace.tracing.plans import Plan, lazy
from meshtrace.workloads.launchers.commands import Command, parse_command, split_command
from meshtrace.workloads.workload import Device, Outline, Workload

_SCRIPT = lazy("workloads.job_script:run")
_HINTS = (lazy("tracing.choosing.rank_tests:RankTests"),)
#: Copies of a weight that training needs: itself, its gradient, a bucket, and Adam's two.
_TRAINING_COPIES = 5
UNTIL = 1000


@dataclass(frozen=True, eq=False, kw_only=True)
class Job(Workload):
    """A launch command, with the options of ``meshtrace.job``.

    Attributes:
        command: The words of the command.
        name: Its name, which also names its golden.
        file: The file that defines it; empty for one from the command line.
        line: The line in that file.
        steps, until, device, backend, env, cwd, network, reference: As given to ``job``.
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
    until: int = UNTIL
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
    #: Its own and its reference's.
    _commands: tuple[Command, Command | None] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise UsageError(f"a job's name must be a string; got {self.name!r}")
        if type(self.steps) is not int or not 1 <= self.steps <= MAX_STEPS:
            raise UsageError(f"steps must be a number from 1 to {MAX_STEPS:,}; got {self.steps!r}")
        if type(self.until) is not int or self.until < 0:
            raise UsageError(f"until must be the number of a step, or 0; got {self.until!r}")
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
        parse = partial(parse_command, cwd=self.cwd, env=self.env)
        reference = None if self.reference is None else parse(self.reference)
        object.__setattr__(self, "_commands", (parse(self.command), reference))
        object.__setattr__(self, "name", self.name or self._commands[0].name)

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

    def _outline(self, origin: str | None = None) -> Outline:
        command, reference = self._commands
        plan = Plan(
            name=self.name,
            script=_SCRIPT,
            machine=Machine(has_gpus=self.device == "cuda", backend=self.backend),
            observers=_HINTS,
            steps=self.steps,
            until=self.until,
            network=self.network,
            weight_copies=_TRAINING_COPIES,
            origin=origin or (Path(self.file).stem if self.file else command.name),
            source=source_name(self.file, self.line) if self.file else None,
            policy=Policy.of(self.allow, self.forbid, self.budgets),
        )
        theirs = Outline(plan=plan, command=reference) if reference else None
        return Outline(plan=plan, command=command, reference=theirs)

    def _home(self) -> str | None:
        return self._module

    def _held_as(self, variable: str) -> Self:
        return self if self._is_named else self.with_options(name=variable)


def job(
    command: str | Sequence[str | os.PathLike[str]],
    *,
    name: str | None = None,
    steps: int = 3,
    until: int = UNTIL,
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
        command: The launch command, as a string or as a list of its words.
        name: By default the name of the variable that holds the job, or else the script's stem.
        steps: How many optimizer steps to trace. A script that ends sooner is fine.
        until: The step to which the loop is then followed, before the script's ending is run.
            With 0 the script is stopped after the traced steps.
        device: ``"cuda"`` for the script to find its GPUs and NCCL, or ``"cpu"`` to find none.
        backend: ``"aot_eager"`` or ``"inductor"``, in place of what the script asks for.
        env: Variables to set for the script.
        cwd: The folder to run in, as seen from the file that defines the job; by default its own.
        network: Whether the script may open connections, as for streamed data.
        reference: For ``verify``, another command that must compute the same. By default it is
            this command on one rank.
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
        until=until,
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
