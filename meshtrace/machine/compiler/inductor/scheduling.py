"""Running Inductor up to the end of its scheduler, and no further."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import fx

from meshtrace._torch import patches
from meshtrace._torch.comm_ops import role_of
from meshtrace._torch.dispatch import tree_leaves, tree_map_only
from meshtrace._torch.inductor import (
    FLEX_OPS,
    GraphLowering,
    TensorBox,
    V,
    compile_fx,
    compile_fx_inner,
    config,
    fallback_handler,
    lowerings,
)
from meshtrace.capture.higher_order import node_may_communicate
from meshtrace.ir.traces import GraphKind
from meshtrace.machine.compiler.inductor import passes
from meshtrace.machine.compiler.inductor.buckets import Originals
from meshtrace.machine.compiler.inductor.ordering import reorder

Compiled = Callable[..., object]
_Orders = dict[fx.Graph, list[fx.Node]]


class _Scheduled(BaseException):
    """Inductor would wrap an Exception in an error of its own."""

    def __init__(self, orders: _Orders) -> None:
        self.orders = orders


def compile_with_inductor(
    module: fx.GraphModule,
    inputs: list[Any],
    options: Mapping[str, object],
    *,
    make_runner: Callable[[GraphKind, fx.GraphModule], Compiled],
    warn: Callable[[str], None],
    lowers_all: bool = True,
) -> Compiled:
    """Compile a graph with Inductor, up to its scheduler.

    The backward is compiled when it first runs, under the options of that moment. Lowering a
    graph that has no collective can only show an error, so that is left out without ``lowers_all``.
    """

    def inner_compile(graph: fx.GraphModule, examples: list[Any], **kwargs: Any) -> Compiled:
        for message in passes.left_out():
            warn(message)
        _schedule(graph, examples, kwargs, lowers_all=lowers_all)
        return make_runner("aot_backward" if kwargs.get("is_backward") else "aot_forward", graph)

    patched = {**options, **passes.WITHOUT_KERNELS}
    return compile_fx(module, inputs, inner_compile=inner_compile, config_patches=patched)  # type: ignore[arg-type, return-value]


def _schedule(
    module: fx.GraphModule, inputs: list[Any], kwargs: Mapping[str, Any], *, lowers_all: bool
) -> None:
    """The passes change the graph in place, and then it gets the scheduler's order."""
    originals = {name: Originals(each.graph) for name, each in _graph_modules(module)}
    orders: _Orders = {}
    try:
        with _up_to_the_scheduler(), nullcontext() if lowers_all else _only_with_collectives():
            compile_fx_inner(module, inputs, **kwargs)
    except _Scheduled as scheduled:
        orders = scheduled.orders
    for name, each in _graph_modules(module):
        originals.get(name, Originals(fx.Graph())).pass_on(each.graph)
        if each.graph in orders:
            reorder(each.graph, orders[each.graph])
            each.recompile()


def _graph_modules(module: fx.GraphModule) -> list[tuple[str, fx.GraphModule]]:
    return [(name, m) for name, m in module.named_modules() if isinstance(m, fx.GraphModule)]


@contextmanager
def _up_to_the_scheduler() -> Iterator[None]:
    def leave(lowering: GraphLowering) -> NoReturn:
        raise _Scheduled(dict(_orders(lowering)))

    with ExitStack() as stack:
        stack.enter_context(config.patch(passes.runnable_options()))
        stack.enter_context(passes.without_peers())
        schedule = patches.INDUCTOR_SCHEDULE
        stack.enter_context(schedule.applied_at("compile_to_module", lambda _: leave))
        stack.enter_context(schedule.applied_at("has_triton", lambda _: lambda: True))
        stack.enter_context(_plain_kernels())
        yield


def _only_with_collectives() -> AbstractContextManager[None]:
    def wrap(original: Callable[..., object]) -> Callable[..., object]:
        def run(lowering: Any, *args: object) -> object:
            graphs = (each.graph for _, each in _graph_modules(lowering.module))
            has_calls = any(_has_to_do_with_peers(node) for each in graphs for node in each.nodes)
            if not (has_calls or hasattr(lowering, "parent")):
                raise _Scheduled({})
            return original(lowering, *args)

        return run

    return patches.INDUCTOR_SCHEDULE.applied_at("run", wrap)


def _has_to_do_with_peers(node: fx.Node) -> bool:
    return node_may_communicate(node) or role_of(node.target) == "wait"


def _orders(lowering: Any) -> Iterator[tuple[fx.Graph, list[fx.Node]]]:
    """A subgraph has a scheduler of its own, which only the writing of code would start."""
    with V.set_graph_handler(lowering):
        lowering.init_wrapper_code()
        lowering._update_scheduler()
        kernels = [part.node for each in lowering.scheduler.nodes for part in each.get_nodes()]
        nodes = (getattr(kernel, "fx_node", None) for kernel in kernels)
        own = (n for n in nodes if n is not None and n.graph is lowering.graph)
        yield lowering.graph, list(filter(_has_to_do_with_peers, own))
        for kernel in filter(None, kernels):
            for subgraph in kernel.get_subgraphs():
                yield from _orders(subgraph.graph)


def _plain_kernels() -> AbstractContextManager[object]:
    stack = ExitStack()
    if patches.INDUCTOR_KERNELS.is_wanted():
        stack.enter_context(patches.INDUCTOR_KERNELS.applied_at("apply", lambda _: lambda *a: None))
        stack.enter_context(
            mock.patch.dict(lowerings, dict.fromkeys(FLEX_OPS, _lower_as_one_kernel))
        )
    return stack


def _lower_as_one_kernel(*args: object, **kwargs: object) -> object:
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, TensorBox)]
    results = iter(fallback_handler(_opaque_kernel(), add_to_fallback_set=False)(tensors))
    return tree_map_only(torch.Tensor, lambda _: next(results), V.graph.current_node.meta["val"])


@cache
def _opaque_kernel() -> Any:
    """Return an op that reads its inputs, and gives what the node that is being lowered gives."""

    @torch.library.custom_op("meshtrace::opaque_kernel", mutates_args=())
    def kernel(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        values = tree_leaves(V.graph.current_node.meta["val"])
        return [
            torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=each.device)
            for each in values
            if isinstance(each, torch.Tensor)
        ]

    kernel.register_fake(kernel._init_fn)
    return kernel._opoverload
