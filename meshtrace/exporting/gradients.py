"""Finding what an export would drop from the backward, so that training through it is refused.

A graph holds ops, and its backward is theirs or one that ``backwards`` has traced. Whatever else
steers autograd would be lost in silence.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from meshtrace._torch import frames, patches
from meshtrace._torch.comm_ops import tensors_in
from meshtrace._torch.dispatch import export_is_tracing, without_torch_functions
from meshtrace._torch.export_tracer import is_unknown_to_export
from meshtrace._torch.exports import (
    hooks_on,
    hooks_on_accumulator,
    is_replicated_by_hooks,
    saved_tensors_are_altered,
)
from meshtrace._torch.modes import Args, Kwargs
from meshtrace.errors import UsageError
from meshtrace.exporting.backward_ops import name_of_hook
from meshtrace.exporting.backwards import Backwards, refusal

#: The key in ``graph_module.meta`` of why a file would lack a hook, and of the known hooks.
HOOKS = "meshtrace_hooks"
_HOOKING = {"register_hook": False, "register_post_accumulate_grad_hook": True}
_STRAY = (
    "uses a tensor that takes a gradient but is no parameter of the module, and export makes it a "
    "constant. Export a module that holds it as an nn.Parameter"
)
#: By the name of a method or a property of tensors. ``no_grad`` makes none of them harmless.
_STEERING = {
    "grad_fn": "reaches into autograd's graph, which export does not keep",
    "data": "uses .data, which export does not keep apart from its tensor. Use detach()",
}
_BACKWARDS = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


class GradientWatch(TorchFunctionMode):
    """Watches a non-strict export."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        #: What would give a wrong gradient, each with its place.
        self.faults: list[str] = []
        #: The same, on tensors that take no gradient as the module and its inputs now are.
        self.dormant: list[str] = []
        self.backwards = Backwards(module, self.faults)

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.get_ident()
        contexts: list[tuple[Any, str]] = []

        def __init__(context: Any) -> None:
            # A function that runs inside an op runs again whenever that op does.
            if threading.get_ident() == thread and export_is_tracing() and torch.is_grad_enabled():
                cls = context._forward_cls
                if _can_be_kept(cls) and self.backwards.is_recording():
                    what = _at_line(f"calls the autograd function {cls.__name__}")
                    self.backwards.intercept(context, what, partial(self.dormant.append, what))
                else:
                    contexts.append((context, _at_line(_about_function(cls))))

        failure = None
        try:
            with patches.EXPORT_FUNCTIONS.applied(lambda _: __init__), self:
                yield
        except Exception as error:
            failure = error
        for context, what in contexts:  # Only by now does each know its inputs.
            (self.faults if any(context.needs_input_grad or ()) else self.dormant).append(what)
        if self.faults:  # It is the likely cause of a failure too, and the clearer one.
            raise refusal(self.faults[0])
        if failure is not None:
            raise failure

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if torch.compiler.is_dynamo_compiling() or not export_is_tracing():
            return func(*args, **kwargs or {})
        name = getattr(getattr(func, "__self__", func), "__name__", "")
        if name in _HOOKING:
            return self._hook(func, args, kwargs or {}, is_accumulated=_HOOKING[name])
        if name == "data" and func.__name__ == "__get__" and not torch.is_grad_enabled():
            return args[0].detach()
        self._look(func, args, kwargs or {}, sys._getframe(1))
        strays = list(filter(is_unknown_to_export, tensors_in((args, kwargs))))
        result = func(*args, **kwargs or {})
        if (
            strays
            and torch.is_grad_enabled()
            and any(each.requires_grad for each in tensors_in(result))
        ):
            self._note(_STRAY, strays)
        return result

    def _hook(
        self, func: Callable[..., object], args: Args, kwargs: Kwargs, *, is_accumulated: bool
    ) -> object:
        handle, (tensor, hook) = func(*args, **kwargs), (*args, *kwargs.values())
        if self.backwards.is_recording():
            self.backwards.add_hook(tensor, hook, handle, is_accumulated=is_accumulated)
        else:
            self._note("registers a hook inside a higher-order op, which export drops", args)
        return handle

    def _look(self, func: Callable[..., object], args: Args, kwargs: Kwargs, at: FrameType) -> None:
        name, operands = getattr(getattr(func, "__self__", func), "__name__", ""), (args, kwargs)
        caller = frames.caller_past_modes(at)
        is_users = frames.is_user_file(frames.file_of(caller))
        is_setter = getattr(func, "__name__", "") == "__set__"
        if name in _STEERING and is_users:
            self._note(_STEERING[name], operands, always=name == "data")
        elif any(func is each for each in _BACKWARDS):
            self._note(
                "takes a gradient inside the forward or a backward. Take it outside", operands
            )
        elif name == "grad" and is_users and self.backwards.results is not None:
            if args[0].grad is None:  # Only a weight whose own hook is being traced has one.
                self._note("uses the .grad of another weight", operands, always=True)
        elif name == "requires_grad_" or (name == "requires_grad" and is_setter):
            if not all((*args[1:], *kwargs.values())):
                self._note("freezes a tensor inside the forward. Use detach()", operands)
        elif torch.is_inference_mode_enabled():
            self._note("runs under inference_mode, which export drops. Use no_grad", operands)
        elif not torch.is_grad_enabled():
            return
        elif frames.rewrites_a_collective(caller):
            self._note(
                "calls a collective in place, which autograd ignores and export does not. Use "
                "DTensor's redistribute or a functional collective, or call it under no_grad",
                operands,
            )
        elif saved_tensors_are_altered():
            self._note("runs under saved_tensors_hooks, which export drops", operands)

    def _note(self, what: str, operands: object, *, always: bool = False) -> None:
        with without_torch_functions():
            floats = [t for t in tensors_in(operands) if t.is_floating_point() or t.is_complex()]
            is_fault = always or any(each.requires_grad for each in floats)
        if is_fault or floats:
            found = self.faults if is_fault else self.dormant
            found.append(_at_line(what))


def _at_line(what: str) -> str:
    return f"{frames.user_line() or 'the module'} {what}"


def _can_be_kept(cls: type[torch.autograd.Function]) -> bool:
    """torch's own functions, but for its collectives, work on autograd's graph itself."""
    return cls.__module__.startswith("torch.distributed.") or not cls.__module__.startswith(
        "torch."
    )


def _about_function(cls: type[torch.autograd.Function]) -> str:
    if cls is torch.utils.checkpoint.CheckpointFunction:
        return "calls a reentrant checkpoint, whose backward export drops. Pass use_reentrant=False"
    if cls.__module__.startswith("torch.nn.modules."):
        return "calls a module that has a backward hook, which export drops"
    return "calls an autograd function inside a higher-order op, where export drops its backward"


def require_no_module_hooks(module: nn.Module) -> None:
    for name, part in module.named_modules():
        where = name or type(part).__name__
        if isinstance(part, DistributedDataParallel) or is_replicated_by_hooks(part):
            raise refusal(f"DDP averages the gradients of {where} in hooks, which export drops")
        hooks = [*part._backward_hooks.values(), *part._backward_pre_hooks.values()]
        if hooks:
            hook = getattr(hooks[0], "__name__", type(hooks[0]).__name__)
            raise refusal(f"{where} has the backward hook {hook}, which export drops")


def require_hooks_in_the_graph(program: ExportedProgram) -> None:
    """Raise if a parameter has a hook that a file would lack.

    ``module()`` holds the very same parameters, so it has all of their hooks.
    """
    advice = "Remove it before you export, and register it on the loaded module."
    reason, known = program.graph_module.meta[HOOKS]
    if reason:
        raise UsageError(f"cannot save for training: {reason}. {advice}")
    for name, weight in program.named_parameters():
        if not weight.requires_grad:
            continue
        for hook in map(name_of_hook, hooks_on_accumulator(weight)):
            raise UsageError(
                f"cannot save for training: {name} has the hook {hook} on its AccumulateGrad node, "
                f"which no file can hold. Use register_post_accumulate_grad_hook. {advice}"
            )
        for hook in map(name_of_hook, (*hooks_on(weight, False), *hooks_on(weight, True))):
            tied = (other for other, each in program.named_parameters() if each is weight)
            if hook != "_on_parameter" and not any((each, hook) in known for each in tied):
                raise UsageError(
                    f"cannot save for training: {name} has got the hook {hook} since it was "
                    "exported. Export it again."
                )
