"""A step that a script declares: its function, its arguments, and all that these hold."""

import dataclasses
import functools
import inspect
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch.dispatch import pytree
from meshtrace._torch.frames import closure_of, is_user_file


def seed_everything() -> None:
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)


@dataclass(frozen=True)
class Step:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def reachable(self) -> Iterator[tuple[str, nn.Module | torch.Tensor]]:
        """Yield the modules and tensors that the step holds or is given, each with a name."""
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
        """Return the outermost modules.

        A single one gets no name, so that names match its state dict.
        """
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
        """Return the parameters that it reaches by another way than through a module."""
        return {name: each for name, each in self.reachable() if isinstance(each, nn.Parameter)}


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


def named_leaves(name: str, value: object, *, objects: int = 0) -> Iterator[tuple[str, object]]:
    """Yield the leaves of containers and dataclasses, with paths such as ``output['logits']``.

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
    """Return the leaves of a step's outputs, with their names.

    Other objects are opened only as a last resort: one beside the loss is usually a cache.
    """
    leaves = list(named_leaves("output", outputs))
    if any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for _, leaf in leaves):
        return leaves
    return list(named_leaves("output", outputs, objects=3))
