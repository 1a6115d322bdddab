"""Finding what an export would drop from the backward, so that training through it is refused.

A graph holds ops, and its backward is theirs. Whatever else steers autograd is lost in silence.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from meshtrace._torch.exports import (
    apply_function,
    is_replicated_by_hooks,
    is_unknown_to_export,
    saved_tensors_are_altered,
)
from meshtrace.errors import UsageError

_AS_AN_OP = (
    "Write it with torch.library.custom_op and register_autograd, or with DTensor's "
    "redistribute and grad_placements"
)
_HOOK = "registers a hook on a gradient, which export drops. Register it on a parameter afterwards"
_STRAY = (
    "uses a tensor that takes a gradient but is no parameter of the module, and export makes it a "
    "constant. Export a module that holds it as an nn.Parameter"
)
#: By the name of a method or a property of tensors.
_CALLS = {
    "register_hook": _HOOK,
    "register_post_accumulate_grad_hook": _HOOK,
    "grad_fn": "reaches into autograd's graph, which export does not keep",
    "data": "uses .data, which export does not keep apart from its tensor. Use detach()",
    "backward": "runs a backward inside the forward. Run it outside",
    "grad": "takes a gradient inside the forward. Take it outside",
}


def refusal(reason: str) -> UsageError:
    return UsageError(f"cannot export for training: {reason}.")


class GradientWatch(TorchFunctionMode):
    """Watches a non-strict export."""

    def __init__(self) -> None:
        super().__init__()
        #: What would give a wrong gradient, each with its place.
        self.faults: list[str] = []
        #: The same, on tensors that take no gradient as the module and its inputs now are.
        self.dormant: list[str] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.get_ident()

        def apply(cls: type[torch.autograd.Function], *args: object, **kwargs: object) -> object:
            # A function that runs inside an op runs again whenever that op does.
            if threading.get_ident() == thread and export_is_tracing():
                self._note(_about_function(cls), (args, kwargs))
            return apply_function(cls, *args, **kwargs)

        try:
            with patches.EXPORT_FUNCTIONS.applied(lambda _: classmethod(apply)), self:
                yield
        except Exception:
            if not self.faults:  # Otherwise the fault is the likely cause, and the clearer one.
                raise
        if self.faults:
            raise refusal(self.faults[0])

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if torch.compiler.is_dynamo_compiling() or not export_is_tracing():
            return func(*args, **kwargs or {})
        self._look(func, (args, kwargs), sys._getframe(1))
        strays = list(filter(is_unknown_to_export, tensors_in((args, kwargs))))
        result = func(*args, **kwargs or {})
        if strays and any(each.requires_grad for each in tensors_in(result)):
            self._note(_STRAY, strays)
        return result

    def _look(self, func: Callable[..., object], operands: object, frame: FrameType) -> None:
        name = getattr(getattr(func, "__self__", func), "__name__", "")
        caller = frames.caller_past_modes(frame)
        is_users = frames.is_user_file(frames.file_of(caller))
        if name in _CALLS and (is_users or _CALLS[name] is _HOOK):
            self._note(_CALLS[name], operands)
        elif frames.rewrites_a_collective(caller):
            self._note(
                "calls a collective in place, which autograd ignores and export does not. Use "
                "DTensor's redistribute or a functional collective, or call it under no_grad",
                operands,
            )
        elif torch.is_inference_mode_enabled():
            with torch.enable_grad():
                self._note("runs under inference_mode, which export drops. Use no_grad", operands)
        elif saved_tensors_are_altered():
            self._note("runs under saved_tensors_hooks, which export drops", operands)

    def _note(self, what: str, operands: object) -> None:
        with without_torch_functions():
            floats = [t for t in tensors_in(operands) if t.is_floating_point() or t.is_complex()]
            if floats and torch.is_grad_enabled():
                found = self.faults if any(t.requires_grad for t in floats) else self.dormant
                found.append(f"{frames.user_line() or 'the module'} {what}")


def _about_function(cls: type[torch.autograd.Function]) -> str:
    if cls is torch.utils.checkpoint.CheckpointFunction:
        return "calls a reentrant checkpoint, whose backward export drops. Pass use_reentrant=False"
    return f"calls the autograd function {cls.__name__}, whose backward export drops. {_AS_AN_OP}"


def require_no_module_hooks(module: nn.Module) -> None:
    for name, part in module.named_modules():
        where = name or type(part).__name__
        if isinstance(part, DistributedDataParallel) or is_replicated_by_hooks(part):
            raise refusal(f"DDP averages the gradients of {where} in hooks, which export drops")
        hooks = [*part._backward_hooks.values(), *part._backward_pre_hooks.values()]
        if hooks:
            hook = getattr(hooks[0], "__name__", type(hooks[0]).__name__)
            raise refusal(f"{where} has the backward hook {hook}, which export drops")


def require_no_parameter_hooks(program: ExportedProgram) -> None:
    """``module()`` holds the very same parameters, so their hooks are lost only in a file."""
    for name, value in program.state_dict.items():
        if value._backward_hooks or value._post_accumulate_grad_hooks:
            raise UsageError(
                f"cannot save for training: {name} has a hook on its gradient, which no file can "
                "hold. Remove it before you save, and register it on the loaded module."
            )
