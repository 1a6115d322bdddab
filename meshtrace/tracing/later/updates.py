"""Replays gradient clipping and the steps of torch's own optimizers."""

import ctypes
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from meshtrace._torch import patches
from meshtrace._torch.dispatch import disable_dynamo, local_part
from meshtrace._torch.patches import CLIPPING_FUNCTIONS
from meshtrace._torch.patching import together
from meshtrace._torch.storages import has_data
from meshtrace.capture.steps import Steps
from meshtrace.ir import Collective
from meshtrace.tracing.later.outlines import Layout, NoOutline, Outline, Pattern
from meshtrace.tracing.later.recordings import Effects, Recorder

Function = Callable[..., Any]
_COUNTERS = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}


class Updates:
    def __init__(self, recorder: Recorder, steps: Steps) -> None:
        self._recorder, self._steps = recorder, steps
        self._calls: Sequence[Collective] = steps.stream.notes.journal.collectives
        self._clips: dict[Hashable, tuple[Effects, Pattern | None]] = {}
        #: The groups of weights whose update has made no call.
        self._quiet: set[tuple[int, ...]] = set()
        #: Those that the running optimizer has begun, and the number of calls before the first.
        self._begun: list[tuple[int, ...]] = []
        self._first = 0

    def watching(self) -> AbstractContextManager[object]:
        """A hook cannot be added later, since torch is then going through its hooks."""
        return register_optimizer_step_post_hook(disable_dynamo(lambda *_: self._after_update()))

    def replaying(self) -> AbstractContextManager[None]:
        patch = patches.REPLAYS
        return together(
            *(patch.applied_at(name, self._clipping) for name in CLIPPING_FUNCTIONS),
            patch.applied_at("_init_group", self._emptying),
        )

    def _clipping(self, original: Function) -> Function:
        # A replayed backward gives the same gradients each time, so their ids stand for them.
        numbers: dict[tuple[Layout, ...], int] = {}
        last: dict[tuple[int, ...], int] = {}

        def clip(tensors: Any, *args: object, **kwargs: object) -> object:
            tensors = list(tensors) if isinstance(tensors, Iterator) else tensors
            if torch.compiler.is_compiling() or not isinstance(tensors, list):
                return original(tensors, *args, **kwargs)
            try:
                if (ids := tuple(map(id, tensors))) not in last:
                    last.clear()
                    last[ids] = numbers.setdefault(tuple(map(Layout.of, tensors)), len(numbers))
                key = (clip, last[ids], Outline((args, kwargs)).key())
            except NoOutline:
                return original(tensors, *args, **kwargs)
            if known := self._clips.get(key):
                self._recorder.repeat(known[0])
                return known[1] and known[1].make()
            with self._recorder.recording() as effects:
                norm = original(tensors, *args, **kwargs)
            if effects.may_be_repeated:
                self._clips[key] = (effects, None if norm is None else Pattern(norm))
            return norm

        return clip

    def _emptying(self, original: Function) -> Function:
        """Let an optimizer collect a group's weights, and take them away before it updates them."""

        def _init_group(optimizer: Optimizer, group: Any, *lists: list[Any]) -> object:
            result = original(optimizer, group, *lists)
            if torch.compiler.is_compiling() or not lists[0]:
                return result
            if (key := tuple(map(id, lists[0]))) not in self._quiet:
                self._first = self._first if self._begun else len(self._calls)
                self._begun.append(key)
                return result
            for weight in lists[0]:
                _count(optimizer.state.get(weight, {}).get("step"))
            for each in lists:
                each.clear()
            return result

        return _init_group

    def _after_update(self) -> None:
        self._quiet.update(self._begun if len(self._calls) == self._first else ())
        self._begun.clear()


def _count(step: torch.Tensor | None) -> None:
    """Add 1 to a weight's count of steps, with no op. A simulated GPU's memory is the host's."""
    if step is not None and has_data(local := local_part(step)):
        _COUNTERS[local.dtype].from_address(local.data_ptr()).value += 1
