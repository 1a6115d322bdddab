"""Tracing the user's own backward code: autograd functions, and hooks on gradients.

An op is put where the forward calls such a function or registers such a hook. The backward itself
is traced once the whole forward is over, since that is when it would read its variables.
"""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from meshtrace._torch import frames
from meshtrace._torch.export_tracer import Recorder, quietly_without_gradients, set_grad_mode
from meshtrace._torch.exports import hooks_on
from meshtrace._torch.patch_stack import wrapped_attribute
from meshtrace.errors import MeshtraceError, UsageError
from meshtrace.exporting import backward_ops
from meshtrace.exporting.backward_ops import name_of_hook, op_for
from meshtrace.exporting.module_state import Snapshot, keeping_variables
from meshtrace.exporting.subgraphs import Region, TooLate, cut_out

_WANTS_ZEROS = "_meshtrace_wants_zeros"


class _Pending(NamedTuple):
    call: fx.Node
    #: The line, and what stands there.
    what: str
    #: The tensors whose gradients it gets.
    like: Sequence[torch.Tensor]
    run: Callable[..., Sequence[torch.Tensor | None]]
    #: Whether a hook is still registered.
    is_alive: Callable[[], bool] = lambda: True
    #: Whether the module's own parameter has this hook, so that only a file would lack it.
    is_shared: bool = False
    hook: object = None


class _Context:
    """An autograd function's context, as its backward sees it."""

    def __init__(self, context: Any, saved: Sequence[object]) -> None:
        self._context, self.saved_tensors = context, tuple(saved)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def refusal(reason: str) -> UsageError:
    return UsageError(f"cannot export for training: {reason}.")


class Backwards:
    def __init__(self, module: nn.Module, faults: list[str]) -> None:
        """``faults`` grows by whatever export would get wrong in the code that is being traced."""
        self._module, self._faults = module, faults
        self._own_hooks = [
            (name, hook, is_accumulated)
            for name, weight in module.named_parameters()
            for is_accumulated in (False, True)
            for hook in hooks_on(weight, is_accumulated)
        ]
        self._recorder: Recorder | None = None
        self._pending: list[_Pending] = []
        self._regions: list[Region] = []
        self._tail: list[fx.Node] = []
        self._names: Counter[tuple[int, str]] = Counter()
        #: The lines at which the forward has registered a hook on a parameter.
        self.hooking_lines: list[str] = []
        #: Why no file can hold this program, although ``program.module()`` is right.
        self.unsavable: str | None = None
        #: While the backwards are traced: the nodes of the module's results.
        self.results: list[fx.Node] | None = None
        #: The name of each parameter with the name of each hook that it has, or gets.
        self.known_hooks: set[tuple[str, str]] = set()

    @property
    def has_any(self) -> bool:
        return bool(self._regions)

    def start(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def is_recording(self) -> bool:
        """Return whether ops now go into the program's own graph, and not into an inner one."""
        return self._recorder is not None and self._recorder.is_current()

    def intercept(self, context: Any, what: str, if_frozen: Callable[[], None]) -> None:
        """Record the call of an autograd function that torch has just made this context for.

        torch looks ``forward`` up next. ``apply`` cannot be patched, as scripts keep aliases of it.
        """
        cls = context._forward_cls
        original, takes_context = (
            cls.forward,
            cls.setup_context is torch.autograd.Function.setup_context,
        )

        def forward(*args: Any, **kwargs: Any) -> Any:
            patch.__exit__(None, None, None)
            inputs = args[takes_context:]
            context.set_materialize_grads = partial(setattr, context, _WANTS_ZEROS)
            set_grad_mode(False)
            result = original(*args, **kwargs)
            if not takes_context:
                cls.setup_context(context, inputs, result)
            set_grad_mode(True)
            with quietly_without_gradients():
                if any(context.needs_input_grad):
                    return self._attach(context, what, inputs, result)
                if_frozen()
                return result

        patch = wrapped_attribute(cls, "forward", lambda _: staticmethod(forward))
        patch.__enter__()

    def _attach(self, context: Any, what: str, args: Sequence[Any], result: Any) -> Any:
        assert self._recorder is not None
        cls, results = context._forward_cls, list(result) if isinstance(result, tuple) else [result]
        wanted = [at for at, needs in enumerate(context.needs_input_grad) if needs]
        dirty, left_out = context.dirty_tensors or (), context.non_differentiable or ()
        kept = [
            at for at, each in enumerate(results) if _is_float(each) and not _is_in(each, left_out)
        ]
        inputs = [args[at] for at in wanted]
        inputs += (each for each in dirty if not _is_in(each, inputs))
        outputs = [results[at] for at in kept]
        places = [_index(each, inputs) if _is_in(each, dirty) else None for each in outputs]
        frozen = [each for each in args if _is_float(each) and not _is_in(each, inputs)]
        call, attached = self._recorder.add(
            op_for(backward_ops.custom_backward),
            (None, [], cls.__name__, inputs, outputs, places, frozen, None),
            lambda: tuple(out if _is_in(out, dirty) else out.detach() for out in outputs),
        )
        saved, given = tuple(context.to_save or ()), list(results)

        def run(*gradients: torch.Tensor) -> list[torch.Tensor | None]:
            known: dict[int, Any] = dict(zip(kept, gradients, strict=True))
            if not getattr(context, _WANTS_ZEROS, True):
                used = {n.args[1] for n in call.users if n.users or n in (self.results or ())}
                absent = [index for index in range(len(kept)) if index not in used]
                call.update_arg(len(call.args) - 1, absent)
                known = dict.fromkeys(range(len(given))) | known
                known |= dict.fromkeys(kept[index] for index in absent)
            whole = (known[at] if at in known else _zeros(each) for at, each in enumerate(given))
            backward = (
                cls.backward if cls.backward is not torch.autograd.Function.backward else cls.vjp
            )
            made = backward(_Context(context, saved), *whole)
            made = made if isinstance(made, tuple) else (made,)
            return [*(made[at] for at in wanted), *[None] * (len(inputs) - len(wanted))]

        self._pending.append(_Pending(call, what, outputs, run))
        for at, each in zip(kept, attached, strict=True):
            results[at] = each
        return tuple(results) if isinstance(result, tuple) else results[0]

    def add_hook(
        self, tensor: torch.Tensor, hook: Any, handle: Any, *, is_accumulated: bool
    ) -> None:
        """Record a hook that the forward has registered."""
        line = frames.user_line() or "the module"
        what = f"{line} registers the hook {name_of_hook(hook)}"
        if is_accumulated or _is_in(tensor, self._module.parameters()):
            self.hooking_lines.append(line)
            pending = self._on_parameter(tensor, hook, what, is_accumulated)
        else:
            call = self._add_call(backward_ops.gradient_hook, name_of_hook(hook), tensor)
            pending = _Pending(call, what, [tensor], partial(_hooked, hook), hook=hook)
        self._pending.append(
            pending._replace(is_alive=lambda: handle.id in handle.hooks_dict_ref())
        )

    def _add_call(self, op: Callable[..., None], *args: object) -> fx.Node:
        assert self._recorder is not None
        return self._recorder.add(op_for(op), (None, [], *args), lambda: None)[0]

    def _on_parameter(
        self, weight: torch.Tensor, hook: Any, what: str, is_accumulated: bool
    ) -> _Pending:
        self._names[key := (id(weight), name_of_hook(hook))] += 1
        name = f"{key[1]}#{self._names[key]}"
        call = self._add_call(backward_ops.parameter_hook, name, weight, is_accumulated)
        run = partial(_accumulated, weight, hook) if is_accumulated else partial(_hooked, hook)
        return _Pending(call, what, [weight], run, hook=hook)

    def finish(self, results: Sequence[Any]) -> None:
        """Trace each backward. Call it when the forward has returned."""
        assert self._recorder is not None
        self.results = [self._recorder.node_of(each) for each in results if torch.is_tensor(each)]
        weights, registered = dict(self._module.named_parameters()), set(self._names)
        for name, hook, is_accumulated in self._own_hooks:
            # A forward that hooks each weight once takes export's copy for a new one.
            weight = weights[name]
            if weight.requires_grad and (id(weight), name_of_hook(hook)) not in registered:
                what = f"{name} has the hook {name_of_hook(hook)}"
                pending = self._on_parameter(weight, hook, what, is_accumulated)
                self._pending.append(pending._replace(is_shared=True))
        self.known_hooks = {
            (n, h) for n, w in weights.items() for i, h in self._names if i == id(w)
        }
        with self._recorder.collecting(self._tail), quietly_without_gradients():
            dropped = [p for p in reversed(self._pending) if not self._is_kept(p)]
        for pending in dropped:
            pending.call.graph.erase_node(pending.call)
        self._pending.clear()

    def _is_kept(self, pending: _Pending) -> bool:
        with keeping_variables(pending.hook):
            return pending.is_alive() and self._trace(pending)

    def _trace(self, pending: _Pending) -> bool:
        assert self._recorder is not None
        known, before = len(self._faults), Snapshot(self._module, pending.hook)
        try:
            with self._recorder.keeping_nodes(), register_optimizer_step_pre_hook(_refuse_a_step):
                region = self._region_of(pending)
            problem = next(
                (f"is wrong once exported: {each}" for each in self._faults[known:]), None
            )
            if changed := before.changed():
                problem = f"sets {changed[0]}, which no graph can do. Change a buffer in place"
            problem = problem or self._problem_in(region, pending)
        except Exception as error:
            if isinstance(error, MeshtraceError) and not pending.is_shared:
                raise
            first = str(error).strip().partition("\n")[0].rstrip(".")
            problem = f"cannot be traced: {type(error).__name__}: {first}"
        if problem is None:
            self._regions.append(region)
        elif pending.is_shared:
            del self._faults[known:]
            self.unsavable = self.unsavable or f"{pending.what}, whose backward {problem}"
        else:
            raise refusal(f"{pending.what}, whose backward {problem}")
        return problem is None

    def _region_of(self, pending: _Pending) -> Region:
        recorder = self._recorder
        assert recorder is not None
        made = [recorder.gradient_for(each) for each in pending.like]
        with recorder.collecting(nodes := list[fx.Node]()):
            results = [
                recorder.node_of(each) for each in pending.run(*(tensor for _, tensor in made))
            ]
        nodes = [each for each in nodes if getattr(each.target, "namespace", None) != "profiler"]
        return Region(pending.call, [node for node, _ in made], nodes, results)

    def _problem_in(self, region: Region, pending: _Pending) -> str | None:
        recorder = self._recorder
        assert recorder is not None
        own = {*region.gradients, *(each for each in region.nodes if each.op != "get_attr")}

        def keeps_a_tensor() -> bool:
            return not own.isdisjoint(recorder.nodes_of_live_tensors())

        if keeps_a_tensor():
            gc.collect()  # It may only wait in a cycle.
        if keeps_a_tensor():
            return (
                "keeps a tensor in a Python variable, which no graph can do. Copy it into a buffer"
            )
        if pending.is_shared and not region.nodes:
            return "runs no op on the gradient that it is given"
        return None

    def cut_out(self, module: fx.GraphModule) -> None:
        try:
            cut_out(module, self._regions, self._tail)
        except TooLate as error:
            raise refusal(
                f"the backward of {error} reads a tensor that the forward computes only later"
            ) from None


def _refuse_a_step(*_: object) -> None:
    raise RuntimeError("it steps an optimizer")


def _hooked(hook: Any, gradient: torch.Tensor) -> list[torch.Tensor]:
    result = hook(gradient)
    return [gradient if result is None else result]


def _accumulated(
    weight: torch.Tensor, hook: Any, gradient: torch.Tensor
) -> list[torch.Tensor | None]:
    weight.grad = gradient
    try:
        hook(weight)
        return [weight.grad]
    finally:
        weight.grad = None


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _zeros(value: Any) -> torch.Tensor | None:
    return torch.zeros_like(value) if torch.is_tensor(value) else None


def _is_in(value: object, items: Any) -> bool:
    return any(value is each for each in items)


def _index(value: object, items: Sequence[object]) -> int:
    return next(at for at, each in enumerate(items) if each is value)
