"""Distributed checkpoints, of which only the traced ranks' shards are written."""

from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from meshtrace._torch import patches
from meshtrace._torch.patching import after_import, together


def _at_once(original: Callable[..., Future[Any]]) -> Callable[..., Future[Any]]:
    """Make an asynchronous save finish before it returns.

    A thread's calls would fall at another place in the schedule in every run.
    """

    def execute_save(*args: object, **kwargs: object) -> Future[Any]:
        wait([future := original(*args, **kwargs)])
        return future

    return execute_save


def _among(heard: Callable[[], Collection[int]], original: Callable[..., object]) -> object:
    """Plan a save among the traced ranks alone.

    A rank that is not traced seems to hold a traced one's shards, and would get to save them.
    """

    def dedup_save_plans(plans: list[Any], *args: object) -> object:
        own = [p if n in heard() else replace(p, items=[]) for n, p in enumerate(plans)]
        return original(own if len(plans) > 1 else plans, *args)

    return dedup_save_plans


def _patched(
    heard: Callable[[], Collection[int]], module: ModuleType
) -> AbstractContextManager[None]:
    in_a_thread = module.state_dict_saver._ThreadBasedAsyncCheckpointExecutor
    patch = patches.PARTIAL_CHECKPOINTS
    return together(
        patch.applied_at("_validate_global_plan", lambda _: lambda plan, metadata: []),
        patch.applied_at("_ProcessBasedAsyncCheckpointExecutor", lambda _: in_a_thread),
        patch.applied_at("dedup_save_plans", partial(_among, heard)),
        patch.applied_at("execute_save", _at_once),
    )


def partial_checkpoints(heard: Callable[[], Collection[int]]) -> AbstractContextManager[None]:
    """Let a distributed checkpoint be saved by the traced ranks alone.

    ``heard`` gives the positions of the members whose own objects the last gather brought.
    """
    return after_import("torch.distributed.checkpoint", partial(_patched, heard))
