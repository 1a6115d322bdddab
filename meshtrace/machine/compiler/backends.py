"""The backend that takes the place of every other in a trace, as ``aot_eager`` or as Inductor."""

from collections.abc import Callable
from contextlib import AbstractContextManager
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
    asked_backend,
    backend_holder,
    lookup_backend,
    use_lazy_graph_module,
)
from meshtrace._torch.dtensor import mesh_of
from meshtrace._torch.modes import Args, Kwargs
from meshtrace._torch.patch_stack import wrapped_attribute
from meshtrace._torch.patching import together
from meshtrace.capture.compiles import watching_compiles
from meshtrace.capture.events import GraphCompiled
from meshtrace.capture.regions import GraphRunner, call_region, module_paths
from meshtrace.capture.sites import Region
from meshtrace.capture.stream import Stream
from meshtrace.ir.traces import GraphKind
from meshtrace.machine.compiler.graph_cache import without_graph_cache
from meshtrace.machine.specs import Machine, main_backend
from meshtrace.opaque.call_checks import training_of

Prune = Callable[[fx.Graph], fx.Graph]
Compiled = Callable[..., object]


#: These run AOT's graphs as they are. Any other backend may change them.
_PLAIN_BACKENDS = ("aot_eager", "aot_eager_decomp_partition", "cudagraphs")


def swapping_backends(
    choose: Callable[[OutputGraph, Compiled], Compiled],
) -> AbstractContextManager[None]:
    """Send each graph to the backend that ``choose`` returns for the one that it asks for."""

    def wrap(original: Callable[..., Compiled]) -> Callable[..., Compiled]:
        def call_user_compiler(
            output: OutputGraph, module: fx.GraphModule, inputs: list[object]
        ) -> Compiled:
            if output.export:
                return original(output, module, inputs)
            with wrapped_attribute(*backend_holder(output), partial(choose, output)):
                return original(output, module, inputs)

        return call_user_compiler

    return patches.CAPTURE_BACKEND.applied(wrap)


def forcing(backend: str, *, has_gpus: bool) -> AbstractContextManager[object]:
    """Force a real backend, for ``verify``.

    Code that asks for Inductor itself keeps its mode and options.
    """
    if backend != "inductor":
        return torch.compiler.set_stance(force_backend=backend)
    from meshtrace.machine.compiler.inductor.cpp_kernels import cpp_kernels

    swapping = swapping_backends(
        lambda _, asked: asked if asked_backend(asked)[0] == backend else lookup_backend(backend)
    )
    return together(swapping, cpp_kernels()) if has_gpus else swapping


class Compiler:
    def __init__(
        self,
        stream: Stream,
        machine: Machine,
        prune: Prune | None,
        *,
        say: Callable[[str], None],
        is_first_rank: bool = True,
    ) -> None:
        self._is_first_rank = is_first_rank
        self._stream, self._prune, self._say = stream, prune, say
        self._is_on = not machine.compiles_for_real
        #: With None, each region gets the backend that it asks for.
        self._forced = machine.backend if self._is_on else None
        self._backends: list[str] = []
        self._has_exported = False

    @property
    def backend(self) -> str | None:
        """The backend that the trace shows. An export is traced as it is, whatever is forced."""
        return main_backend(self._backends) or (None if self._has_exported else self._forced)

    def installed(self) -> AbstractContextManager[None]:
        if not self._is_on:
            return without_graph_cache()
        return together(
            watching_compiles(self._stream),
            swapping_backends(lambda out, asked: partial(self._compile, out.root_tx.f_code, asked)),
            without_graph_cache(),
        )

    def _compile(
        self,
        code: CodeType,
        asked: Compiled,
        module: fx.GraphModule,
        inputs: list[torch.Tensor],
        **_: object,
    ) -> Compiled:
        name, options = asked_backend(asked)
        backend = name if name == "eager" else self._forced or name
        region = Region(code, [mesh_of(value) for value in inputs])
        warn = partial(self._warn, code)
        if backend not in ("eager", "inductor", *_PLAIN_BACKENDS):
            warn(f"the backend {name} was not run, so the schedule is that of aot_eager")
        self._backends.append(backend if backend in ("eager", "inductor") else "aot_eager")
        self._say(f"compiling region {len(self._backends)} ({code.co_name})")
        if backend == "eager":
            compiled: Compiled = self._runner(region, "dynamo", module)
        else:
            self._stream.emit(GraphCompiled(region, "dynamo", module))
            make_runner = partial(self._boxed_runner, region, backend == "inductor")
            if backend == "inductor":
                from meshtrace.machine.compiler.inductor.scheduling import compile_with_inductor

                region.paths.update(module_paths(module))  # The backward is compiled too late.
                compiled = compile_with_inductor(
                    module,
                    inputs,
                    options,
                    make_runner=make_runner,
                    warn=warn,
                    lowers_all=self._is_first_rank,
                )
            else:
                compiled = _compile_with_aot(module, inputs, make_runner)
        self._say("running the step")
        return lambda *args: call_region(self._stream, region, compiled, *args)

    def _warn(self, code: CodeType, message: str) -> None:
        self._stream.report("unseen-pass", message, self._stream.sites.definition(code))

    def _runner(self, region: Region, kind: GraphKind, module: fx.GraphModule) -> GraphRunner:
        self._stream.emit(GraphCompiled(region, kind, module))
        return GraphRunner(self._stream, region, kind, module, self._prune)

    def _boxed_runner(
        self, region: Region, is_from_inductor: bool, kind: GraphKind, module: fx.GraphModule
    ) -> Compiled:
        runner = self._runner(region, kind, module)

        def boxed(args: list[object]) -> object:
            return runner.run_boxed(args, is_from_inductor=is_from_inductor)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    def exported(self, program: ExportedProgram, args: Args, kwargs: Kwargs) -> Compiled:
        """Return a function that calls an exported graph on these arguments."""
        if not self._is_on:
            return partial(program.module(), *args, **kwargs)
        region, self._has_exported = Region(None), True
        runner: Compiled = self._runner(region, "export", program.graph_module)
        if training_of(program) is None:
            runner = torch.no_grad()(runner)
        inputs = program._graph_module_flat_inputs(args, kwargs)
        return partial(call_region, self._stream, region, runner, *inputs)


def _compile_with_aot(
    module: fx.GraphModule,
    inputs: list[torch.Tensor],
    make_runner: Callable[[GraphKind, fx.GraphModule], Compiled],
) -> Compiled:
    with (
        use_lazy_graph_module(True),  # We interpret graphs, and need no code for them.
        # Otherwise a backward graph is absent until a backward runs it.
        aot_config.patch(force_non_lazy_backward_lowering=True),
    ):
        return aot_eager(
            module,
            inputs,
            fw_compiler=lambda graph, _: make_runner("aot_forward", graph),
            bw_compiler=lambda graph, _: make_runner("aot_backward", graph),
        )
