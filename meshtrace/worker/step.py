"""The step that a builder returns: checking it, compiling it, and adding its backward."""

import dataclasses
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.export import ExportedProgram

from meshtrace._torch.dispatch import pytree
from meshtrace._torch.frames import closure_of, is_user_file
from meshtrace.errors import UsageError
from meshtrace.exporting.entry import FunctionModule, export
from meshtrace.worker.workloads import StepWorkload


def seed() -> None:
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)


@dataclass(frozen=True)
class Step:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def build(cls, builder: Callable[..., object], *mesh: DeviceMesh) -> "Step":
        seed()
        value = builder(*mesh)
        rule = (
            f"{'a program' if mesh else 'a reference'} must return (fn, args) or (fn, args, kwargs)"
        )
        if not isinstance(value, tuple | list) or len(value) not in (2, 3):
            size = f" of {len(value)}" if isinstance(value, tuple | list) else ""
            got = "None" if value is None else f"a {type(value).__name__}{size}"
            raise UsageError(f"{rule}, such as `return model, (x,)`; it returned {got}")
        fn, args, kwargs = value if len(value) == 3 else [*value, {}]
        if not callable(fn):
            raise UsageError(f"{rule}; fn must be callable, and it is a {type(fn).__name__}")
        if not isinstance(args, tuple | list):
            raise UsageError(
                f"{rule}; args must be a tuple, and it is a {_kind(args)}. "
                "One argument needs its comma: `return model, (x,)`"
            )
        if not isinstance(kwargs, Mapping):
            raise UsageError(f"{rule}; kwargs must be a dict, and it is a {_kind(kwargs)}")
        return cls(fn, tuple(args), dict(kwargs))

    def reachable(self) -> Iterator[tuple[str, nn.Module | torch.Tensor]]:
        """The modules and tensors that the step holds or is given, each with a name."""
        seen: dict[int, object] = {}

        def visit(
            name: str, value: object, depth: int
        ) -> Iterator[tuple[str, nn.Module | torch.Tensor]]:
            if id(value) in seen or depth > 6 or isinstance(value, DeviceMesh):
                return
            seen[id(value)] = value
            if isinstance(value, nn.Module | torch.Tensor):
                yield name, value
            else:
                for inner_name, inner in _held_by(name, value):
                    yield from visit(inner_name, inner, depth + 1)

        yield from visit("model", self.fn, 0)
        for name, value in self.named_arguments():
            yield from visit(name, value, 0)

    def named_arguments(self) -> list[tuple[str, object]]:
        return [*((f"args[{i}]", arg) for i, arg in enumerate(self.args)), *self.kwargs.items()]

    def modules(self) -> dict[str, nn.Module]:
        """The outermost modules. A single one gets no name, so that names match its state dict."""
        found = [(name, value) for name, value in self.reachable() if isinstance(value, nn.Module)]
        inner = {id(m) for _, root in found for m in root.modules() if m is not root}
        roots: dict[str, nn.Module] = {}
        for name, module in found:
            if id(module) not in inner:
                roots[f"{name}_{len(roots)}" if name in roots else name] = module
        return {"": next(iter(roots.values()))} if len(roots) == 1 else roots

    def tensors(self) -> dict[str, torch.Tensor]:
        found = {name: value for name, value in self.reachable() if isinstance(value, torch.Tensor)}
        for prefix, root in self.modules().items():
            found.update([*root.named_parameters(prefix), *root.named_buffers(prefix)])
        return found

    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that it reaches by another way than through a module."""
        return {name: each for name, each in self.reachable() if isinstance(each, nn.Parameter)}

    def require_values(self) -> None:
        for name, tensor in self.tensors().items():
            if tensor.is_meta:
                raise UsageError(
                    f"real ranks need values, and {name} is on the meta device. "
                    "Build the model on the CPU, at a size that fits."
                )

    def exported(self, program: StepWorkload) -> ExportedProgram:
        fn = self.fn
        if not (program.is_for_inference or isinstance(fn, nn.Module)):
            roots = {name.replace(".", "_"): root for name, root in self.modules().items()}
            fn = FunctionModule(fn, roots[""] if "" in roots else nn.ModuleDict(roots))
        return export(fn, self.args, self.kwargs, **program.compile_options)

    def compiled(self, program: StepWorkload, backend: str | None) -> Callable[[], object]:
        """The step's forward, compiled as the program says, or not at all with no backend."""
        fn = self.fn
        options = {**program.compile_options, "backend": backend}
        if backend is not None and program.compile == "export":
            fn = self.exported(program).module()
        if backend != "inductor":
            options = {key: options[key] for key in options if key not in ("mode", "options")}
        if backend is not None and program.compile == "whole":
            fn = torch.compile(fn, **options)
        elif backend is not None and program.compile == "blocks":
            blocks = [block for root in self.modules().values() for block in _blocks(root)]
            if not blocks:
                raise UsageError(
                    'compile="blocks" compiles the children of an nn.ModuleList or nn.ModuleDict, '
                    'and this step has none. Use compile="whole" or compile="manual".'
                )
            for block in blocks:
                if is_user_file(getattr(block.forward, "__code__", _blocks.__code__).co_filename):
                    block.compile(**options)
                else:
                    # Dynamo skips the frames of torch's own modules, and would compile the pieces.
                    block.forward = torch.compile(block.forward, **options)
        return functools.partial(fn, *self.args, **self.kwargs)


def _kind(value: object) -> str:
    return "Tensor" if isinstance(value, torch.Tensor) else type(value).__name__


def _held_by(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, list | tuple):
        yield from ((f"{name}.{index}", item) for index, item in enumerate(value))
    elif isinstance(value, dict):
        yield from ((f"{name}.{key}", item) for key, item in value.items())
    elif isinstance(value, functools.partial):
        yield from ((name, part) for part in (value.func, value.args, value.keywords))
    elif inspect.ismethod(value):
        yield name, value.__self__
    elif inspect.isfunction(value):
        yield name, getattr(value, "__wrapped__", None)
        yield from ((name, part) for part in (value.__defaults__, value.__kwdefaults__))
        code = value.__code__
        if is_user_file(code.co_filename):
            yield from closure_of(value).items()
            yield from ((variable, value.__globals__.get(variable)) for variable in code.co_names)
    elif not isinstance(value, type | torch.optim.Optimizer) and not inspect.ismodule(value):
        yield from getattr(value, "__dict__", {}).items()


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    containers = nn.ModuleList | nn.ModuleDict
    for child in module.children():
        if isinstance(module, containers) and not isinstance(child, containers):
            yield child
        else:
            yield from _blocks(child)


def named_leaves(name: str, value: object, *, objects: int = 0) -> Iterator[tuple[str, object]]:
    """The leaves of containers and dataclasses, with paths such as ``output['logits']``.

    ``objects`` is how many levels of other objects' attributes to look into.
    """
    for path, leaf in pytree.tree_flatten_with_path(value)[0]:
        leaf_name = name + pytree.keystr(path)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            parts = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
        elif (
            objects and hasattr(leaf, "__dict__") and not (callable(leaf) or torch.is_tensor(leaf))
        ):
            parts = vars(leaf)
        else:
            yield leaf_name, leaf
            continue
        for attribute, part in parts.items():
            yield from named_leaves(f"{leaf_name}.{attribute}", part, objects=max(objects - 1, 0))


def output_leaves(outputs: object) -> list[tuple[str, object]]:
    """Other objects are opened only as a last resort: one beside the loss is usually a cache."""
    leaves = list(named_leaves("output", outputs))
    if any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for _, leaf in leaves):
        return leaves
    return list(named_leaves("output", outputs, objects=3))


def run_backward(
    outputs: object, gradient: Callable[[torch.Tensor], torch.Tensor] = torch.ones_like
) -> None:
    """From all-ones gradients of every output that requires one."""
    roots = [
        leaf
        for _, leaf in output_leaves(outputs)
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad
    ]
    if roots:
        torch.autograd.backward(roots, [gradient(root) for root in roots])
