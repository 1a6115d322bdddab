"""The learning rates that a job's schedulers will give, long after the steps that are compared."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from meshtrace._torch import patches
from meshtrace._torch.dispatch import hidden_from_modes
from meshtrace._torch.optimizers import weights_of
from meshtrace.capture.hand_updates import living
from meshtrace.capture.steps import Steps
from meshtrace.loop_checks.resume.facts import Forecast, SchedulerKey

_HORIZON = 200
#: A scheduler as it was at some step. A plateau's rates cannot be foreseen, so it is only noted.
Copies = Mapping[SchedulerKey, LRScheduler | Forecast]


class Schedulers:
    def __init__(self, steps: Steps, *, is_restart: bool) -> None:
        self._steps, self._is_restart = steps, is_restart
        #: The steps after which each scheduler has last stepped, and had done so before that.
        self._stepped = WeakKeyDictionary[LRScheduler, tuple[int, int]]()
        #: The plateaus at the last save. Lightning saves before such a scheduler has stepped.
        self._saved: Copies = {}
        #: The ids of those that are told the epoch, and so have no place to lose.
        self._told = set[int]()

    def watching(self) -> AbstractContextManager[None]:
        def noting(original: Callable[..., None]) -> Callable[..., None]:
            def step(scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
                epoch = args[0] if args else kwargs.get("epoch")
                if epoch is not None and not isinstance(scheduler, ReduceLROnPlateau):
                    self._told.add(id(scheduler))
                if (last := self._stepped.get(scheduler, (0, 0))[0]) != self._steps.done:
                    self._stepped[scheduler] = (self._steps.done, last)
                original(scheduler, *args, **kwargs)

            return step

        return patches.SCHEDULER_STEPS.applied(noting)

    @cached_property
    def _outermost(self) -> dict[SchedulerKey, LRScheduler]:
        """If the script steps two for one optimizer, there is no telling when it takes which."""
        found = [each for each in living(LRScheduler) if hasattr(each, "optimizer")]
        inner = {id(part) for each in found for part in _parts_of(each)}
        found = [each for each in found if id(each) not in inner]
        counts = Counter(map(_key_of, found))
        return {key: each for each in found if counts[key := _key_of(each)] == 1}

    def _plateaus(self) -> Copies:
        return {
            key: Forecast(type(each).__name__, each.last_epoch, None)
            for key, each in self._outermost.items()
            if isinstance(each, ReduceLROnPlateau)
        }

    def see_save(self) -> None:
        self._saved = self._plateaus()

    def copies(self) -> Copies:
        found = dict(self._plateaus() if self._is_restart else self._saved)
        for key, each in self._outermost.items():
            if id(each) not in self._told and _can_be_stepped(each) and self._is_in_use(each):
                optimizer = object.__new__(Optimizer)
                groups = [dict(group) for group in each.optimizer.param_groups]
                vars(optimizer).update(vars(each.optimizer), param_groups=groups)
                found[key] = _copy_on(optimizer, each)
        return found

    def _is_in_use(self, scheduler: LRScheduler) -> bool:
        """Return False if the script has stopped stepping it, as it does after a warm-up."""
        last, before = self._stepped.get(scheduler, (0, 0))
        return self._is_restart or not last or self._steps.done - last <= last - before


def forecasts(copies: Copies) -> dict[SchedulerKey, Forecast]:
    """This may call a function of the user's, so it is only for a run that is over."""
    return {key: e if isinstance(e, Forecast) else _forecast(e) for key, e in copies.items()}


def _key_of(scheduler: LRScheduler) -> SchedulerKey:
    return tuple(tuple(each.shape) for each in weights_of(scheduler.optimizer))


def _parts_of(scheduler: LRScheduler) -> Iterator[LRScheduler]:
    for value in vars(scheduler).values():
        items = value if type(value) in (list, tuple) else [value]
        yield from (each for each in items if isinstance(each, LRScheduler))


def _can_be_stepped(scheduler: LRScheduler) -> bool:
    """A ``step`` of the user's may be told the epoch, or count in a way of its own."""
    step = next(each for each in type(scheduler).__mro__ if "step" in vars(each))
    is_usual = step.__module__ == LRScheduler.__module__ and step is not ReduceLROnPlateau
    has_floats = all(isinstance(each["lr"], float) for each in scheduler.optimizer.param_groups)
    return is_usual and has_floats and all(map(_can_be_stepped, _parts_of(scheduler)))


def _copy_on(optimizer: Optimizer, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_copy_on(optimizer, each) for each in value)
    if not isinstance(value, LRScheduler):
        return value
    twin = copy.copy(value)
    vars(twin).update({name: _copy_on(optimizer, each) for name, each in vars(value).items()})
    twin.optimizer = optimizer
    return twin


def _forecast(twin: LRScheduler) -> Forecast:
    position, rates = twin.last_epoch, []
    # A schedule may raise past its end, as OneCycleLR does.
    with suppress(Exception), warnings.catch_warnings(action="ignore"), hidden_from_modes():
        for _ in range(_HORIZON):
            twin.step()
            rates.append(float(twin.optimizer.param_groups[0]["lr"]))
    return Forecast(type(twin).__name__, position, tuple(rates))
