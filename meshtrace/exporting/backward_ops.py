"""The higher-order ops that give a graph a backward of the user's own.

Each takes the backward as a graph, which gets the gradients and then the op's ``saved`` values.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any
from weakref import ref

import torch
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._torch.dispatch import HigherOrderOperator
from meshtrace._torch.exports import hooks_on
from meshtrace.errors import UsageError
from meshtrace.opaque.dtensor_ops import in_traced_backward

Graph = Callable[..., Sequence[Any]]


def _run(graph: Graph, gradients: Sequence[Any], saved: Sequence[object]) -> Sequence[Any]:
    """The graph was traced on contiguous gradients, for which ``contiguous()`` left no op."""
    return _call(graph, *(g if g is None else g.contiguous() for g in gradients), *saved)


def _call(graph: Graph, *args: object) -> Sequence[Any]:
    before = in_traced_backward.set(True)
    try:
        return graph(*args)
    finally:
        in_traced_backward.reset(before)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.graph, ctx.name, outputs, saved, dirty, ctx.absent = parts
        ctx.set_materialize_grads(ctx.absent is None)
        ctx.others = [
            (torch.is_tensor(each), None if torch.is_tensor(each) else each) for each in saved
        ]
        # A buffer may change before the backward, or in it. Its ``data`` is not checked for that.
        tensors = filter(torch.is_tensor, saved)
        ctx.save_for_backward(*(each if each.requires_grad else each.data for each in tensors))
        ctx.mark_dirty(*(inputs[at] for at in dirty if at is not None))
        pairs = zip(outputs, dirty, strict=True)
        return tuple(output.detach() if at is None else inputs[at] for output, at in pairs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if [at for at, each in enumerate(gradients) if each is None] != list(ctx.absent or ()):
            raise UsageError(
                f"the backward of {ctx.name} gets None for other results than in the export. "
                "Remove its set_materialize_grads(False)."
            )
        tensors = iter(ctx.saved_tensors)
        saved = [next(tensors) if is_tensor else other for is_tensor, other in ctx.others]
        return None, *_run(ctx.graph, gradients, saved)


def custom_backward(
    graph: Graph,
    saved: Sequence[object],
    name: str,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    dirty: Sequence[int | None],
    frozen: Sequence[torch.Tensor],
    absent: Sequence[int] | None,
) -> tuple[torch.Tensor, ...]:
    """Return ``outputs`` as the results of an autograd function, whose forward has already run.

    ``dirty`` has for each output the index of the input that it is, if that was changed in place.
    ``frozen`` are the inputs that took no gradient when the backward was traced. If that takes
    None for a missing gradient, and not zeros, ``absent`` has the outputs for which it got None.
    """
    if torch.is_grad_enabled() and any(each.requires_grad for each in frozen):
        raise UsageError(
            f"an input of {name} took no gradient when the program was exported, so its backward "
            "gives none. Export it again with the weights and the inputs that you train."
        )
    return _Attached.apply((graph, name, outputs, saved, dirty, absent), *inputs)


def gradient_hook(graph: Graph, saved: Sequence[object], name: str, tensor: torch.Tensor) -> None:
    """Do what ``tensor.register_hook`` does."""
    if tensor.requires_grad:
        tensor.register_hook(
            lambda given: None if given is None else _run(graph, [given], saved)[0]
        )


#: For each parameter: its hooks by their names, as the latest forward has left them.
_HOOKS = WeakIdKeyDictionary()


def parameter_hook(
    graph: Graph, saved: Sequence[object], name: str, tensor: torch.Tensor, is_accumulated: bool
) -> None:
    """Give a parameter a hook, once. It may run before its gradient is accumulated, or after."""
    if not tensor.requires_grad:
        return
    hooks = _HOOKS.setdefault(tensor, {})
    if name not in hooks:
        register = (
            tensor.register_post_accumulate_grad_hook if is_accumulated else tensor.register_hook
        )
        register(partial(_on_parameter, ref(tensor), name, is_accumulated))
    # The parameter itself is left out, since the entry would then keep its own key alive.
    hooks[name] = graph, [_ITSELF if each is tensor else _detached(each) for each in saved]


_ITSELF = object()


def _detached(value: object) -> object:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _on_parameter(
    held: Callable[[], Any], name: str, is_accumulated: bool, given: torch.Tensor | None
) -> torch.Tensor | None:
    parameter = held()
    if given is None:
        return None
    # ``program.module()`` shares its parameters with the original, whose own hook may be there.
    if name.rpartition("#")[0] in map(name_of_hook, hooks_on(parameter, is_accumulated)):
        return None
    graph, saved = _HOOKS[parameter][name]
    saved = [parameter if each is _ITSELF else each for each in saved]
    if not is_accumulated:
        return _run(graph, [given], saved)[0]
    (parameter.grad,) = _call(graph, parameter.grad, *saved)
    return None


def name_of_hook(hook: object) -> str:
    function = hook.func if isinstance(hook, partial) else hook
    return str(getattr(function, "__qualname__", type(function).__qualname__))


FUNCTIONS: dict[str, Callable[..., object]] = {
    each.__name__: each for each in (custom_backward, gradient_hook, parameter_hook)
}


class _Op(HigherOrderOperator):
    """It needs no dispatch, since its function calls only what any mode can handle."""

    def __call__(self, *args: Any) -> object:
        return FUNCTIONS[self.name()](*args)


@cache
def op_for(function: Callable[..., object]) -> HigherOrderOperator:
    """Return the op that stands for a function in a graph. torch knows it from then on."""
    return _Op(function.__name__)
