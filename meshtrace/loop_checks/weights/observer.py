"""Notes which weights get gradients, and which an optimizer updates."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from weakref import WeakValueDictionary

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from meshtrace._torch import frames
from meshtrace._torch.dispatch import disable_dynamo, local_part
from meshtrace._torch.optimizers import weights_of
from meshtrace._torch.patching import together
from meshtrace.capture.events import (
    TrainingStarted,
    Updated,
    UpdatedByHand,
    UpdateIsDue,
)
from meshtrace.capture.hand_updates import PATIENCE, living
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.loop_checks.weights.check import Suspect, Unstepped, Why
from meshtrace.loop_checks.weights.late_starts import starting_later
from meshtrace.loop_checks.weights.waiting import Waiter, Waiting
from meshtrace.tracing.rank import Rank, RankObserver

#: An optimizer may take its turn only now and then, as a GAN's do, but not as seldom as this.
_STEPS_TO_A_TURN = 100
#: A copy of a model that lives for fewer steps than this is no new model, as in meta-learning.
_STEPS_OF_A_MODEL = 8


class WeightUpdates(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        #: By their ids: the tensors that a stepping optimizer has updated, and its other ones.
        self._updated = WeakValueDictionary[int, torch.Tensor]()
        self._idle = WeakValueDictionary[int, torch.Tensor]()
        #: The shapes of those others, which outlast them.
        self._idle_shapes: dict[int, torch.Size] = {}
        self._with_gradient: set[int] = set()
        #: Those that asked for a gradient as the last step began, and how often each has begun to.
        self._asking, self._thaws = set[int](), Counter[int]()
        self._provenance = rank.capture.observer(Provenance)
        self._waiting = Waiting(self._provenance.contents)
        self._source: str | None = None
        #: Those whose training lay ahead at the last step that was followed.
        self._starting_later: set[str] = set()

    def installed(self) -> AbstractContextManager[object]:
        look = disable_dynamo(lambda optimizer, *_: self._see_step(optimizer))
        # An optimizer that is given a closure has its gradients only afterwards.
        return together(
            register_optimizer_step_pre_hook(look), register_optimizer_step_post_hook(look)
        )

    def _see_step(self, optimizer: Optimizer) -> None:
        if not (self.rank.plan.steps and self.rank.steps.current):
            return
        has_all = self._waiting.modules == self.stream.sites.named
        if self.stream.is_later and has_all and not self._waiting.by_name:
            return
        self._source = self._source or frames.own_line()
        waiting = [each for each in weights_of(optimizer) if id(each) not in self._updated]
        new = [each for each in waiting if id(each) not in self._idle]
        for weight in waiting:
            self._idle[id(weight)], self._idle_shapes[id(weight)] = weight, weight.shape
            if weight.is_leaf and weight.grad is not None:
                self._updated[id(weight)] = self._idle.pop(id(weight))
                del self._idle_shapes[id(weight)]
        self._look()
        if new:
            self._waiting.add_held([each for each in new if id(each) in self._idle])

    def on_training(self, event: TrainingStarted) -> None:
        self._waiting.add_thawed()
        asking = {id(e.weight) for e in self._waiting.by_name.values() if e.weight.requires_grad}
        self._thaws.update(asking - self._asking)
        self._asking = asking

    def on_hand_update(self, event: UpdatedByHand) -> None:
        self._look()
        self._with_gradient.update(map(id, event.weights))
        self._waiting.drop_replaced(self.stream.sites.names)

    def on_update_due(self, event: UpdateIsDue) -> None:
        self._look()

    def on_update(self, event: Updated) -> None:
        rank, plan = self.rank, self.rank.plan
        if plan.steps and (event.step == 1 or (event.step == 2 and self._waiting.may_have_strays)):
            self._waiting.add_strays({*self._idle, *self._updated})
        if self.stream.is_later:
            is_last = event.step == rank.steps_followed >= (rank.last_step or plan.until)
        else:
            is_last = rank.steps.is_at_limit and plan.until <= (plan.steps or 0)
        if is_last and (suspects := dict(self._suspects())):
            idle = {
                name: (self._waiting.by_name[name].weight, each.why)
                for name, each in suspects.items()
            }
            self._starting_later = starting_later(idle, event.step)

    def _look(self) -> None:
        later_step = self.rank.steps.done if self.stream.is_later else None
        self._waiting.add_modules(self.stream.sites, later_step)
        self._waiting.add_thawed()
        self._waiting.drop_discarded(self._idle)
        for name, (tensor, *_) in list(self._waiting.by_name.items()):
            if id(tensor) in self._updated:
                del self._waiting.by_name[name]
            elif tensor.is_leaf and tensor.grad is not None:
                self._with_gradient.add(id(tensor))

    def report(self) -> Unstepped | None:
        steps = self.rank.steps
        if not (self.rank.plan.steps and steps.backwards):
            return None
        if not steps.done:
            self._look()
        suspects = dict(self._suspects())
        if self.rank.exit or self.rank.was_stopped:
            suspects = {n: each for n, each in suspects.items() if n not in self._starting_later}
        count = self.rank.steps_followed or steps.backwards
        never = not steps.done and steps.backwards > PATIENCE
        return Unstepped(suspects, frozenset(self._waiting.names), count, self._source, never)

    def _to_train(self) -> dict[str, Waiter]:
        """A GAN freezes and thaws its models by turns, so either may be frozen just now."""
        return {
            name: each
            for name, each in self._waiting.by_name.items()
            if each.weight.requires_grad or self._thaws[id(each.weight)] > 1
        }

    def _suspects(self) -> Iterator[tuple[str, Suspect]]:
        asking = self._to_train()
        has_gradients = any(id(each.weight) in self._with_gradient for each in asking.values())
        optimizers = living(Optimizer) if has_gradients else []
        resting = {id(weight) for each in optimizers for weight in weights_of(each)}
        own = self._waiting.ids
        unused = {shape for number, shape in self._idle_shapes.items() if number not in own}
        steps = self.rank.steps
        is_overdue = not (self.rank.was_stopped and 0 < steps.done < _STEPS_TO_A_TURN)
        for name, (weight, module, is_unlisted, first_value, _, later) in asking.items():
            why: Why | None = None
            if id(weight) in self._idle or id(weight) in self._updated:
                why = None if id(weight) in self._with_gradient else "no gradient"
            elif id(weight) in self._with_gradient and id(weight) in resting:
                why = "no step" if is_overdue else None
            elif id(weight) in self._with_gradient and (steps.done or optimizers):
                why = "a copy" if weight.shape in unused else "no optimizer"
            if later:
                if why and self._has_stayed_idle(weight, why, *later):
                    yield name, Suspect(why, module, is_unchanged=True, since=later[0])
                continue
            if is_unlisted:
                why = "not listed" if why in ("a copy", "no optimizer") else None
            if first_value is not None:
                now = self._provenance.is_listening and self._provenance.contents.value(weight)
                is_idle = now == first_value and why in ("a copy", "no optimizer")
                why = "no optimizer" if is_idle else None
            if why:
                yield name, Suspect(why, module, is_unlisted or first_value is not None)

    def _has_stayed_idle(self, weight: torch.Tensor, why: Why, since: int, value: int) -> bool:
        """Return whether a later model has had steps enough, and nothing has written the weight."""
        least = _STEPS_OF_A_MODEL if why in ("a copy", "no optimizer") else _STEPS_TO_A_TURN
        is_watched = self._provenance.is_listening and self.rank.steps_followed - since >= least
        return is_watched and self._provenance.contents.value(local_part(weight)) == value
