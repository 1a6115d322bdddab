"""Notes the learning rate of each update in the later steps."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from meshtrace._torch import frames, patches
from meshtrace._torch.dispatch import disable_dynamo
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.loop_checks.replicas.rates import Rate, RatedGroup, Rates
from meshtrace.tracing.rank import Rank, RankObserver


class LearningRates(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        provenance = rank.capture.observer(Provenance)
        self._weights, self._may_keep = provenance.weights, provenance.keeps_weights
        self.groups: list[RatedGroup] = []
        self.used: list[Rate] = []
        self._traced: list[Rate] = []
        #: Called with each metric that a ``ReduceLROnPlateau`` is about to be given.
        self.before_plateau: Callable[[Optimizer, float], None] = lambda *_: None
        #: The groups updated since the cut. They keep their weights alive, so an estimate has none.
        self._kept: dict[int, dict[str, Any]] = {}
        self._numbers = WeakKeyDictionary[Optimizer, list[int]]()
        self._set_at = WeakKeyDictionary[Optimizer, str | None]()
        self._hooks = ExitStack()

    def installed(self) -> AbstractContextManager[object]:
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_update))
        return self._hooks

    def after_traced_steps(self) -> None:
        self._hooks.enter_context(patches.SCHEDULER_STEPS.applied(self._noting))

    def groups_of(self, optimizer: Optimizer) -> list[int]:
        return self._numbers.get(optimizer, [])

    def next_rates(self) -> dict[int, float]:
        """After a cut, return the rate that a further update of each group would use."""
        return {n: e["lr"] for n, e in self._kept.items() if type(e.get("lr")) is float}

    def _noting(self, original: Callable[..., None]) -> Callable[..., None]:
        def step(scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
            if not torch.compiler.is_compiling() and scheduler.optimizer in self._numbers:
                self._set_at[scheduler.optimizer] = frames.own_line()
                if isinstance(scheduler, ReduceLROnPlateau) and (args or "metrics" in kwargs):
                    metric = float(args[0] if args else kwargs.pop("metrics"))
                    if self.rank.exit:  # The skipped epochs may have used up its patience.
                        scheduler.best, scheduler.num_bad_epochs = metric, scheduler.patience
                    self.before_plateau(scheduler.optimizer, metric)
                    args = (metric, *args[1:])
            original(scheduler, *args, **kwargs)

        return step

    @disable_dynamo
    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if not (self.stream.in_step and self.rank.plan.steps):
            return
        if not self.stream.is_later:
            self._name_groups(optimizer)
        elif self._may_keep and self.rank.exit:
            self._kept |= zip(self.groups_of(optimizer), optimizer.param_groups, strict=False)
        if numbers := self._numbers.get(optimizer):
            step, calls = self.rank.steps.current, len(self.stream.notes.journal.collectives)
            set_at = self._set_at.pop(optimizer, None)
            for number, group in zip(numbers, optimizer.param_groups, strict=False):
                value = rate if isinstance(rate := group.get("lr"), float | int) else None
                noted = self.used if self.stream.is_later else self._traced
                noted.append(Rate(step, calls, number, value, set_at))

    def _name_groups(self, optimizer: Optimizer) -> None:
        if not (self._weights.known and self.rank.steps.backwards):
            return
        numbers = self._numbers.setdefault(optimizer, [])
        for group in optimizer.param_groups[len(numbers) :]:
            numbers.append(len(self.groups))
            names = self._weights.names_of(group["params"])
            self.groups.append(RatedGroup(names, frames.own_line()))

    def report(self) -> Rates:
        """Schedulers are watched only in later steps, so the first of those gives their lines."""
        lines = {each.group: each.set_at for each in reversed(self.used) if each.set_at}
        traced = [each._replace(set_at=lines.get(each.group)) for each in self._traced]
        return Rates(self.groups, self.used, traced, self.stream.sites.has_joins)
