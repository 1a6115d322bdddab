"""A program: how to build one training step on a mesh, and how to trace it."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from meshtrace._torch.frames import source_name
from meshtrace.errors import UsageError, require_bool, require_one_of
from meshtrace.ir.budget import Budget, Policy
from meshtrace.ir.trace_json import MAX_WORLD
from meshtrace.machine.specs import Machine, TraceBackend
from meshtrace.tracing.plans import Plan, lazy
from meshtrace.verifying.quantities import Tolerance
from meshtrace.workloads.workload import Device, Outline, Workload

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

CompileMode = Literal["whole", "blocks", "manual", "export"]
Tensors = Literal["fake", "real"]
Builder = Callable[["DeviceMesh"], tuple[Any, ...]]

_SCRIPT = lazy("workloads.program_script:run")
_HINTS = (
    lazy("tracing.choosing.uneven_shards:UnevenShards"),
    lazy("tracing.choosing.rank_reads:RankDependence"),
)
_COMPILE_OPTIONS = ("dynamic", "fullgraph", "backend", "mode", "options")
_EXPORT_OPTIONS = ("strict", "dynamic_shapes", "training")


def check_mesh(mesh: object) -> None:
    example = 'such as mesh={"dp": 2, "tp": 4}'
    if not isinstance(mesh, Mapping) or not mesh:
        raise UsageError(f"mesh must map axis names to sizes, {example}; got {mesh!r}")
    for axis, size in mesh.items():
        if not isinstance(axis, str) or not axis:
            raise UsageError(f"a mesh axis needs a name, {example}; got {axis!r}")
        if type(size) is not int or size < 1:
            raise UsageError(f"mesh axis {axis!r} needs a whole size of 1 or more; got {size!r}")
    if (world := math.prod(mesh.values())) > MAX_WORLD:
        raise UsageError(f"the mesh has {world:,} ranks; the limit is {MAX_WORLD:,}")


def check_tolerance(rtol: object, atol: object) -> None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise UsageError(f"{name} must be a number of 0 or more; got {value!r}")


@dataclass(frozen=True, eq=False)
class Program(Workload):
    """A builder of one training step, with the options of ``@meshtrace.program``.

    Calling it calls the builder, so one program can be built from another.

    Attributes:
        build: The function of the mesh.
        name: Its name, which also names its golden.
        file: The file that defines it.
        line: The line in that file.
        mesh, compile, compile_options, backward, tensors, device: As given to ``program``.
        backend, network, reference, rtol, atol, allow, forbid, budgets: Likewise.

    Example:
        >>> tp_mlp.name, tp_mlp.mesh, tp_mlp.compile
        ('tp_mlp', {'dp': 2, 'tp': 2}, 'whole')
    """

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
    allow: Sequence[str] = ()
    forbid: Sequence[str] = ()
    budgets: Sequence[str] = ()
    backend: TraceBackend = field(default="aot_eager", kw_only=True)
    network: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_mesh(self.mesh)
        for budget in map(
            Budget.parse, Policy.of(self.allow, self.forbid, self.budgets).check().budgets
        ):
            if budget.axis is not None:
                require_one_of("mesh axis", budget.axis, self.mesh)
        check_tolerance(self.rtol, self.atol)
        require_one_of("compile mode", self.compile, get_args(CompileMode))
        require_one_of("value for tensors", self.tensors, get_args(Tensors))
        require_one_of("device", self.device, get_args(Device))
        require_one_of("backend", self.backend, get_args(TraceBackend))
        if not isinstance(self.compile_options, Mapping):
            raise UsageError('compile_options must be a dict, such as {"dynamic": True}')
        for option in self.compile_options:
            valid = _EXPORT_OPTIONS if self.compile == "export" else _COMPILE_OPTIONS
            require_one_of(f"option for compile={self.compile!r}:", option, valid)
        require_bool("backward", self.backward)
        require_bool("network", self.network)
        if self.reference is not None and not callable(self.reference):
            raise UsageError("reference must be a function that returns (fn, args)")

    def __call__(self, mesh: "DeviceMesh") -> tuple[Any, ...]:
        return self.build(mesh)

    def with_options(self, **options: Any) -> Self:
        """A copy with other options.

        Args:
            options: Any of the attributes. ``mesh`` may resize some axes and leave the rest.

        Example:
            >>> tp_mlp.with_options(mesh={"tp": 8}, compile="manual").mesh
            {'dp': 2, 'tp': 8}
        """
        for name in ("steps", "until"):  # A folder may hold jobs too, for which these were given.
            options.pop(name, None)
        if "mesh" in options:
            check_mesh(options["mesh"])
            for axis in options["mesh"]:
                require_one_of(f"axis of {self.name}'s mesh", axis, self.mesh)
            options["mesh"] = {**self.mesh, **options["mesh"]}
        if (options.get("compile", self.compile) == "export") != (self.compile == "export"):
            options.setdefault("compile_options", {})  # The two take different options.
        return dataclasses.replace(self, **options)

    @property
    def _is_for_inference(self) -> bool:
        return self.compile == "export" and not self.compile_options.get("training")

    def _outline(self, origin: str | None = None) -> Outline:
        has_data = self.tensors == "real"
        machine = Machine(
            has_data=has_data,
            has_gpus=self.device == "cuda",
            has_placeholders=not has_data,
            backend=self.backend,
        )
        plan = Plan(
            name=self.name,
            script=_SCRIPT,
            machine=machine,
            observers=_HINTS,
            network=self.network,
            weight_copies=2,  # Each rank builds the whole model, and then has gradients.
            origin=origin or Path(self.file).stem,
            source=source_name(self.file, self.line),
            policy=Policy.of(self.allow, self.forbid, self.budgets),
        ).on_mesh(self.mesh)
        alone = dataclasses.replace(plan.on_one_rank(), script=_SCRIPT.bind(builder="reference"))
        return Outline(
            plan=plan,
            reference=Outline(plan=alone) if self.reference else None,
            tolerance=Tolerance(self.rtol, self.atol),
        )

    def _home(self) -> str | None:
        return getattr(self.build, "__module__", None)


def program(
    mesh: Mapping[str, int] | None = None,
    *,
    compile: CompileMode = "whole",
    compile_options: Mapping[str, Any] | None = None,
    backward: bool = True,
    tensors: Tensors = "fake",
    device: Device = "cpu",
    reference: Callable[[], tuple[Any, ...]] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    allow: Sequence[str] = (),
    forbid: Sequence[str] = (),
    budgets: Sequence[str] = (),
    backend: TraceBackend = "aot_eager",
    network: bool = False,
) -> Callable[[Builder], Program]:
    """Mark a builder: a function of a DeviceMesh that returns ``(fn, args[, kwargs])``.

    The builder runs once on each rank, identically seeded. The step that is traced is
    ``fn(*args, **kwargs)`` and its backward.

    Args:
        mesh: Axis names to sizes. Ranks are laid out row-major.
        compile: What to compile: the ``"whole"`` step, its ``"blocks"``, only what it compiles
            itself (``"manual"``), or its ``"export"``.
        compile_options: Passed to ``torch.compile``, or to ``meshtrace.export``.
        backward: Whether to add a backward from all-ones gradients of the outputs.
        tensors: ``"fake"`` for shapes without data, or ``"real"`` for code that reads values.
        device: ``"cpu"``, or ``"cuda"`` for the collectives that GPUs would run.
        reference: For ``verify``, a function that returns the step of a single process.
        rtol: For ``verify``, the relative tolerance.
        atol: For ``verify``, the absolute tolerance.
        allow: Warnings to leave out, as ``CODE``, ``CODE in MODULE`` or ``CODE at FILE:LINE``.
        forbid: Warnings to make errors, in the same forms.
        budgets: Rules such as ``"at most 2 GiB over tp"``.
        backend: The compiler whose schedule is traced: ``"aot_eager"`` or ``"inductor"``.
        network: Whether the builder and the step may open connections.

    Returns:
        A decorator that makes a Program.

    Example:
        >>> @meshtrace.program(mesh={"dp": 8}, compile="manual")
        ... def summed(mesh):
        ...     return torch.distributed.all_reduce, (torch.ones(4),)
        >>> print(meshtrace.trace(summed).collectives()[0])
        all_reduce(sum) dp  f32[4] -> f32[4]
    """
    if mesh is None or callable(mesh):
        raise UsageError('a program needs a mesh: write @meshtrace.program(mesh={"tp": 2})')
    check_mesh(mesh)

    def mark(build: Builder) -> Program:
        inner = inspect.unwrap(getattr(build, "func", build))
        name = getattr(inner, "__name__", type(inner).__name__)
        try:
            inspect.signature(build).bind("mesh")
        except TypeError:
            raise UsageError(
                f"a program is a function of one argument: write `def {name}(mesh):`"
            ) from None
        code = getattr(inner, "__code__", None)
        return Program(
            build,
            name,
            file=code.co_filename if code else name,
            line=code.co_firstlineno if code else 1,
            mesh=dict(mesh),
            compile=compile,
            compile_options={} if compile_options is None else compile_options,
            backward=backward,
            tensors=tensors,
            device=device,
            reference=reference,
            rtol=rtol,
            atol=atol,
            allow=allow,
            forbid=forbid,
            budgets=budgets,
            backend=backend,
            network=network,
        )

    return mark
