"""The learning rates that a job's schedulers will give, long after the steps that are compared."""

import copy
import gc
import warnings
from contextlib import suppress

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from meshtrace._torch.dispatch import hidden_from_modes
from meshtrace.loop_checks.resume.facts import Forecast

_HORIZON = 200


class Schedulers:
    def __init__(self) -> None:
        self._found: list[LRScheduler] | None = None

    def forecast(self) -> Forecast | None:
        """Return None unless the job has one scheduler: chained ones cannot be stepped apart."""
        if self._found is None:
            self._found = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
        if len(self._found) != 1:
            return None
        if isinstance(only := self._found[0], ReduceLROnPlateau):  # Its rates follow from these.
            return Forecast(type(only).__name__, only.last_epoch, (only.best, only.num_bad_epochs))
        return _forecast(only) if _is_torchs(type(only)) else None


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
