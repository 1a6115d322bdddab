"""One non-strict export, with our own work just before and after the module's forward."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from meshtrace._torch import patches
from meshtrace._torch.dispatch import pytree
from meshtrace._torch.export_tracer import Recorder
from meshtrace._torch.exports import ENTER_AUTOCAST, IN_PLACE_COLLECTIVES
from meshtrace._torch.patch_stack import wrapped_attribute
from meshtrace.exporting.backwards import refusal
from meshtrace.exporting.gradients import GradientWatch
from meshtrace.exporting.module_state import (
    Snapshot,
    keeping_constants,
    read_copies_of,
    require_repeatable,
)

Function = Callable[..., Any]


class _Done(BaseException):
    """Ends an export whose graph is not wanted. It gets past torch's handlers."""


class WatchedExport:
    def __init__(
        self, module: nn.Module, export: Callable[[], ExportedProgram], *, training: bool
    ) -> None:
        self._module, self._export, self._training = module, export, training
        self.gradients = GradientWatch(module)
        self._copies: list[fx.Node] = []
        self._before: Snapshot | None = None
        self._has_changed = self._has_autocast = False

    @property
    def has_more_than_strict(self) -> bool:
        """Whether the graph holds something that a strict export drops or gets wrong."""
        return bool(self._copies) or self._has_autocast or self.gradients.backwards.has_any

    def run(self) -> ExportedProgram:
        program = self._exported(self.gradients, self._once)
        if self._has_changed or self.gradients.backwards.hooking_lines:
            with suppress(_Done):
                again = GradientWatch(self._module)
                self._exported(again, partial(self._twice, again))
        return program

    def _exported(self, gradients: GradientWatch, run: Function) -> ExportedProgram:
        """Export, with ``run(forward, *args, **kwargs)`` in the place of the forward."""

        def wrap(original: Function) -> Function:
            return wraps(original)(lambda *args, **kwargs: run(original, *args, **kwargs))

        with (
            wrapped_attribute(self._module, "forward", wrap),
            self._tracing_backwards(gradients),
            # Ours takes the place of torch's own copy into a rebound buffer.
            patches.EXPORT_FORWARD.applied_at(
                "register_buffer_assignment_hook", lambda _: _no_hook
            ),
            _waiting_at_once(),
            keeping_constants(self._module),
            gradients.watching() if self._training else nullcontext(),
        ):
            return self._export()

    def _tracing_backwards(self, gradients: GradientWatch) -> AbstractContextManager[None]:
        caches_casts, backwards = torch.is_autocast_cache_enabled(), gradients.backwards

        def make_fx(original: Function, call: Function, **options: Any) -> Function:
            @wraps(call)
            def watched(*args: Any) -> Any:
                # torch turns this off to trace, and each autocast block would record that.
                torch.set_autocast_cache_enabled(caches_casts)
                backwards.start(Recorder())
                results = call(*args)
                if self._training:
                    with self._before.as_the_forward_left_it() if self._before else nullcontext():
                        backwards.finish(results)
                return results

            def trace(*args: Any) -> fx.GraphModule:
                graph: fx.GraphModule = original(watched, **options)(*args)
                self._has_autocast = any(n.target is ENTER_AUTOCAST for n in graph.graph.nodes)
                backwards.cut_out(graph)
                read_copies_of(self._copies)
                graph.recompile()
                return graph

            return trace

        return patches.EXPORT_FORWARD.applied_at(
            "make_fx", lambda original: partial(make_fx, original)
        )

    def _once(self, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._before = before = Snapshot(self._module)
        results = forward(*args, **kwargs)
        self._copies += before.write_buffers_back(Recorder())
        self._has_changed |= bool(before.changed())
        return results

    def _twice(self, watch: GradientWatch, forward: Function, /, *args: Any, **kwargs: Any) -> None:
        recorder, lines, counts = Recorder(), watch.backwards.hooking_lines, []

        def call() -> tuple[list[fx.Node], Any]:
            given = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            inputs = [recorder.node_of(t) for t in pytree.tree_leaves(given) if torch.is_tensor(t)]
            results = forward(*given[0], **given[1])
            counts.append(len(lines))
            return inputs, results

        require_repeatable(self._module, call, recorder)
        if counts[1] > counts[0]:
            raise refusal(f"{lines[-1]} gives a parameter one more hook in each call")
        raise _Done


def _no_hook(*_: object) -> None:
    return None


@contextmanager
def _waiting_at_once() -> Iterator[None]:
    """Inside the block, export takes a collective with ``async_op=True`` for one without."""

    def call(original: Function, *args: Any, **kwargs: Any) -> object:
        is_asynchronous = kwargs.pop("async_op", False)
        result = original(*args, **kwargs)
        done = SimpleNamespace(wait=lambda *_, **__: True, is_completed=lambda: True)
        return done if is_asynchronous else result

    known = dict(IN_PLACE_COLLECTIVES)
    if patches.EXPORT_ASYNC.is_wanted():
        IN_PLACE_COLLECTIVES.update({key: wraps(f)(partial(call, f)) for key, f in known.items()})
    try:
        yield
    finally:
        IN_PLACE_COLLECTIVES.update(known)
