"""Telling a failure in the user's terms, from the tensors that the rank still holds."""

import gc
import math
import re
import traceback
from collections.abc import Iterator
from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshtrace._torch import frames
from meshtrace._torch.dispatch import disable_current_modes, tree_leaves
from meshtrace._torch.dtensor import uneven_dims
from meshtrace._torch.groups import axis_sizes
from meshtrace.capture.sites import clean_name
from meshtrace.tracing.failures.advice import Diagnosis
from meshtrace.tracing.failures.failure import Raised, chain

T = TypeVar("T")

_ONE_MESH = (
    "Put them on one mesh: give the others a style that replicates them along the missing axes."
)
_CLIP_APART = (
    "Or take get_total_norm of each mesh's gradients, join the norms, and call "
    "clip_grads_with_norm_ for each."
)


def diagnose(error: BaseException) -> Diagnosis | None:
    text = "\n".join(map(str, chain(error)))
    with disable_current_modes():
        if re.search("same mesh|cross-mesh|different mesh", text):
            return _two_meshes(error)
        if re.search(r"Expected a \w+ tangent but got a plain Tensor", text):
            return Diagnosis(
                "an output of a compiled region is unused, so it got no gradient", None
            )
        if re.search("Sharding propagation failed|must match|mismatch|shape", text):
            return _guessed_size(Raised.of(error).summary)
    return None


def _alive(kind: type[T]) -> Iterator[T]:
    """Return the objects of a type that this rank has made.

    Its loader's are frozen, and so not listed.
    """
    return (each for each in gc.get_objects() if issubclass(type(each), kind))


def _parameter_names() -> dict[int, str]:
    """Return each parameter's longest name, which is the one in the outermost module."""
    named = (
        pair
        for module in _alive(nn.Module)
        if "_parameters" in vars(module)
        for pair in module.named_parameters()
    )
    by_length = sorted(((id(p), clean_name(name)) for name, p in named), key=lambda e: len(e[1]))
    return dict(by_length)


def _axes(mesh: DeviceMesh) -> str:
    return f"({', '.join(axis_sizes(mesh))})"


def _two_meshes(error: BaseException) -> Diagnosis | None:
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_clipping = any(map(frames.CLIPPING.runs, stack))
    # Clipping and optimizers have the parameters, which have names. Any op has its arguments.
    for variable, what in (
        ("parameters", "gradients"),
        ("params", "parameters"),
        ("args", "operands"),
    ):
        for frame in reversed(stack):
            first_on: dict[DeviceMesh, DTensor] = {}
            for tensor in tree_leaves(frame.f_locals.get(variable)):
                if isinstance(tensor, DTensor) and isinstance(tensor.device_mesh, DeviceMesh):
                    first_on.setdefault(tensor.device_mesh, tensor)
            if len(first_on) < 2:
                continue
            names = _parameter_names()
            places = (
                names.get(id(tensor), f"a tensor of shape {list(tensor.shape)}")
                + f" on {_axes(mesh)}"
                for mesh, tensor in first_on.items()
            )
            count = "two" if len(first_on) == 2 else len(first_on)
            fix = f"{_ONE_MESH} {_CLIP_APART}" if is_clipping else _ONE_MESH
            return Diagnosis(f"the {what} lie on {count} meshes, with {' and '.join(places)}", fix)
    return None


def _guessed_size(message: str) -> Diagnosis | None:
    """Explain an error that comes from a size which ``from_local`` has guessed.

    The message must have both a size that does not divide, and this rank's guess at it.
    """
    numbers = set(map(int, re.findall(r"(?<![\w.])\d{1,18}\b", message)))
    for tensor in _alive(DTensor):
        spec = getattr(tensor, "_spec", None)
        if spec is None or not isinstance(spec.mesh, DeviceMesh):
            continue
        for dim, mesh_dims in uneven_dims(spec).items():
            axes = [list(axis_sizes(spec.mesh).items())[each] for each in mesh_dims]
            size, shard = tensor.shape[dim], tensor._local_tensor.shape[dim]
            guess = shard * math.prod(count for _, count in axes)
            if isinstance(guess, int) and isinstance(size, int) and {size, guess} <= numbers:
                by = " times ".join(f"{axis}={count}" for axis, count in axes)
                return Diagnosis(
                    f"{size} does not divide by {by}, so from_local guessed the whole size wrongly "
                    "from this rank's shard",
                    "Pass DTensors from one module to the next, with use_local_output=False. Or "
                    "give from_local its shape and stride, or choose a size that divides.",
                )
    return None
