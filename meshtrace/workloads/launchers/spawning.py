"""Ranks that ``multiprocessing`` starts: packing what each is to call, and calling it."""

import copy
import io
import multiprocessing
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from multiprocessing import managers, popen_fork, spawn
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy
import torch

from meshtrace._torch import patches
from meshtrace._torch.patching import together
from meshtrace.errors import UsageError

#: A process whose function comes from one of these is a helper, and never a rank.
_OF_HELPERS = ("multiprocessing.", "concurrent.", "torch.utils.data.")
#: This one has no frames, so that a number in a pickle can be replaced by a longer one.
_PROTOCOL = 3
_OF_THE_MAIN_MODULE = ("sys_path", "dir", "init_main_from_name", "init_main_from_path")


def _unshared(kind: str) -> object:
    """Return a new queue, lock or the like, which no other process holds."""
    context = multiprocessing.get_context("fork")
    return context.Pipe()[0] if kind == "Connection" else getattr(context, kind)()


class _Unsharing:
    """A rank is started without its parent, so it gets its own of what they would share."""

    def reducer_override(self, value: object) -> Any:
        kind = type(value)
        if isinstance(value, managers.DictProxy | managers.ListProxy):
            return copy.copy, (value._getvalue(),)
        is_shared = kind.__module__ in ("multiprocessing.queues", "multiprocessing.synchronize")
        if kind is Connection or (is_shared and kind.__name__ not in ("Barrier", "Event")):
            return _unshared, (kind.__name__,)
        if is_shared or kind.__module__ in (
            "multiprocessing.managers",
            "multiprocessing.sharedctypes",
        ):
            raise UsageError(f"traced ranks cannot share a {kind.__name__} of multiprocessing")
        return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)


class _ByName(_Unsharing, pickle.Pickler):
    pass


class _ByValue(_Unsharing, cloudpickle.Pickler):
    pass


def packed_call(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], how: str
) -> bytes:
    """Pack a child's call, as the start method ``how`` hands it over.

    A spawned child imports the main module again. A forked one has its parent's, and its seeds.
    """
    if (
        getattr(function, "__module__", None) == "torch.multiprocessing.spawn"
    ):  # It only catches the exceptions.
        function, args = args[0], (args[1], *args[2])  # type: ignore[assignment, misc]
    known = spawn.get_preparation_data("rank")
    wanted = _OF_THE_MAIN_MODULE[: 2 if how == "fork" else None]
    seeds = (torch.get_rng_state().tolist(), numpy.random.get_state()) if how == "fork" else None
    pickle.dump(
        ({key: known[key] for key in wanted if key in known}, seeds),
        file := io.BytesIO(),
        _PROTOCOL,
    )
    (_ByValue if how == "fork" else _ByName)(file, _PROTOCOL).dump((function, args, kwargs))
    return file.getvalue()


def run_call(call: bytes) -> object:
    """In a rank: make a call that a scout of this run has packed."""
    preparation, seeds = pickle.load(file := io.BytesIO(call))
    spawn.prepare(preparation)
    function, args, kwargs = pickle.load(file)
    if seeds:
        torch.set_rng_state(torch.tensor(seeds[0], dtype=torch.uint8))
        numpy.random.set_state(seeds[1])
    return function(*args, **kwargs)


def forking_children(
    around: Callable[[Any, str], AbstractContextManager[None]] = lambda process, how: nullcontext(),
) -> AbstractContextManager[None]:
    """Inside the block, every child of ``multiprocessing`` is a fork, which imports nothing again.

    Each is forked inside what ``around`` makes of it and of the start method that was asked for.
    """

    def popen_for(how: str) -> Callable[[object], object]:
        def _Popen(process: Any) -> object:
            with around(process, how):
                return popen_fork.Popen(process)

        return lambda _: _Popen

    methods = {"Fork": "fork", "Spawn": "spawn", "ForkServer": "spawn"}
    patch = patches.FORKED_CHILDREN
    return together(
        *(patch.applied_at(f"{k}Process._Popen", popen_for(v)) for k, v in methods.items())
    )


def call_of(process: Any, how: str) -> bytes | Exception | None:
    """Return a child's packed call, or why it cannot be packed, or None for a helper."""
    function, args, kwargs = process._target, process._args, process._kwargs
    if function is None:  # A subclass has its own run().
        (own := copy.copy(process))._config = {}
        function, args = type(process).run, (own,)
    if (getattr(function, "__module__", None) or "").startswith(_OF_HELPERS):
        return None
    method = multiprocessing.get_start_method(allow_none=True)
    try:
        return packed_call(function, args, kwargs, how)
    except Exception as error:
        return error
    finally:
        multiprocessing.set_start_method(method, force=True)
