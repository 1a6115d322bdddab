"""The compiler backend that keeps each region's graphs and runs them under the recorder."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import CodeType, FrameType
from typing import Any

import msgspec
import torch
from torch import fx, nn
from torch._dynamo.backends.debugging import aot_eager
from torch.export import ExportedProgram
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from meshtrace._compat.dynamo_hooks import watching_dynamo
from meshtrace.ir import Cause, Graph
from meshtrace.ir.trace import GraphKind
from meshtrace.tracing.capture.causes import NODE_KEY, tagging_nodes
from meshtrace.tracing.capture.graph_text import graph_text
from meshtrace.tracing.capture.hidden_calls import node_may_communicate
from meshtrace.tracing.capture.mesh_identity import mesh_of, stale_groups
from meshtrace.tracing.capture.mode import operands
from meshtrace.tracing.capture.recorder import Recorder, RunningNode
from meshtrace.tracing.capture.shortcuts import quick_compiles
from meshtrace.tracing.capture.skeleton import skeleton
from meshtrace.tracing.capture.waste import repeated_nodes, unused_nodes
from meshtrace.tracing.processes.supervision import Report
from meshtrace.tracing.step import Step
from meshtrace.tracing.user_code import is_user_file, last_user_line, printed_frames, source_name

_PATH_STEP = re.compile(r"""\.(\w+)|\[(-?\d+)\]|\[['"]([^'"]*)['"]\]|, ['"]([^'"]*)['"]\)""")


@dataclass(frozen=True, slots=True)
class _Origin:
    """Where a node was written. The path, such as ``L['self'].mlp``, is from the region's frame."""

    path: str | None
    source: str | None

    @classmethod
    def of(cls, node: fx.Node) -> "_Origin":
        stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
        frames = printed_frames(node.meta.get("stack_trace") or "")
        callers = [frame for frame in frames if frame.name != "__call__"]
        path = list(stack.values())[-1][0] if stack else None
        return cls(path, last_user_line(callers) or last_user_line(frames))


def _follow(path: str, frame: FrameType) -> nn.Module | None:
    """The module that a path stands for in this call: a region serves every layer like it."""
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


class _Runner(fx.Interpreter):
    """Runs a graph, and tells the recorder which node is at work."""

    def __init__(
        self, module: fx.GraphModule, region: "_Region", *, aot: bool, is_backward: bool = False
    ) -> None:
        cut = region.backend.fake and aot
        super().__init__(module, graph=skeleton(module.graph) if cut else module.graph)
        self.extra_traceback = False
        self.graph_module = module
        self.recorder = region.backend.recorder
        self.origins = {
            node: _Origin.of(node)
            for node in self.graph.nodes
            # Any op of a Dynamo graph may make DTensor communicate.
            if node_may_communicate(node) or (not aot and node.op.startswith("call"))
        }
        self.aot, self.is_backward = aot, is_backward
        self.unused = {node.name for node in unused_nodes(module.graph)} if aot else set()
        self.repeats = (
            {a.name: b.name for a, b in repeated_nodes(module.graph).items()} if aot else {}
        )
        #: Where in the schedule each collective node last ran.
        self.indices: dict[str, int] = {}
        region.paths.update(origin.path for origin in self.origins.values() if origin.path)
        self.subgraphs = {
            name: _Runner(child, region, aot=aot, is_backward=is_backward)
            for name, child in module.named_children()
            if aot and isinstance(child, fx.GraphModule)
            if any(map(node_may_communicate, child.graph.nodes))
        }

    def __call__(self, *args: Any) -> Any:
        if self.aot and self.recorder.waste:
            self.recorder.waste.read(operands(args, {}))  # A skeleton would hide what it reads.
        return self.run(*args, enable_io_processing=False)

    def fetch_attr(self, target: str) -> Any:
        return self.subgraphs.get(target) or super().fetch_attr(target)

    def run_node(self, node: fx.Node) -> Any:
        origin = self.origins.get(node)
        if origin is None:
            return self._execute(node)
        current, sites = self.recorder.current, self.recorder.sites
        call = sites.current.region or sites.of_autograd_node()
        outer = current.node
        around = outer.site if outer else call
        module = call.region_modules.get(origin.path or "", around.module)
        site = replace(
            call, module=module, source=origin.source or around.source or sites.fallback_source
        )
        self.indices[node.name] = len(self.recorder.journal.collectives)
        first = self.indices.get(self.repeats.get(node.name, ""))
        current.node = RunningNode(node, site, self._cause(node), node.name in self.unused, first)
        try:
            return self._execute(node)
        finally:
            current.node = outer

    def _cause(self, node: fx.Node) -> Cause | None:
        cause: Cause | None = node.meta.get(NODE_KEY) if self.aot else Cause("direct", by="user")
        if cause and self.is_backward and node.meta.get("partitioner_tag") == "is_forward":
            return msgspec.structs.replace(cause, recomputed=True)
        return cause

    def _execute(self, node: fx.Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        return getattr(self, node.op)(node.target, args, kwargs)


class _Region:
    """One frame's worth of compiled code."""

    def __init__(self, backend: "Backend", code: CodeType | None, inputs: Sequence[Any]) -> None:
        self.backend, self.code = backend, code
        self.meshes = [mesh_of(value) for value in inputs]
        self.paths: set[str] = set()
        self.graphs: list[Graph] = []
        self.has_run = False

    def keep(self, kind: GraphKind, module: fx.GraphModule) -> None:
        recorder = self.backend.recorder
        text = graph_text(module, recorder.groups)
        source = self.backend.definition(self.code)
        self.graphs.append(
            Graph(kind=kind, region=0, ranks=(recorder.rank,), source=source, text=text)
        )

    def compile_aot(self, kind: GraphKind, module: fx.GraphModule, _: object) -> Callable[..., Any]:
        self.keep(kind, module)
        runner = _Runner(module, self, aot=True, is_backward=kind == "aot_backward")

        def boxed(args: list[Any]) -> Any:
            inputs = args[:]
            args.clear()
            return runner(*inputs)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    def run(self, compiled: Callable[..., Any], *args: Any) -> Any:
        recorder = self.backend.recorder
        if not recorder.active:
            return compiled(*args)
        if not self.has_run:
            self.has_run = True
            self.backend.add_graphs(self.graphs)
        current = recorder.sites.current
        outer = current.region
        stale = stale_groups(self.meshes, args)
        current.region = replace(
            recorder.sites.here(), region_modules=self._modules(), stale_groups=stale
        )
        recorder.meshes.see_used(args)
        try:
            return compiled(*args)
        finally:
            current.region = outer

    def _modules(self) -> Mapping[str, str]:
        if self.code is None:  # Export has made the paths plain names.
            return {path: path.removeprefix("fn.") for path in self.paths}
        frame: FrameType | None = sys._getframe()
        while frame is not None and (frame.f_code.co_filename, frame.f_code.co_name) != (
            self.code.co_filename,
            self.code.co_name,
        ):
            frame = frame.f_back
        if frame is None:
            return {}
        modules = {path: _follow(path, frame) for path in self.paths}
        sites = self.backend.recorder.sites
        return {path: sites.name_of(m) for path, m in modules.items() if m is not None}


class Backend:
    """Takes the place of every backend, with aot_eager's graphs. ``eager`` stays without AOT."""

    def __init__(self, recorder: Recorder, *, fake: bool, report: Report) -> None:
        self.recorder, self.fake, self.report = recorder, fake, report
        self._compiled = 0
        self._run = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            self.recorder.installed(),
            tagging_nodes(),
            quick_compiles(),
            watching_dynamo(self.compile, self.graph_break, self.recompile),
            # Otherwise a backward graph is absent until a backward runs it.
            torch._functorch.config.patch(
                force_non_lazy_backward_lowering=True, enable_autograd_cache=False
            ),
        ):
            yield

    def definition(self, code: CodeType | None) -> str | None:
        if code and is_user_file(code.co_filename):
            return source_name(code.co_filename, code.co_firstlineno)
        return self.recorder.sites.here().source

    def add_graphs(self, graphs: Sequence[Graph]) -> None:
        self.recorder.graphs += (msgspec.structs.replace(g, region=self._run) for g in graphs)
        self._run += 1

    def compile(
        self, code: CodeType, name: str, module: fx.GraphModule, inputs: list[Any]
    ) -> Callable[..., Any]:
        self._compiled += 1
        self.report(f"compiling region {self._compiled} ({code.co_name})")
        region = _Region(self, code, inputs)
        region.keep("dynamo", module)
        if name == "eager":
            compiled: Callable[..., Any] = _Runner(module, region, aot=False)
        else:
            with _use_lazy_graph_module(True):  # We interpret graphs, and need no code for them.
                compiled = aot_eager(
                    module,
                    inputs,
                    fw_compiler=partial(region.compile_aot, "aot_forward"),
                    bw_compiler=partial(region.compile_aot, "aot_backward"),
                )
        self.report("running the step")
        return lambda *args: region.run(compiled, *args)

    def exported(self, program: ExportedProgram, step: Step) -> Callable[[], Any]:
        """A call of the exported graph, on the step's arguments."""
        region = _Region(self, None, ())
        region.keep("export", program.graph_module)
        runner = _Runner(program.graph_module, region, aot=False)
        inputs = program._graph_module_flat_inputs(step.args, step.kwargs)
        return partial(region.run, torch.no_grad()(runner), *inputs)

    def graph_break(self, reason: str, stack: Sequence[Any]) -> None:
        self.recorder.report("graph-break", reason, last_user_line(stack))

    def recompile(self, code: CodeType, reasons: Sequence[str]) -> None:
        # Reasons start with a compile id and hold object ids, which differ from rank to rank.
        reason = re.sub(r"^\S+: |\s*#.*|,? ?\b\d{9,}\b", "", next(iter(reasons), "").split("\n")[0])
        if "__dtensor_spec_" in reason:
            reason = "a DTensor's placements or shape changed"
        name = code.co_name if is_user_file(code.co_filename) else "a module"
        message = f"{name} was compiled again" + (f": {reason}" if reason else "")
        self.recorder.report("recompile", message, self.definition(code))
