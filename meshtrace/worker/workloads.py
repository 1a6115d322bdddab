"""What runs on a rank. ``tracing`` has the classes that users make these with."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

from meshtrace.ir.budget import Policy

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

CompileMode = Literal["whole", "blocks", "manual", "export"]
Tensors = Literal["fake", "real"]
Device = Literal["cpu", "cuda"]
TraceBackend = Literal["aot_eager", "inductor"]
Builder = Callable[["DeviceMesh"], tuple[Any, ...]]


def main_backend(backends: Iterable[str | None]) -> str | None:
    """Of several compilers, a trace is named for the one that changes most."""
    return max(backends, key=(None, "eager", "aot_eager", "inductor").index, default=None)


@dataclass(frozen=True, slots=True, kw_only=True)
class Command:
    """The part of a job that its ranks need."""

    #: The module that torchrun stands for, or None for plain Python, and its arguments.
    launcher: str | None
    words: tuple[str, ...]
    cwd: str
    env: Mapping[str, str]
    steps: int
    device: Device
    #: None leaves it to the script.
    backend: TraceBackend | None = None
    #: What ``verify`` compares it with, if not with itself on one rank.
    reference: "Command | None" = None


@dataclass(frozen=True, slots=True)
class Outline:
    """What the calling process must know of a workload. It holds none of the user's objects."""

    name: str
    #: The stem of its file, which names the folder of its goldens.
    origin: str
    file: str
    line: int
    mesh: dict[str, int]
    policy: Policy
    #: For a job, whose mesh is empty here, since only running it tells what that is.
    command: Command | None = None
    #: Whether its ranks are to write a tape.
    measures: bool = False
    #: Whether its code may open connections.
    network: bool = False

    @property
    def world_size(self) -> int:
        return math.prod(self.mesh.values())


class Workload(ABC):
    """Anything that can be traced: a program or a job."""

    name: str

    @abstractmethod
    def outline(self, origin: str | None = None) -> Outline: ...

    @abstractmethod
    def with_options(self, **options: Any) -> Self: ...

    def _home(self) -> str | None:
        """The module that defines it, where that is known."""
        return None

    def _held_as(self, variable: str) -> Self:
        """With the name that it gets from the variable of a file that holds it."""
        return self.with_options(name=variable)


@dataclass(frozen=True, eq=False)
class StepWorkload(Workload, ABC):
    """The part of a program that a rank needs: a builder of one step, and how to run that."""

    build: Builder
    name: str
    file: str
    line: int
    mesh: Mapping[str, int]
    compile: CompileMode = "whole"
    compile_options: Mapping[str, Any] = field(default_factory=dict)
    backward: bool = True
    tensors: Tensors = "fake"
    device: Device = "cpu"
    reference: Callable[[], tuple[Any, ...]] | None = None
    rtol: float | None = None
    atol: float | None = None
    backend: TraceBackend = field(default="aot_eager", kw_only=True)
    network: bool = field(default=False, kw_only=True)

    @property
    def is_for_inference(self) -> bool:
        return self.compile == "export" and not self.compile_options.get("training")

    def _home(self) -> str | None:
        return getattr(self.build, "__module__", None)
