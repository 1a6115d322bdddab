"""Collectives in the bodies of higher-order ops, such as the branches of ``torch.cond``.

A mode is off while the op that it intercepted runs, so we run the body ourselves with it on.
"""

from collections.abc import Callable, Iterator

import torch
from torch import fx

from meshtrace._torch.comm_ops import communicates
from meshtrace._torch.dispatch import (
    DispatchKey,
    HigherOrderOperator,
    OpOverload,
    tree_leaves,
    tree_map_only,
)
from meshtrace._torch.modes import Args, Kwargs, LocalMode, operands
from meshtrace._torch.storages import has_data
from meshtrace.capture.custom_ops import python_kernel
from meshtrace.capture.kernel_names import names_a_collective
from meshtrace.capture.stream import Stream


def _suspects(value: object) -> Iterator[object]:
    """Yield what may communicate in an op, a graph, or a higher-order op's function."""
    graph = getattr(value, "graph_module", value)
    if isinstance(value, OpOverload):
        if communicates(value) or python_kernel(value):
            yield value
    elif isinstance(graph, fx.GraphModule):
        yield from (each for node in graph.graph.nodes for each in _suspects_of_node(node))
    elif callable(value) and not isinstance(value, type | torch.Tensor):
        yield value


def _suspects_of_node(node: fx.Node) -> Iterator[object]:
    if isinstance(node.target, OpOverload):
        yield from _suspects(node.target)
    elif isinstance(node.target, HigherOrderOperator):
        for arg in tree_leaves((node.args, node.kwargs)):
            if isinstance(arg, fx.Node) and arg.op == "get_attr":
                yield from _suspects(getattr(node.graph.owning_module, str(arg.target), None))
            elif isinstance(arg, OpOverload):
                yield from _suspects(arg)


def may_communicate(value: object) -> bool:
    return any(True for _ in _suspects(value))


def node_may_communicate(node: fx.Node) -> bool:
    return any(True for _ in _suspects_of_node(node))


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
    if name == "cond" and (taken := _value_of(args[0], stream)) is not None:
        with mode:
            return args[1 if taken else 2](*args[3])
    if any(isinstance(body, OpOverload) for body in bodies):
        # with_effects, auto_functionalized and their like are Python that calls the op it is given.
        with mode:
            return op.py_kernels[DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
    if any(_is_unknown(tensor, stream) for tensor in operands(args, kwargs)):
        _report_undecided(stream, name, [each for body in bodies for each in _suspects(body)])
        return op(*args, **kwargs)

    def watched(body: Callable[..., object]) -> Callable[..., object]:
        def run(*inputs: object) -> object:
            with mode:
                return body(*inputs)

        return run

    args, kwargs = tree_map_only(may_communicate, watched, (args, kwargs))
    return op(*args, **kwargs)


def _report_undecided(stream: Stream, name: str, suspects: list[object]) -> None:
    on_gpus = stream.fake_backend != "gloo"
    kernels = [python_kernel(s, on_gpus) if isinstance(s, OpOverload) else None for s in suspects]
    is_certain = any(kernel is None or names_a_collective(kernel) for kernel in kernels)
    stream.report(
        "unknown-collective" if is_certain else "unseen-kernel",
        f"{name} holds {'collectives' if is_certain else 'custom ops'}, and which of them run is "
        + stream.fitted("not known on blank tensors. To find out, {real tensors}."),
    )


def _is_unknown(tensor: torch.Tensor, stream: Stream) -> bool:
    return not has_data(tensor) or bool(stream.is_made_up(tensor))


def _value_of(predicate: object, stream: Stream) -> bool | None:
    if isinstance(predicate, torch.Tensor) and _is_unknown(predicate, stream):
        return None
    return None if isinstance(predicate, torch.SymBool) else bool(predicate)
