"""Collectives that the dispatcher does not show: inside custom ops and higher-order ops.

A mode is off while the op that it intercepted runs, so we run the body ourselves with it on.
"""

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import fx

from meshtrace._torch import patches
from meshtrace._torch.comm_ops import NAMESPACES, communicates
from meshtrace._torch.dispatch import (
    OPDEFS,
    DispatchKey,
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    tree_leaves,
    tree_map_only,
)
from meshtrace._torch.frames import is_user_file
from meshtrace._torch.modes import Args, Kwargs, LocalMode, operands
from meshtrace.capture.stream import Stream

_COLLECTIVE_NAME = re.compile(
    r"(all_?(gather|reduce)|reduce_scatter|all_?to_?all|batch_isend_irecv|_?c10d)\w*"
    r"|i?send|i?recv|barrier|broadcast|redistribute|full_tensor"
)
_AMBIGUOUS_NAMES = {"gather", "scatter", "reduce"}


#: Kernels that the user's code gave to ``Library.impl``, by op and dispatch key.
_kernels: dict[str, dict[str, Callable[..., Any]]] = {}


def remembering_kernels() -> AbstractContextManager[None]:
    """The dispatcher does not give a Python kernel back."""

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        def impl(
            library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any
        ) -> None:
            original(library, op_name, fn, dispatch_key, **options)
            file = getattr(getattr(inspect.unwrap(fn), "__code__", None), "co_filename", "<>")
            if is_user_file(file) and not options.get("with_keyset"):
                name = op_name if isinstance(op_name, str) else op_name.name()
                name = name if "::" in name else f"{library.ns}::{name}"
                _kernels.setdefault(name, {})[dispatch_key or library.dispatch_key] = fn

        return impl

    return patches.CUSTOM_KERNELS.applied(wrap)


@cache
def _python_kernel(op: OpOverload) -> Callable[..., Any] | None:
    if not isinstance(op, OpOverload) or op.namespace in NAMESPACES:
        return None
    kernels: dict[Any, Callable[..., Any]] = dict(_kernels.get(op.name(), {}))
    if definition := OPDEFS.get(op.name()):
        # Each is a wrapper, whose closure holds the function that was registered.
        for device, wrapper in definition._backend_fns.items():
            kernels[device] = inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"]
    keys = ("cpu", "CPU", None, "CompositeExplicitAutograd", "cuda", "CUDA")
    return next((kernels[key] for key in keys if key in kernels), None)


@cache
def kernel_communicates(op: OpOverload) -> bool:
    """Whether a custom op's Python kernel, or code that it can reach, names a collective."""
    pending: list[Any] = [_python_kernel(op)]
    seen = set()
    while pending:
        function = pending.pop()
        function = inspect.unwrap(
            getattr(function, "__func__", getattr(function, "func", function))
        )
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        if not is_user_file(function.__code__.co_filename):
            if function.__module__.startswith("torch.distributed") and _is_collective(function):
                return True
            continue
        names = _names_in(function.__code__)
        if any(map(_COLLECTIVE_NAME.fullmatch, names)):
            return True
        values = [
            *inspect.getclosurevars(function).nonlocals.values(),
            *(function.__globals__.get(name) for name in names),
        ]
        members = (inspect.getattr_static(value, name, None) for value in values for name in names)
        pending += [*values, *members]
    return False


def _is_collective(function: Callable[..., Any]) -> bool:
    name = function.__name__
    return name in _AMBIGUOUS_NAMES or bool(_COLLECTIVE_NAME.fullmatch(name))


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*inner)


def run_kernel(
    mode: LocalMode, stream: Stream, op: OpOverload, args: Args, kwargs: Kwargs
) -> object:
    kernel = _python_kernel(op)
    assert kernel is not None
    try:
        with mode:
            return kernel(*args, **kwargs)
    except Exception as error:
        if not any(isinstance(tensor, FakeTensor) for tensor in operands(args, kwargs)):
            raise
        stream.report(
            "unknown-collective",
            f"{op} communicates, and its kernel does not run on fake tensors "
            f'({type(error).__name__}). Set tensors="real" on the program.',
        )
        return op(*args, **kwargs)


def may_communicate(value: object) -> bool:
    """For an op, a graph, or the callable that a higher-order op is given."""
    if isinstance(value, OpOverload):
        return communicates(value) or kernel_communicates(value)
    graph = getattr(value, "graph_module", value)
    if isinstance(graph, fx.GraphModule):
        return any(node_may_communicate(node) for node in graph.graph.nodes)
    return callable(value) and not isinstance(value, type | torch.Tensor)


def node_may_communicate(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    if not isinstance(node.target, HigherOrderOperator):
        return isinstance(node.target, OpOverload) and may_communicate(node.target)
    return any(
        may_communicate(getattr(node.graph.owning_module, str(arg.target), None))
        if isinstance(arg, fx.Node) and arg.op == "get_attr"
        else isinstance(arg, OpOverload) and may_communicate(arg)
        for arg in tree_leaves((node.args, node.kwargs))
    )


def run_higher_order(
    mode: LocalMode, stream: Stream, op: HigherOrderOperator, args: Args, kwargs: Kwargs
) -> object:
    name = op.name()
    bodies = [arg for arg in tree_leaves((args, kwargs)) if may_communicate(arg)]
    if not bodies or name.startswith("flex_attention"):
        return op(*args, **kwargs)
    if name == "invoke_subgraph":
        with mode:
            return args[0](*args[2:])
    if name == "cond" and (taken := _value_of(args[0])) is not None:
        with mode:
            return args[1 if taken else 2](*args[3])
    if any(isinstance(body, OpOverload) for body in bodies):
        # with_effects, auto_functionalized and their like: Python that calls the op it is given.
        with mode:
            return op.py_kernels[DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
    if any(isinstance(tensor, FakeTensor) for tensor in operands(args, kwargs)):
        stream.report(
            "unknown-collective",
            f"{name} holds collectives, and which of them run is not known on fake tensors. "
            'Set tensors="real" on the program.',
        )
        return op(*args, **kwargs)

    def observed(body: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            with mode:
                return body(*inputs)

        return run

    args, kwargs = tree_map_only(may_communicate, observed, (args, kwargs))
    return op(*args, **kwargs)


def _value_of(predicate: object) -> bool | None:
    value = predicate.constant if isinstance(predicate, FakeTensor) else predicate
    return None if value is None or isinstance(value, torch.SymBool) else bool(value)
