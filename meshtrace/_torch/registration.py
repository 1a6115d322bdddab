"""Listing the dispatcher's ops and kernels, and adding kernels by the thousand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from meshtrace._torch.modes import Args, Kwargs, operands

has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
has_computed_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
_IN_PLACE_VIEWS = ("as_strided_", "squeeze_", "unsqueeze_", "t_", "transpose_")
_BACKENDS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def op_names(namespace: str) -> list[str]:
    names = torch._C._dispatch_get_all_op_names()
    return [name for name in names if name.startswith(f"{namespace}::")]


@cache
def aten_schemas() -> list[torch.FunctionSchema]:
    found = (name.partition(".") for name in op_names("aten"))
    return [torch._C._dispatch_find_schema_or_throw(n, each).schema() for n, _, each in found]


def full_name(schema: torch.FunctionSchema) -> str:
    return f"{schema.name}.{schema.overload_name}".removesuffix(".")


@cache
def op_named(name: str) -> OpOverload:
    """Return the op of a name such as ``aten::add.Tensor``."""
    namespace, _, rest = name.partition("::")
    short, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")


def changes_only_a_view(schema: torch.FunctionSchema) -> bool:
    """Return whether an op makes a view, or turns its operand into one."""
    aliases = (each.alias_info for each in schema.returns)
    is_view = any(alias is not None and not alias.is_write for alias in aliases)
    return is_view or schema.name.removeprefix("aten::") in _IN_PLACE_VIEWS


def has_cpu_kernel(op: OpOverload) -> bool:
    return has_computed_kernel(op.name(), "CPU") or has_kernel(op.name(), "SparseCPU")


@cache
def is_composite(op: OpOverload) -> bool:
    """Return whether an op is only made of others. A mode sees one where autograd is off."""
    return torch._C._dispatch_has_kernel(op.name()) and (
        has_kernel(op.name(), "CompositeImplicitAutograd") and not has_kernel(op.name(), "CUDA")
    )


def is_defined_in_python(op: OpOverload) -> bool:
    return bool(op._defined_in_python)


def takes_a_generator(op: OpOverload) -> bool:
    return any(each.name == "generator" for each in op._schema.arguments)


def with_generator_in_place(op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Move the keyword ``generator`` to its position, if the arguments reach that far."""
    names = [each.name for each in op._schema.arguments][: len(args)]
    if "generator" not in names:
        return args, kwargs
    others = {name: value for name, value in kwargs.items() if name != "generator"}
    return [kwargs.get(name, arg) for name, arg in zip(names, args, strict=True)], others


def run_on_backend(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run the kernel for the device of an op's first tensor, and none that lies above it."""
    keys = torch._C._dispatch_keys(operands(args, kwargs)[0])
    return op.redispatch(keys & _BACKENDS, *args, **kwargs)


@contextmanager
def library(namespace: str) -> Iterator[Callable[[str, str, Callable[..., object]], None]]:
    """Give a function that adds a kernel, from the op's name, the dispatch key and the kernel.

    It skips the bookkeeping of ``Library.impl``, which takes most of that method's time.
    """
    own = torch.library.Library(namespace, "IMPL")
    try:
        yield lambda name, key, kernel: own.m.impl(name, key, kernel, False)  # type: ignore[union-attr]
    finally:
        own._destroy()
