"""Distributed checkpoints, of which only the traced ranks' shards are written."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from meshtrace._torch import patches
from meshtrace._torch.importing import after_import
from meshtrace._torch.patching import together


def _at_once(original: Callable[..., Future[Any]]) -> Callable[..., Future[Any]]:
    """A thread's calls would fall at another place in the schedule in every run."""

    def execute_save(*args: object, **kwargs: object) -> Future[Any]:
        wait([future := original(*args, **kwargs)])
        return future

    return execute_save


def _patched(module: ModuleType) -> AbstractContextManager[None]:
    in_a_thread = module.state_dict_saver._ThreadBasedAsyncCheckpointExecutor
    patch = patches.PARTIAL_CHECKPOINTS
    return together(
        patch.applied_at("_validate_global_plan", lambda _: lambda plan, metadata: []),
        patch.applied_at("_ProcessBasedAsyncCheckpointExecutor", lambda _: in_a_thread),
        patch.applied_at("execute_save", _at_once),
    )


def partial_checkpoints() -> AbstractContextManager[None]:
    return after_import("torch.distributed.checkpoint", _patched)
