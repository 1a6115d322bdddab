"""Notes which weights get gradients, and which an optimizer updates."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._torch import frames
from meshtrace._torch.dispatch import disable_dynamo
from meshtrace._torch.optimizers import weights_of
from meshtrace._torch.patching import together
from meshtrace.capture.events import Updated, UpdatedByHand, UpdateIsDue
from meshtrace.capture.hand_updates import PATIENCE, living
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.capture.variables import names_of, variables
from meshtrace.loop_checks.weights.check import Suspect, Unstepped, Why
from meshtrace.loop_checks.weights.late_starts import starting_later
from meshtrace.tracing.rank import Rank, RankObserver

#: An optimizer may take its turn only now and then, as a GAN's do, but not as seldom as this.
_STEPS_TO_A_TURN = 100


class WeightUpdates(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        #: By their ids: the tensors that a stepping optimizer holds, and those it has updated.
        self._held: dict[int, torch.Tensor] = {}
        self._updated: set[int] = set()
        self._with_gradient: set[int] = set()
        #: The modules' weights that have not been updated so far, each with its module's name.
        self._waiting: dict[str, tuple[str, torch.Tensor]] = {}
        self._names: set[str] = set()
        self._unlisted: set[str] = set()
        #: The parameters that only a variable holds, each with the node of its first value.
        self._strays: dict[str, int] = {}
        self._met = WeakIdKeyDictionary()
        self._provenance = rank.capture.observer(Provenance)
        self._modules = 0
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
        if (
            self.stream.is_later
            and not self._waiting
            and self._modules == len(self.stream.sites.names)
        ):
            return
        self._source = self._source or frames.own_line()
        new = [each for each in weights_of(optimizer) if id(each) not in self._held]
        for weight in (each for each in weights_of(optimizer) if id(each) not in self._updated):
            self._held[id(weight)] = weight
            if weight.is_leaf and weight.grad is not None:
                self._updated.add(id(weight))
        self._look()
        if new:
            self._wait_for_loose(new)

    def _wait_for_loose(self, held: Sequence[torch.Tensor]) -> None:
        """Note an optimizer's idle weights that belong to no module which has been called."""
        known = {*self._updated, *(id(weight) for _, weight in self._waiting.values())}
        loose = {id(each): each for each in held if each.requires_grad and id(each) not in known}
        names = names_of(loose.values()) if loose else {}
        for number, weight in loose.items():
            if (name := names.get(number)) and name not in self._names:
                self._names.add(name)
                self._waiting[name] = ("", weight)

    def _wait_for_strays(self) -> None:
        """Note the parameters with a gradient that are in no module and in no optimizer so far.

        One counts only if it is met at two updates, since a script may make one for each batch.
        """
        known = {*self._held, *(id(weight) for _, weight in self._waiting.values())}
        for name, value, owners in variables():
            is_loose = not any(issubclass(type(each), nn.Module) for each in owners)
            is_new = is_loose and id(value) not in known and name not in self._names
            if is_new and type(value) is nn.Parameter and value.grad is not None:
                if value in self._met:
                    self._names.add(name)
                    self._waiting[name], self._strays[name] = ("", value), self._met[value]
                self._met[value] = self._node_of(value)

    def _node_of(self, weight: torch.Tensor) -> int:
        return self._provenance.contents.value(weight)

    def on_hand_update(self, event: UpdatedByHand) -> None:
        """A weight may be updated by putting a new one in its place."""
        self._look()
        self._with_gradient.update(map(id, event.weights))
        modules = {path: module for module, path in self.stream.sites.names.items()}
        for name, (path, weight) in list(self._waiting.items()):
            held = getattr(modules.get(path), name.rpartition(".")[2], weight)
            if held is not weight and name not in self._unlisted:
                del self._waiting[name]

    def on_update_due(self, event: UpdateIsDue) -> None:
        self._look()

    def on_update(self, event: Updated) -> None:
        rank, plan = self.rank, self.rank.plan
        if plan.steps and (event.step == 1 or (event.step == 2 and self._met)):
            self._wait_for_strays()
        if self.stream.is_later:
            is_last = event.step == rank.steps_followed >= (rank.last_step or plan.until)
        else:
            is_last = rank.steps.is_at_limit and plan.until <= (plan.steps or 0)
        if is_last and (suspects := dict(self._suspects())):
            idle = {name: (self._waiting[name][1], each.why) for name, each in suspects.items()}
            self._starting_later = starting_later(idle, event.step)

    def _look(self) -> None:
        if len(modules := self.stream.sites.names) != self._modules:
            self._modules = len(modules)
            for module, path in list(modules.items()):
                copied = dict(_behind_copies(module, path))
                self._unlisted.update(copied)
                for name, weight in (*module.named_parameters(path, False), *copied.items()):
                    if name not in self._names:
                        self._names.add(name)
                        self._waiting[name] = (path, weight)
        for name, (_, tensor) in list(self._waiting.items()):
            if id(tensor) in self._updated:
                del self._waiting[name]
            elif tensor.is_leaf and tensor.grad is not None:
                self._with_gradient.add(id(tensor))

    def report(self) -> Unstepped | None:
        steps = self.rank.steps
        if not (self.rank.plan.steps and steps.backwards):
            return None
        if not steps.done:
            self._look()
        suspects = dict(self._suspects()) if self._waiting else {}
        if self.rank.exit or self.rank.was_stopped:
            suspects = {n: each for n, each in suspects.items() if n not in self._starting_later}
        count = self.rank.steps_followed or steps.backwards
        never = not steps.done and steps.backwards > PATIENCE
        return Unstepped(suspects, frozenset(self._names), count, self._source, never)

    def _suspects(self) -> Iterator[tuple[str, Suspect]]:
        asking = {name: each for name, each in self._waiting.items() if each[1].requires_grad}
        has_gradients = any(id(weight) in self._with_gradient for _, weight in asking.values())
        optimizers = living(Optimizer) if has_gradients else []
        resting = {id(weight) for each in optimizers for weight in weights_of(each)}
        own = {id(weight) for _, weight in self._waiting.values()}
        strays = {t.shape for n, t in self._held.items() if n not in self._updated and n not in own}
        steps = self.rank.steps
        is_overdue = not (self.rank.was_stopped and 0 < steps.done < _STEPS_TO_A_TURN)
        for name, (module, weight) in asking.items():
            why: Why | None = None
            if id(weight) in self._held:
                why = None if id(weight) in self._with_gradient else "no gradient"
            elif id(weight) in self._with_gradient and id(weight) in resting:
                why = "no step" if is_overdue else None
            elif id(weight) in self._with_gradient and (steps.done or optimizers):
                why = "a copy" if weight.shape in strays else "no optimizer"
            if name in self._unlisted:
                why = "not listed" if why in ("a copy", "no optimizer") else None
            if name in self._strays:
                is_idle = (
                    self._provenance.is_listening and self._node_of(weight) == self._strays[name]
                )
                why = "no optimizer" if is_idle and why in ("a copy", "no optimizer") else None
            if why:
                yield name, Suspect(why, module, is_unchanged=name in self._strays)


def _behind_copies(module: nn.Module, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the weights of which a module holds only a copy, as ``Parameter(...).cuda()`` gives."""
    for name, value in vars(module).items():
        node = value.grad_fn if type(value) is torch.Tensor else None
        if node is not None and node.name() == "ToCopyBackward0":
            weight = getattr(node.next_functions[0][0], "variable", None)
            if isinstance(weight, nn.Parameter) and all(
                weight is not e for e in module.parameters()
            ):
                yield f"{path}.{name}".lstrip("."), weight
