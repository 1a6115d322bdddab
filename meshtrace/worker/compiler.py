"""The backend that takes the place of every other in a trace, with the graphs of ``aot_eager``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType

import torch
from torch import fx
from torch.export import ExportedProgram

from meshtrace._torch import patches
from meshtrace._torch.compiler import (
    OutputGraph,
    aot_config,
    aot_eager,
    backend_holder,
    use_lazy_graph_module,
)
from meshtrace._torch.dtensor import mesh_of
from meshtrace._torch.layers import wrapped_attribute
from meshtrace._torch.modes import Args, Kwargs
from meshtrace.capture.compiles import watching_compiles
from meshtrace.capture.events import GraphCompiled
from meshtrace.capture.regions import GraphRunner, call_region
from meshtrace.capture.sites import Region
from meshtrace.capture.stream import Stream
from meshtrace.ir.traces import GraphKind

Prune = Callable[[fx.Graph], fx.Graph]
Compiled = Callable[..., object]


class Compiler:
    def __init__(self, stream: Stream, prune: Prune | None, *, say: Callable[[str], None]) -> None:
        self._stream, self._prune, self._say = stream, prune, say
        self._regions = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            watching_compiles(self._stream),
            patches.CAPTURE_BACKEND.applied(self._taking_over),
            # Otherwise a backward graph is absent until a backward runs it.
            aot_config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
        ):
            yield

    def _taking_over(self, original: Callable[..., Compiled]) -> Callable[..., Compiled]:
        def call_user_compiler(
            output: OutputGraph, module: fx.GraphModule, inputs: list[object]
        ) -> Compiled:
            if output.export:
                return original(output, module, inputs)
            holder, name = backend_holder(output)
            with_aot = getattr(getattr(holder, name), "__name__", "") != "eager"
            ours = partial(self._compile, output.root_tx.f_code, with_aot)
            with wrapped_attribute(holder, name, lambda _: ours):
                return original(output, module, inputs)

        return call_user_compiler

    def _compile(
        self,
        code: CodeType,
        with_aot: bool,
        module: fx.GraphModule,
        inputs: list[torch.Tensor],
        **_: object,
    ) -> Compiled:
        self._regions += 1
        self._say(f"compiling region {self._regions} ({code.co_name})")
        region = Region(code, [mesh_of(value) for value in inputs])
        if with_aot:
            self._stream.emit(GraphCompiled(region, "dynamo", module))
            with use_lazy_graph_module(True):  # We interpret graphs, and need no code for them.
                compiled = aot_eager(
                    module,
                    inputs,
                    fw_compiler=partial(self._boxed_runner, region, "aot_forward"),
                    bw_compiler=partial(self._boxed_runner, region, "aot_backward"),
                )
        else:
            compiled = self._runner(region, "dynamo", module)
        self._say("running the step")
        return lambda *args: call_region(self._stream, region, compiled, *args)

    def _runner(self, region: Region, kind: GraphKind, module: fx.GraphModule) -> Compiled:
        self._stream.emit(GraphCompiled(region, kind, module))
        return GraphRunner(self._stream, region, kind, module, self._prune)

    def _boxed_runner(
        self, region: Region, kind: GraphKind, module: fx.GraphModule, _: object
    ) -> Compiled:
        """AOT passes its arguments in a list, which the callee empties so that they are freed."""
        runner = self._runner(region, kind, module)

        def boxed(args: list[object]) -> object:
            inputs = args[:]
            args.clear()
            return runner(*inputs)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    def exported(self, program: ExportedProgram, args: Args, kwargs: Kwargs) -> Compiled:
        """A call of an exported graph on these arguments."""
        region = Region(None)
        runner = torch.no_grad()(self._runner(region, "export", program.graph_module))
        inputs = program._graph_module_flat_inputs(args, kwargs)
        return partial(call_region, self._stream, region, runner, *inputs)
