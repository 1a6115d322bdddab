"""Hears of each shuffle by torch, Python or NumPy, to find an epoch that repeats the last."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sized
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from meshtrace._torch import frames, patches
from meshtrace._torch.dispatch import default_generator, fake_mode_is_on, is_random, local_part
from meshtrace._torch.generators import fingerprint, generator_of, hash_of, host_generators
from meshtrace._torch.hearing import Function, heard_function, heard_method
from meshtrace.capture.events import OpRan, TrainingStarted, Updated
from meshtrace.loop_checks.data.batches import Fetch, Shuffle
from meshtrace.loop_checks.data.cycles import Cycle
from meshtrace.loop_checks.data.epochs import FIRST_STEPS, Start, begin_alike
from meshtrace.loop_checks.data.fetches import Fetches
from meshtrace.machine.tensors.loaders import running_worker
from meshtrace.tracing.later.leaving import calls_to_the_loops
from meshtrace.tracing.rank import Rank, RankObserver

aten = torch.ops.aten
#: A line is heard so many times between two steps. One that makes up a data set may run millions.
_MAX_VISITS = 64


class Shuffles(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self.repeated: Shuffle | None = None
        self._fetches = rank.capture.observer(Fetches)
        self._fetches.on_fetch = self._see_fetch
        #: By line and size: the shuffles since the last step, the last that led to a step, and the
        #: last that did so as a loader began an epoch. A buffer is shuffled in between, too.
        self._fresh: dict[Hashable, Start] = {}
        self._last, self._first = dict[Hashable, Start](), dict[Hashable, Start]()
        #: Those whose first steps are running, each with an earlier one that had its state.
        self._running: dict[Hashable, tuple[Start, Start | None]] = {}
        #: Those that have led to the last step.
        self._recent: set[Hashable] = set()
        self._visits = Counter[Hashable]()
        self._usual_forwards, self._modules, self._epochs = sys.maxsize, 0, 0
        #: The states of the default generators at the last step, and whether an op has drawn since.
        self._states: dict[str, int] = {}
        self._has_drawn = self._has_drawn_indices = False
        self._by_loaders: set[Hashable] = set()
        self._cycle: Cycle | None = None

    def installed(self) -> AbstractContextManager[object]:
        def wrap(original: Function) -> Function:
            is_bound = getattr(original, "__self__", None) is not None
            return (heard_function if is_bound else heard_method)(self._hear, original)

        return patches.SHUFFLES.applied(wrap)

    def _hear(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        result, caller = original(*args, **kwargs), sys._getframe(2)
        self._visits[line := (caller.f_code, caller.f_lineno)] += 1
        given = (each for each in (result, kwargs.get("x"), *args) if isinstance(each, Sized))
        items = next(given, None)
        if self.is_listening and self._visits[line] <= _MAX_VISITS and items is not None:
            self._see(len(items), partial(hash_of, generator_of(original, args)), is_torchs=False)
        return result

    def on_op(self, event: OpRan) -> None:
        packet = event.op.overloadpacket
        is_a_samplers = packet is aten.multinomial and frames.is_loading()
        if (packet is aten.randperm or is_a_samplers) and not fake_mode_is_on():
            assert isinstance(event.result, torch.Tensor)
            generator = event.kwargs.get("generator") or default_generator(event.result.device)
            size = event.args[is_a_samplers]
            self._see(size, partial(fingerprint, generator), is_torchs=not is_a_samplers)
        elif self._running and not self.rank.steps.is_training:
            self._has_drawn |= is_random(event.op)
            self._has_drawn_indices |= packet in (aten.randint, aten.multinomial)

    def _see(self, size: int, state: Callable[[], int], *, is_torchs: bool) -> None:
        steps, worker = self.rank.steps, running_worker()
        if not steps.is_on_main_thread() or (worker and worker.number):
            return  # Each worker may make the same order, and take its share.
        is_loading = frames.is_loading()
        if any(map(frames.INDEXED_FETCH.runs, frames.outwards())):
            return  # It is a sample's augmentation.
        if steps.is_training and not is_loading:
            return  # It is the model's.
        is_a_samplers = any(map(frames.DISTRIBUTED_SAMPLER.runs, frames.outwards()))
        is_persistent = worker is not None and worker.is_persistent
        shuffle = Shuffle(frames.own_line(), 0, is_a_samplers, is_persistent)
        key = (shuffle.source, size)
        self._fresh[key] = Start(
            shuffle, state(), size, is_torchs, steps.is_training, steps.forwards, self._modules
        )
        self._fetches.are_wanted |= key not in self._recent
        if is_loading:
            self._by_loaders.add(key)

    def _see_fetch(self, loader: int, fetch: Fetch) -> None:
        for start in (*self._fresh.values(), *(each for each, _ in self._running.values())):
            if len(own := start.fetches.setdefault(loader, [])) < FIRST_STEPS:
                own.append(fetch)

    def on_training(self, event: TrainingStarted) -> None:
        self._begin_epochs(self._leading_here(event.forwards_before))
        cycle = None if self._cycle is None or self._cycle.is_in_doubt else self._cycle
        if (self._running or cycle) and not self.repeated:
            given = self._fetches.digest(local_part(event.batch[0])) if event.batch else None
            self._see_step(given)
            if cycle and cycle.is_repeated_by(given):
                self.repeated = cycle.shuffle._replace(is_cached=True)

    def _leading_here(self, forwards: int) -> dict[Hashable, Start]:
        """Return the shuffles since the last step that may be those of an epoch.

        One that an evaluation follows is the evaluation's, and one in each step is a batch's.
        """
        self._usual_forwards = min(self._usual_forwards, forwards)
        earliest = self.rank.steps.forwards - self._usual_forwards - 1
        starts = {
            key: each
            for key, each in self._fresh.items()
            if each.is_mid_step or each.forwards >= earliest
        }
        recent, self._recent = self._recent, set(starts)
        self._fresh.clear()
        self._visits.clear()
        for key in recent & starts.keys():
            if not starts[key].shuffle.is_a_samplers:
                self._running.pop(key, None)
                if self._cycle and self._cycle.shuffle is self._last[key].shuffle:
                    self._cycle = None
                del starts[key]
        return starts

    def _begin_epochs(self, starts: dict[Hashable, Start]) -> None:
        is_first, self._epochs = self._epochs != self._fetches.epochs, self._fetches.epochs
        twins = {key: self._twin_of(key, each, is_first=is_first) for key, each in starts.items()}
        largest_new = max((each.size for key, each in starts.items() if not twins[key]), default=0)
        for key, start in starts.items():
            start.shuffle = start.shuffle._replace(first=self.rank.steps.current)
            start.stage = calls_to_the_loops()
            start.is_mixed_anew = 2 * largest_new >= start.size
            self._running[key], self._last[key] = (start, twins[key]), start
            if is_first:
                self._first[key] = start
            if key in self._by_loaders and not start.is_mid_step:
                self._cycle = Cycle(start.shuffle)

    def _twin_of(self, key: Hashable, start: Start, *, is_first: bool) -> Start | None:
        earlier = (self._first.get(key) if is_first else None, self._last.get(key))
        return next((each for each in earlier if each and each.state == start.state), None)

    def _see_step(self, given: int | None) -> None:
        states = host_generators() if self._running else {}
        # What Python or NumPy has drawn is not known.
        has_others = any(
            new != self._states.get(e) for e, new in states.items() if "torch" not in e
        )
        for start, _ in self._running.values():
            start.may_draw_samples |= bool(start.inputs) and (self._has_drawn_indices or has_others)
            start.is_augmented |= bool(start.inputs) and (self._has_drawn or states != self._states)
            start.inputs.append(given)
            start.loaders.append(set(self._fetches.before_step))
        self._states, self._has_drawn, self._has_drawn_indices = states, False, False

    def on_update(self, event: Updated) -> None:
        """A new model or a new stage of training may start on the same order."""
        self._modules = self.stream.sites.named
        for key, (start, twin) in list(self._running.items()):
            is_due = start.modules == self._modules and not self.repeated
            if is_due and twin and twin.stage == start.stage and begin_alike(twin, start):
                is_in_every_step = start.shuffle.first == twin.shuffle.first + 1
                self.repeated = twin.shuffle._replace(is_in_every_step=is_in_every_step)
            if self.repeated or len(start.inputs) == FIRST_STEPS:
                del self._running[key]
        self._fetches.are_wanted = bool(self._running or self._fresh.keys() - self._recent)
