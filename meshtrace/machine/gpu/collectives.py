"""Collectives on the device's tensors. gloo, or the fake backend, gets their views on the host."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from meshtrace._torch import patches, registration
from meshtrace._torch.c10d import unwatched_then
from meshtrace._torch.dispatch import disable_dynamo, hidden_from_modes, tree_map_only
from meshtrace.machine.gpu import native

#: On the storage of a view, the tensor that it is a view of.
_ORIGINAL = "_meshtrace_original"


@contextmanager
def registered() -> Iterator[None]:
    with registration.library("c10d") as add:
        for name in registration.op_names("c10d"):
            for key in ("CPU", "SparseCPU"):
                if registration.has_kernel(name, key):
                    add(name, key.replace("CPU", "CUDA"), partial(_kernel, name))
        yield


@disable_dynamo
def _kernel(name: str, /, *args: object, **kwargs: object) -> object:
    op = registration.op_named(name)
    with hidden_from_modes():
        views, named = tree_map_only(torch.Tensor, _view, (args, kwargs))
        result = registration.run_on_backend(op, views, named)
    # An op that returns tensors beside its Work returns its first argument.
    return (args[0], result[1]) if len(op._schema.returns) == 2 else result


def _view(tensor: torch.Tensor) -> torch.Tensor:
    view = native.on_host(tensor)
    if view is not tensor and not view.is_sparse:
        setattr(view.untyped_storage(), _ORIGINAL, tensor.detach())
    return view


def _original(view: torch.Tensor) -> torch.Tensor:
    return view if view.is_sparse else getattr(view.untyped_storage(), _ORIGINAL, view)


def futures_on_the_device() -> AbstractContextManager[None]:
    """Let the future of a gloo call hold the tensors that the script gave, and not their views."""

    def wrap(original: Callable[[dist.Work], Any]) -> Callable[[dist.Work], Any]:
        def get_future(work: dist.Work) -> object:
            return unwatched_then(
                original(work), lambda done: tree_map_only(torch.Tensor, _original, done.value())
            )

        return get_future

    return patches.DELIVER_VALUES.applied_at("get_future", wrap)
