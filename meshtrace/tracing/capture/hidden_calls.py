"""Collectives that the dispatcher does not show: inside custom ops and higher-order ops.

A mode is off while the op that it intercepted runs, so we run the body ourselves with it on.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from meshtrace.tracing.capture.comm_ops import communicates
from meshtrace.tracing.capture.mode import operands
from meshtrace.tracing.user_code import is_user_file

if TYPE_CHECKING:
    from meshtrace.tracing.capture.recorder import Recorder

_COLLECTIVE_NAME = re.compile(
    r"(all_?(gather|reduce)|reduce_scatter|all_?to_?all|batch_isend_irecv|_?c10d)\w*"
    r"|i?send|i?recv|barrier|broadcast|redistribute|full_tensor"
)
_AMBIGUOUS_NAMES = {"gather", "scatter", "reduce"}


@cache
def _python_kernel(op: Any) -> Callable[..., Any] | None:
    definition = OPDEFS.get(op._schema.name) if isinstance(op, torch._ops.OpOverload) else None
    return None if definition is None else definition._init_fn


@cache
def kernel_communicates(op: Any) -> bool:
    """Whether a ``torch.library.custom_op``, or a function that it calls, names a collective."""
    kernel = _python_kernel(op)
    if kernel is None or op.namespace in ("device_mesh", "_dtensor"):
        return False
    pending, seen = [kernel], set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        if not is_user_file(function.__code__.co_filename):
            if function.__module__.startswith("torch.distributed") and _is_collective(function):
                return True
            continue
        names = _names_in(function.__code__)
        values = [
            *inspect.getclosurevars(function).nonlocals.values(),
            *(function.__globals__.get(name) for name in names),
        ]
        if any(map(_COLLECTIVE_NAME.fullmatch, names)):
            return True
        modules = [value for value in values if inspect.ismodule(value)]
        pending += filter(callable, [*values, *(vars(m).get(n) for m in modules for n in names)])
    return False


def _is_collective(function: Callable[..., Any]) -> bool:
    name = function.__name__
    return name in _AMBIGUOUS_NAMES or bool(_COLLECTIVE_NAME.fullmatch(name))


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*inner)


def run_kernel(
    recorder: "Recorder", op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    kernel = _python_kernel(op)
    assert kernel is not None
    try:
        with recorder:
            return kernel(*args, **kwargs)
    except Exception as error:
        if not any(isinstance(tensor, FakeTensor) for tensor in operands(args, kwargs)):
            raise
        recorder.report(
            "unknown-collective",
            f"{op} communicates, and its kernel does not run on fake tensors "
            f'({type(error).__name__}). Set tensors="real" on the program.',
        )
        return op(*args, **kwargs)


def may_communicate(value: Any) -> bool:
    """For an op, a graph, or the callable that a higher-order op is given."""
    if isinstance(value, torch._ops.OpOverload):
        return communicates(value) or kernel_communicates(value)
    graph = getattr(value, "graph_module", value)
    if isinstance(graph, fx.GraphModule):
        return any(node_may_communicate(node) for node in graph.graph.nodes)
    return callable(value) and not isinstance(value, type | torch.Tensor)


def node_may_communicate(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return isinstance(node.target, torch._ops.OpOverload) and may_communicate(node.target)
    return any(
        may_communicate(getattr(node.graph.owning_module, arg.target, None))
        if isinstance(arg, fx.Node) and arg.op == "get_attr"
        else isinstance(arg, torch._ops.OpOverload) and may_communicate(arg)
        for arg in tree_leaves((node.args, node.kwargs))
    )


def run_higher_order(
    recorder: "Recorder", op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    name = op.name()
    bodies = [arg for arg in tree_leaves((args, kwargs)) if may_communicate(arg)]
    if not bodies or name.startswith("flex_attention"):
        return op(*args, **kwargs)
    if name == "invoke_subgraph":
        with recorder:
            return args[0](*args[2:])
    if name == "cond" and (taken := _value_of(args[0])) is not None:
        with recorder:
            return args[1 if taken else 2](*args[3])
    if any(isinstance(body, torch._ops.OpOverload) for body in bodies):
        # with_effects, auto_functionalized and their like: Python that calls the op it is given.
        with recorder:
            return op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
    if any(isinstance(tensor, FakeTensor) for tensor in operands(args, kwargs)):
        recorder.report(
            "unknown-collective",
            f"{name} holds collectives, and which of them run is not known on fake tensors. "
            'Set tensors="real" on the program.',
        )
        return op(*args, **kwargs)

    def observed(body: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            with recorder:
                return body(*inputs)

        return run

    args, kwargs = tree_map_only(may_communicate, observed, (args, kwargs))
    return op(*args, **kwargs)


def _value_of(predicate: Any) -> bool | None:
    value = predicate.constant if isinstance(predicate, FakeTensor) else predicate
    return None if value is None or isinstance(value, torch.SymBool) else bool(value)
