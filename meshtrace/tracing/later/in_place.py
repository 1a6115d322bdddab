"""Puts a function of ours in the place of a model's own call."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from meshtrace._torch import wrappers
from meshtrace._torch.dispatch import disable_dynamo
from meshtrace.tracing.later.models import Model

Function = Callable[..., Any]


class _InPlaceOf:
    """In a copy or a pickle of the module, this is None.

    Only this holds the model and its recordings, so that they are freed with the module.
    """

    def __init__(self, model: Model, forward: Function) -> None:
        self.model, self._forward = model, forward
        self.replaced = vars(model.module).get(wrappers.CALL_IN_PLACE)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        run = self.replaced or wrappers.plain_call(self.model.module)
        if self.model.is_retired:
            return run(*args, **kwargs)
        self.model.see_call()
        return self._forward(self.model, run, args, kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()


def call_in_place_of(model: Model, forward: Function) -> Callable[[], None]:
    """Return a function that undoes this, and keeps nothing alive."""
    vars(model.module)[wrappers.CALL_IN_PLACE] = _InPlaceOf(model, forward)
    module = weakref.ref(model.module)

    def undo() -> None:
        if call := _ours_in(module()):
            vars(module())[wrappers.CALL_IN_PLACE] = call.replaced

    return undo


def watching_wrappers() -> AbstractContextManager[object]:
    """Stop the replays of a model when DDP or FSDP1 wraps it."""

    @disable_dynamo
    def see(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and wrappers.is_wrapping(parent, name):
            for model in filter(None, map(model_of, child.modules())):
                model.see_wrapper()

    return register_module_module_registration_hook(see)


def model_of(module: nn.Module | None) -> Model | None:
    return call.model if (call := _ours_in(module)) else None


def _ours_in(module: nn.Module | None) -> _InPlaceOf | None:
    call = getattr(module, wrappers.CALL_IN_PLACE, None)
    return call if type(call) is _InPlaceOf else None
