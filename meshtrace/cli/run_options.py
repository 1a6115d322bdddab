"""The options of every command that runs a workload."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, get_args

from typer import Option

from meshtrace.api.settings import Given
from meshtrace.cli import options as opt
from meshtrace.errors import UsageError, require_one_of
from meshtrace.machine.specs import TraceBackend
from meshtrace.workloads.programs import CompileMode, check_mesh
from meshtrace.workloads.workload import Device

_RULE_HELP = "CODE, 'CODE in MODULE' or 'CODE at FILE'."
#: Those that decide which schedule is traced, and so which golden it is held against.
_OF_THE_SCHEDULE = ("ranks", "mesh", "compile", "device", "steps", "name", "backend")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    ranks: Annotated[str | None, Option(help="auto (default), all, or a list such as 0,4-7.")] = (
        None
    )
    mesh: Annotated[
        list[str] | None, Option(help="Resize mesh axes, such as tp=8 or dp=2,tp=8.")
    ] = None
    compile: Annotated[
        str | None, Option(help=f"Override the mode: {', '.join(get_args(CompileMode))}.")
    ] = None
    device: Annotated[str | None, Option(help="Override the device: cpu, cuda.")] = None
    steps: Annotated[
        int | None, Option(metavar="N", help="A job's optimizer steps (default: 3).")
    ] = None
    until: Annotated[
        int | None,
        Option(metavar="STEP", help="Follow a job's loop this far (default: 1000; 0: not at all)."),
    ] = None
    name: Annotated[str | None, Option(help="A command's name (default: its script's stem).")] = (
        None
    )
    backend: Annotated[
        str | None, Option(help="aot_eager or inductor (default: the program's or job's own).")
    ] = None
    real: Annotated[
        bool, Option("--real", help="Run on gloo, for communication that depends on values.")
    ] = False
    network: Annotated[
        bool, Option("--network", help="Let your code open connections, as for streamed data.")
    ] = False
    forbid: Annotated[
        list[str] | None, Option(metavar="RULE", help=f"Make a warning an error: {_RULE_HELP}")
    ] = None
    allow: Annotated[
        list[str] | None, Option(metavar="RULE", help=f"Leave a warning out: {_RULE_HELP}")
    ] = None
    timeout: Annotated[float | None, Option(metavar="S", help="Seconds that a rank may take.")] = (
        None
    )
    verbose: Annotated[
        bool, Option("--verbose", help="For a rank that failed, show all that torch said.")
    ] = False
    full: Annotated[
        bool, Option("--full", help="Show every step, rank and finding, and not only a screenful.")
    ] = False
    format: opt.Format = None

    def given(self, **more: Any) -> Given:
        return Given(
            ranks=opt.parse_ranks(self.ranks),
            overrides=self._overrides(),
            real=self.real,
            policy=opt.policy(self.forbid, self.allow),
            timeout=self.timeout,
            verbose=self.verbose,
            is_full=self.full,
            format=self.format,
            **more,
        )

    def flags_of_the_schedule(self) -> list[str]:
        """Return the flags that another command must repeat, to trace the same schedule."""
        values = {name: getattr(self, name) for name in _OF_THE_SCHEDULE}
        values["mesh"] = ",".join(self.mesh or ())
        flags = [word for name, each in values.items() if each for word in (f"--{name}", str(each))]
        return flags + [f"--{name}" for name in ("real", "network") if getattr(self, name)]

    def _overrides(self) -> dict[str, Any]:
        counts = {"steps": self.steps, "until": self.until}
        overrides: dict[str, Any] = {name: n for name, n in counts.items() if n is not None}
        if self.network:
            overrides["network"] = True
        for word in opt.split_commas(self.mesh):
            if not (pair := re.fullmatch(r"([^=]+)=(-?[0-9]{1,9})", word)):
                raise UsageError(f"--mesh takes axis=size, such as tp=8 or dp=2,tp=8; got {word!r}")
            overrides.setdefault("mesh", {})[pair[1]] = int(pair[2])
            check_mesh(overrides["mesh"])
        for name, what, choices in (
            ("compile", "compile mode", CompileMode),
            ("device", "device", Device),
            ("backend", "backend", TraceBackend),
        ):
            if (value := getattr(self, name)) is not None:
                require_one_of(what, value, get_args(choices))
                overrides[name] = value
        return overrides


def with_run_options(*, but: Sequence[str] = ()) -> Callable[[Callable[..., None]], Any]:
    """Give a command these options. It gets them together, as its first argument."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        _, *own = inspect.signature(command).parameters.values()
        shared = [p for p in inspect.signature(RunOptions).parameters.values() if p.name not in but]

        @functools.wraps(command)
        def call(**given: Any) -> None:
            command(RunOptions(**{each.name: given.pop(each.name) for each in shared}), **given)

        call.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
        return call

    return decorate
