"""Replays gradient clipping and the steps of torch's own optimizers."""

import ctypes
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain, repeat
from typing import Any
from weakref import WeakKeyDictionary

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
from meshtrace.tracing.later.weight_lists import with_weights_listed

Function = Callable[..., Any]
#: A script that changes its moments more often than this does so in the same way each time.
_MAX_RUNS_AGAIN = 4
_COUNTERS = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}


class _Emptied:
    """A group of weights whose update is left out. Only its counts of steps go on."""

    def __init__(self, optimizer: Optimizer, weights: Sequence[Any], result: object) -> None:
        self.result, self._states = result, list(optimizer.state.values())
        self._own = [optimizer.state.get(each, {}) for each in weights]
        self._steps = [each.get("step") for each in self._own]
        self._held, self._devices = list(self._contents()), self._devices_now()
        #: The count of ``Updates.moves`` when the devices were last checked.
        self.moves = 0
        # A simulated GPU's memory is the host's, so a count can be raised with no op.
        self._counters = [
            _COUNTERS[local.dtype].from_address(local.data_ptr())
            for step in self._steps
            if step is not None and has_data(local := local_part(step))
        ]
        #: These keep the counters' memory alive, even if the script moves a count elsewhere.
        self._storages = [local_part(e).untyped_storage() for e in self._steps if e is not None]

    def _contents(self) -> Iterator[object]:
        return chain.from_iterable(map(dict.values, self._own))

    def is_untouched(self, optimizer: Optimizer) -> bool:
        """Return whether the state holds the same objects as when that was last asked."""
        before, self._held = self._held, list(self._contents())
        is_same = len(before) == len(self._held) and all(map(operator.is_, before, self._held))
        return is_same and self._has_the_states_of(optimizer)

    def _has_the_states_of(self, optimizer: Optimizer) -> bool:
        states = optimizer.state.values()
        return len(states) == len(self._states) and all(map(operator.is_, states, self._states))

    def is_current(self, optimizer: Optimizer) -> bool:
        """Return whether the script has neither loaded nor reset the state."""
        steps = map(dict.get, self._own, repeat("step"))
        return self._has_the_states_of(optimizer) and all(map(operator.is_, steps, self._steps))

    def has_moved(self) -> bool:
        """Return whether some of the state is on another device, so that an update raises."""
        return not all(map(operator.le, self._devices_now(), self._devices))

    def _devices_now(self) -> list[set[torch.device]]:
        return [
            {e.device for key, e in state.items() if isinstance(e, torch.Tensor) and key != "step"}
            for state in self._own
        ]

    def count_a_step(self) -> None:
        for each in self._counters:
            each.value += 1


def _without_an_optimizers_spans(original: Function) -> Function:
    """Leave out the profiler's spans, whose ops would take a tenth of a replayed step."""

    def __enter__(span: Any) -> object:
        if not span.name.startswith("Optimizer."):
            return original(span)
        span.run_callbacks_on_exit = False
        return span

    return __enter__


class Updates:
    def __init__(self, recorder: Recorder, steps: Steps) -> None:
        self._recorder, self._steps = recorder, steps
        self._calls: Sequence[Collective] = steps.stream.notes.journal.collectives
        self._clips: dict[Hashable, tuple[Effects, Pattern | None]] = {}
        #: Each optimizer's groups of weights whose update has made no call.
        self._quiet = WeakKeyDictionary[Optimizer, set[tuple[int, ...]]]()
        self._emptied = WeakKeyDictionary[Optimizer, dict[tuple[int, ...], _Emptied]]()
        #: Those that the running optimizer has begun, and the number of calls before the first.
        self._begun: list[tuple[int, ...]] = []
        self._first = 0
        self._credit = _MAX_RUNS_AGAIN
        #: How many tensors of floats have been copied off their GPU. Any may be a moment.
        self.moves = 0

    def watching(self) -> AbstractContextManager[object]:
        """A hook cannot be added later, since torch is then going through its hooks."""
        return register_optimizer_step_post_hook(
            disable_dynamo(lambda own, *_: self._after_update(own))
        )

    def replaying(self) -> AbstractContextManager[None]:
        patch = patches.REPLAYS
        return together(
            *(patch.applied_at(name, self._clipping) for name in CLIPPING_FUNCTIONS),
            patch.applied_at("clip_grad_norm_", with_weights_listed),
            patch.applied_at("_init_group", self._emptying),
            patch.applied_at("__enter__", _without_an_optimizers_spans),
        )

    def run_again(self) -> None:
        """Let the next update run in full, so that the weights show what has gone into it."""
        if self._credit:
            self._credit -= 1
            self._quiet.clear()
            self._emptied.clear()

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
        """Leave an optimizer's lists of a group's weights empty, so that it updates none."""

        def _init_group(optimizer: Optimizer, group: Any, *lists: list[Any]) -> object:
            if torch.compiler.is_compiling():
                return original(optimizer, group, *lists)
            key = tuple([id(each) for each in group["params"] if each.grad is not None])
            groups = self._emptied.setdefault(optimizer, {})
            known = groups.get(key) or next(iter(groups.values()), None)
            # To ask each moment for its device would take a tenth of a replayed step.
            if known and not (known.is_untouched(optimizer) and known.moves == self.moves):
                known.moves = self.moves
                if known.has_moved():
                    self._quiet.clear()
                    groups.clear()
                elif not known.is_current(optimizer):
                    groups.clear()  # Or they would keep the old state alive.
            if (known := groups.get(key)) is None:
                result = original(optimizer, group, *lists)
                if not lists[0]:
                    return result
                if key not in self._quiet.get(optimizer, ()):
                    self._first = self._first if self._begun else len(self._calls)
                    self._begun.append(key)
                    return result
                known = groups[key] = _Emptied(optimizer, lists[0], result)
                for each in lists:
                    each.clear()
            known.count_a_step()
            return known.result

        return _init_group

    def _after_update(self, optimizer: Optimizer) -> None:
        if self._begun and len(self._calls) == self._first:
            self._quiet.setdefault(optimizer, set()).update(self._begun)
        self._begun.clear()
