"""What jobs and programs have in common. This loads no torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from meshtrace.errors import UsageError
from meshtrace.tracing.plans import Plan
from meshtrace.verifying.quantities import Tolerance
from meshtrace.workloads.launchers.commands import Command

Device = Literal["cpu", "cuda"]


@dataclass(frozen=True, kw_only=True)
class Outline:
    """What the calling process knows of a workload. It holds none of the user's objects."""

    plan: Plan
    #: The command whose launcher makes the plan's Launch. None if the plan already has one.
    command: Command | None = None
    #: What ``verify`` compares it with, if not with itself on one rank.
    reference: "Outline | None" = None
    tolerance: Tolerance = field(default_factory=Tolerance)

    def with_package(self, package: str) -> "Outline":
        """Return it with a stand-in for a package that needs CUDA."""
        machine = replace(self.plan.machine, packages=(*self.plan.machine.packages, package))
        reference = self.reference and self.reference.with_package(package)
        return replace(self, plan=replace(self.plan, machine=machine), reference=reference)


class Workload(ABC):
    """Anything that can be traced: a program or a job."""

    name: str
    file: str

    @abstractmethod
    def with_options(self, **options: Any) -> Self: ...

    @abstractmethod
    def _outline(self, origin: str | None = None) -> Outline:
        """Return its plan, with what else the caller needs.

        ``origin`` names its folder of goldens. By default that is the stem of its file.
        """

    @abstractmethod
    def _home(self) -> str | None:
        """Return the name of the module that defines it, if that is known."""

    def _held_as(self, variable: str) -> Self:
        """Return it with the name that it gets from the variable that holds it."""
        return self.with_options(name=variable)


def require_workload(value: object) -> Workload:
    if not isinstance(value, Workload):
        raise UsageError(
            f"expected a program, got {type(value).__name__}: decorate the builder with "
            '@meshtrace.program(mesh={"tp": 2}), and pass it without calling it'
        )
    return value


class LoadedFile(NamedTuple):
    outlines: list[Outline]
    #: The names of workloads that the file holds, and that were not chosen.
    other_names: list[str]
