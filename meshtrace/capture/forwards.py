"""What the stack tells of the forward that is running."""

import itertools
from collections.abc import Mapping
from types import FrameType

import torch
from torch.nn.utils.parametrize import ParametrizationList

from meshtrace._torch import frames
from meshtrace._torch.modes import Args, operands


def outermost_forward() -> FrameType | None:
    """Return the call of a module that has weights, or of a pipeline's schedule."""
    found = frames.module_calls()
    if not found or not frames.CALL_MODULE.runs(found[-1]):
        return found[-1] if found else None
    module = found[-1].f_locals["self"]
    has_weights = next(module.parameters(), None) is not None
    return found[-1] if has_weights and not isinstance(module, ParametrizationList) else None


def is_a_metrics_op(args: Args) -> bool:
    """Return whether an op is in a module without weights, and is given nothing that trains.

    It does not show that a forward trains, since torchmetrics turns gradients on in an evaluation.
    """
    if any(each.requires_grad for each in operands(args, {})):
        return False
    innermost = frames.module_calls()[:1]
    modules = (each.f_locals["self"] for each in innermost if frames.CALL_MODULE.runs(each))
    return any(next(each.parameters(), None) is None for each in modules)


def is_called_by_compiled_code(forward: FrameType) -> bool:
    """Return whether Dynamo is at work outside the user's line that has called a forward."""
    stack = frames.outwards(forward)
    callers = itertools.dropwhile(lambda f: not frames.is_user_file(frames.file_of(f)), stack)
    return any(map(frames.DYNAMO.runs, callers))


def batch_in(given: object, depth: int = 3) -> list[torch.Tensor]:
    if isinstance(given, torch.Tensor):
        return [given]
    if isinstance(given, Mapping):
        given = list(given.values())
    parts = given if isinstance(given, list | tuple) and depth >= 0 else ()
    return [tensor for part in parts for tensor in batch_in(part, depth - 1)]
