"""The learning rates that a job's schedulers will give, long after the steps that are compared."""

import copy
import warnings
from contextlib import suppress
from functools import cached_property

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from meshtrace._torch.dispatch import hidden_from_modes
from meshtrace.capture.hand_updates import living
from meshtrace.loop_checks.resume.facts import Forecast

_HORIZON = 200


class Schedulers:
    def __init__(self, *, is_restart: bool) -> None:
        self._is_restart = is_restart
        #: A plateau's place at the last save. Lightning saves before that scheduler has stepped.
        self._saved: Forecast | None = None

    @cached_property
    def _only(self) -> LRScheduler | None:
        """Chained schedulers cannot be stepped apart."""
        found = living(LRScheduler)
        return found[0] if len(found) == 1 else None

    def see_save(self) -> None:
        if isinstance(self._only, ReduceLROnPlateau):
            self._saved = Forecast(type(self._only).__name__, self._only.last_epoch, None)

    def forecast(self) -> Forecast | None:
        if isinstance(only := self._only, ReduceLROnPlateau):
            now = Forecast(type(only).__name__, only.last_epoch, None)
            return now if self._is_restart else self._saved
        return _forecast(only) if only and _is_torchs(type(only)) else None


def _is_torchs(kind: type) -> bool:
    """A class of the user's, or a function that one calls, could do more than compute a rate."""
    is_plain = kind.__name__ not in ("LambdaLR", "MultiplicativeLR")
    return kind.__module__ == LRScheduler.__module__ and is_plain


def _forecast(scheduler: LRScheduler) -> Forecast | None:
    """Step a copy, on a copy of its optimizer's groups."""
    with suppress(ValueError), warnings.catch_warnings(action="ignore"), hidden_from_modes():
        optimizer = object.__new__(Optimizer)
        groups = [dict(group) for group in scheduler.optimizer.param_groups]
        if not all(isinstance(group["lr"], float) for group in groups):
            return None
        vars(optimizer).update(vars(scheduler.optimizer), param_groups=groups)
        twin, rates = copy.copy(scheduler), []
        twin.optimizer = optimizer
        for _ in range(_HORIZON):
            twin.step()
            rates.append(groups[0]["lr"])
        return Forecast(type(scheduler).__name__, scheduler.last_epoch, tuple(rates))
    return None  # OneCycleLR raises at its end.
