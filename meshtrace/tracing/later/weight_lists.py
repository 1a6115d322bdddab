"""Lists a model's weights for clipping, without a walk through all its modules in each step."""

import inspect
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import torch
from torch import nn

from meshtrace.tracing.later.in_place import model_of


def with_weights_listed(clip: Callable[..., Any]) -> Callable[..., Any]:
    """The walk of ``model.parameters()`` would take a tenth of a replayed step."""

    def clip_grad_norm_(parameters: Any, *args: object, **kwargs: object) -> object:
        model = None if torch.compiler.is_compiling() else model_of(_module_of(parameters))
        if model and (weights := model.listed_weights()):
            parameters.close()
            parameters = weights
        return clip(parameters, *args, **kwargs)

    return clip_grad_norm_


def _module_of(given: object) -> nn.Module | None:
    """Return the model if this is its ``parameters()``, and none has been taken yet."""
    if type(given) is not GeneratorType or given.gi_code is not nn.Module.parameters.__code__:
        return None
    variables = inspect.getgeneratorlocals(given)
    is_whole = inspect.getgeneratorstate(given) == inspect.GEN_CREATED and variables["recurse"]
    return variables["self"] if is_whole else None
