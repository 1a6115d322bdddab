"""Running the graphs of a compiled region node by node, so that each collective has its origin."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import msgspec
from torch import fx, nn

from meshtrace._torch.frames import frame_running, last_user_line, printed_frames
from meshtrace._torch.modes import operands, with_hooks_resting
from meshtrace.capture.causes import NODE_KEY
from meshtrace.capture.events import (
    GraphEntered,
    GraphLeft,
    NodeRan,
    RegionEntered,
    RunningNode,
    TensorsConsumed,
)
from meshtrace.capture.higher_order import node_may_communicate
from meshtrace.capture.members import MEMBERS_KEY
from meshtrace.capture.sites import Region, RegionCall, Site
from meshtrace.capture.stream import Stream
from meshtrace.ir import Cause
from meshtrace.ir.traces import GraphKind

#: One step of a path as Dynamo writes it: ``.name``, ``[0]``, ``['key']`` or ``getattr(..., 'x')``.
_PATH_STEP = re.compile(r"""\.(\w+)|\[(-?\d+)\]|\[['"]([^'"]*)['"]\]|, ['"]([^'"]*)['"]\)""")
_TORCHS_OPS = ("aten", "prims", "_c10d_functional", "_dtensor")


@dataclass(frozen=True, slots=True)
class _Origin:
    """Where a node was written. The path, such as ``L['self'].mlp``, is from the region's frame."""

    path: str | None
    source: str | None

    @classmethod
    def of(cls, meta: Mapping[str, Any]) -> "_Origin":
        stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
        frames = printed_frames(meta.get("stack_trace") or "")
        # A module's own __call__ only passes the call on; its caller says more.
        callers = [frame for frame in frames if frame.name != "__call__"]
        path = list(stack.values())[-1][0] if stack else None
        return cls(path, last_user_line(callers) or last_user_line(frames))


def _is_torchs(node: fx.Node) -> bool:
    """A custom op, or a higher-order one, may run Python of the user's."""
    return getattr(node.target, "namespace", "aten") in _TORCHS_OPS


def module_paths(module: fx.GraphModule) -> set[str]:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    stacks = (node.meta.get("nn_module_stack") or {} for graph in graphs for node in graph.nodes)
    return {path for stack in stacks for path, _ in stack.values()}


class GraphRunner(fx.Interpreter):
    """Runs one graph of a region, and tells the stream which node is at work.

    ``prune`` may leave out nodes of an AOT graph, as long as the others, and those that take a
    node's place, keep their names.
    """

    def __init__(
        self,
        stream: Stream,
        region: Region,
        kind: GraphKind,
        module: fx.GraphModule,
        prune: Callable[[fx.Graph], fx.Graph] | None = None,
    ) -> None:
        self.is_aot = kind in ("aot_forward", "aot_backward")
        super().__init__(module, graph=prune(module.graph) if prune and self.is_aot else None)
        self.extra_traceback = False
        self.stream, self.kind, self.graph_module = stream, kind, module
        is_pruned = self.graph is not module.graph and stream.is_heard(NodeRan)
        self._whole = {node.name: node for node in module.graph.nodes} if is_pruned else {}
        self._notes: dict[object, Any] = {}
        self._runs_only_torch = self.is_aot and all(map(_is_torchs, module.graph.nodes))
        self.origins = {
            node: _Origin.of(node.meta)
            for node in self.graph.nodes
            # Before AOT has lowered it, any op may make DTensor communicate.
            if node_may_communicate(node) or (not self.is_aot and node.op.startswith("call"))
        }
        self._members = {
            node: [(each, _Origin.of(each.meta)) for each in node.meta.get(MEMBERS_KEY, ())]
            for node in self.origins
        }
        nodes = module.graph.nodes if stream.is_heard(GraphEntered) else ()
        self._all_origins = {node: _Origin.of(node.meta) for node in nodes}
        origins = (*self.origins.values(), *self._all_origins.values())
        region.paths.update(origin.path for origin in origins if origin.path)
        self.subgraphs = {
            name: GraphRunner(stream, region, kind, child, prune)
            for name, child in module.named_children()
            if self.is_aot and isinstance(child, fx.GraphModule)
            if any(map(node_may_communicate, child.graph.nodes))
        }

    def __call__(self, *args: object) -> object:
        if self.is_aot and self.stream.in_step:
            self.stream.emit(TensorsConsumed(operands(args, {})))
        run = with_hooks_resting(self.run) if self._runs_only_torch else self.run
        try:
            return run(*args, enable_io_processing=False)
        finally:  # The interpreter would keep the tensors until the next run.
            self._notes, self.env, self.args_iter = {}, {}, iter(())

    def run_boxed(self, args: list[object], *, is_from_inductor: bool) -> object:
        """Run the graph on a list of arguments.

        AOT passes its arguments in a list, which the callee empties so that they are freed.
        """
        stream, outputs = self.stream, None
        if is_heard := stream.in_step and stream.is_heard(GraphEntered):
            site_of, origins = self._site_finder(), self._all_origins
            graph = self.graph_module.graph
            stream.emit(GraphEntered(graph, args, lambda n: site_of(origins[n]), is_from_inductor))
        try:
            outputs = self(*args)
        finally:
            args.clear()
            if is_heard:
                stream.emit(GraphLeft(outputs))  # type: ignore[arg-type]
        return outputs

    def _site_finder(self) -> Callable[[_Origin], Site]:
        under_way, sites = self.stream.under_way, self.stream.sites
        called_at = sites.current.region or sites.of_autograd_node()
        around = under_way.node.site if under_way.node else called_at
        modules = called_at.region.modules if called_at.region else {}

        def site_of(origin: _Origin) -> Site:
            return replace(
                called_at,
                module=modules.get(origin.path or "", around.module),
                source=origin.source or around.source or sites.fallback_source,
            )

        return site_of

    def fetch_attr(self, target: str) -> object:
        return self.subgraphs.get(target) or super().fetch_attr(target)

    def run_node(self, node: fx.Node) -> object:
        value = self._value_of(node)
        if self._whole and self.stream.in_step and node.op != "output":
            whole = self._whole[node.name]
            self.stream.emit(NodeRan(whole, value, whole.target != node.target, self._notes))
        return value

    def _value_of(self, node: fx.Node) -> object:
        origin = self.origins.get(node)
        if origin is None:
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            return getattr(self, node.op)(node.target, args, kwargs)
        under_way, sites = self.stream.under_way, self.stream.sites
        outer, site_of = under_way.node, self._site_finder()
        graph = self.graph_module.graph if self.is_aot else None
        members = [(each, site_of(at), self._cause(each.meta)) for each, at in self._members[node]]
        under_way.node = RunningNode(node, graph, site_of(origin), self._cause(node.meta), members)
        region = sites.current.region
        if self.kind == "export":  # Its backward is no graph, so each autograd node needs a site.
            sites.current.region = under_way.node.site
        try:
            return super().run_node(node)
        finally:
            under_way.node, sites.current.region = outer, region

    def _cause(self, meta: Mapping[str, Any]) -> Cause | None:
        cause: Cause | None = meta.get(NODE_KEY) if self.is_aot else Cause("direct", by="user")
        is_replayed = self.kind == "aot_backward" and meta.get("partitioner_tag") == "is_forward"
        return msgspec.structs.replace(cause, recomputed=True) if cause and is_replayed else cause


def call_region(
    stream: Stream, region: Region, compiled: Callable[..., object], *inputs: object
) -> object:
    if not stream.in_step:
        return compiled(*inputs)
    site = stream.sites.here()  # In a job, this names the model before its parts are asked for.
    current, call = stream.sites.current, RegionCall(region, _modules_of(region, stream))
    outer, current.region = current.region, replace(site, region=call)
    try:
        stream.emit(RegionEntered(call, inputs))
        return compiled(*inputs)
    finally:
        current.region = outer


def _modules_of(region: Region, stream: Stream) -> Mapping[str, str]:
    """Return the module that each path stands for in this call: a region serves every layer like
    it.
    """
    if region.code is None:  # Export has made the paths plain names.
        return {path: path.removeprefix("fn.") for path in region.paths}
    if (frame := frame_running(region.code)) is None:
        return {}
    modules = {path: _follow(path, frame) for path in region.paths}
    return {path: stream.sites.name_of(m) for path, m in modules.items() if m is not None}


def _follow(path: str, frame: FrameType) -> nn.Module | None:
    root = re.search(r"\b([LG])(?=\[)", path)
    if not root:
        return None
    value: Any = frame.f_locals if root[1] == "L" else frame.f_globals
    try:
        for attribute, index, key, named in _PATH_STEP.findall(path, root.end()):
            if attribute or named:
                value = getattr(value, attribute or named)
            else:
                value = value[int(index) if index else key]
    except (AttributeError, LookupError, TypeError):
        return None
    return value if isinstance(value, nn.Module) else None
