"""Whether random numbers may have chosen a step's batch."""

import itertools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial

import torch

from meshtrace._torch import frames, patches
from meshtrace._torch.dispatch import is_random
from meshtrace._torch.generators import host_generators
from meshtrace._torch.hearing import Function, heard_method
from meshtrace.capture.events import OpRan
from meshtrace.capture.steps import Steps
from meshtrace.loop_checks.resume.fetches import AllFetches


class Draws:
    def __init__(self, steps: Steps, fetches: AllFetches) -> None:
        self._steps, self._fetches = steps, fetches
        fetches.has_drawn = lambda: not self._states or self.has_drawn(host_generators())
        #: The states of the host's generators at the last update.
        self._states: dict[str, int] = {}
        self._for_this_step = self._for_the_next = False
        #: Whether a DataLoader has ever drawn, as for an epoch's order.
        self._by_a_loader = False
        self._by_workers = 0
        #: Whether another generator has been used since the last update, or on a helper thread.
        self._by_its_own = self._by_its_own_ahead = False

    @property
    def by_a_loader(self) -> bool:
        return self._by_a_loader or bool(self._fetches.drawing)

    @property
    def by_its_own(self) -> bool:
        return self._by_its_own or self._by_its_own_ahead

    def watching(self) -> AbstractContextManager[None]:
        def draw(original: Function, *args: object, **kwargs: object) -> object:
            self._by_its_own = True
            self._by_its_own_ahead |= not Steps.is_on_main_thread() and frames.is_loading()
            return original(*args, **kwargs)

        return patches.RANDOM_METHODS.applied(partial(heard_method, draw))

    def see_op(self, event: OpRan) -> None:
        if not is_random(event.op) or self._steps.is_evaluating:
            return
        if event.kwargs.get("generator"):
            self._by_its_own = True
        elif self._steps.is_training:
            self._for_the_next |= _may_choose_data(event.result)
        elif not _is_seeding_workers():
            self._for_this_step = True
            self._by_a_loader |= frames.is_loading()

    def see_update(self) -> None:
        self._states, self._by_workers = host_generators(), self._fetches.worker_draws
        self._for_this_step, self._for_the_next = self._for_the_next, False
        self._by_its_own = False

    def has_drawn(self, states: Mapping[str, int]) -> bool:
        """Python's and NumPy's draws are no ops, so only their generators' ``states`` tell."""
        others = ((name, old) for name, old in self._states.items() if "torch" not in name)
        by_loaders = self._fetches.has_drawn_ahead or self._fetches.worker_draws != self._by_workers
        return self._for_this_step or by_loaders or any(states[name] != old for name, old in others)


def _is_seeding_workers() -> bool:
    """Return whether a draw is the one that any DataLoader makes for each epoch."""
    callers = (
        f
        for f in frames.outwards()
        if frames.DATA.runs(f) or frames.is_user_file(frames.file_of(f))
    )
    return any(map(frames.LOADER.runs, itertools.islice(callers, 1)))


def _may_choose_data(drawn: object) -> bool:
    """Return whether a draw in the middle of a step looks like the indices of the next batch."""
    is_index = isinstance(drawn, torch.Tensor) and drawn.is_cpu and drawn.dtype is torch.int64
    return is_index and not frames.module_calls()
