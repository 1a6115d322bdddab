"""A model whose calls may be replayed, and the calls of it that have been recorded."""

import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._torch import wrappers
from meshtrace._torch.dispatch import disable_current_modes
from meshtrace.tracing.later.guards import Guards, Names
from meshtrace.tracing.later.outlines import Outline, Pattern
from meshtrace.tracing.later.recordings import Effects

#: This many calls are recorded at first sight. After that, only arguments that come again are.
_CREDIT = 8
#: A model that is so often in a new state for the same arguments is no longer recorded for them.
_MAX_STATES = 6
Gathered = tuple[bool, ...]
#: The switches that a call has changed, by their places, with their new values.
Flips = Sequence[tuple[int, object]]


@dataclass(frozen=True, eq=False)
class State:
    """All that a model's Python depends on, at one moment."""

    guards: Guards
    values: Sequence[object]

    def holds(self) -> bool:
        return self.guards.hold(self.values)


@dataclass(eq=False)
class Forward:
    model: "Model"
    state: State
    #: The step in which it was recorded.
    step: int
    effects: Effects
    #: Which of FSDP's groups were whole before it and after it, and the switches that it set.
    before: Gathered
    after: Gathered
    flips: Flips
    result: Outline
    #: For each tensor of the result: its like, or its place among the arguments.
    tensors: Sequence[Pattern | int]
    #: Whether the result asks for a gradient.
    trains: bool
    #: The states in which a backward through it has been recorded. None once one could not be.
    backwards: list[list[State]] | None = field(default_factory=list)
    #: What FSDP has gathered when such a backward is over.
    at_rest: Gathered | None = None


@dataclass(eq=False)
class Backward:
    states: Sequence[State]
    effects: Effects
    gathered: Sequence[Gathered]
    flips: Sequence[Flips]
    #: The models' weights that had a gradient after it, each with one to give it.
    gradients: Sequence[tuple[torch.Tensor, torch.Tensor]]


class Model:
    """It holds its module weakly, so that a model is freed just when it would be in a real job."""

    def __init__(self, module: nn.Module, names: Names) -> None:
        self._module: Callable[[], nn.Module | None] = weakref.ref(module, lambda _: self.drop())
        _, *self._inner = module.modules()
        self._child_tables = wrappers.child_tables(self.modules)
        self._children = self._children_now()
        #: Gives the module its own call back.
        self.undo: Callable[[], None] = lambda: None
        self._first_weights = list(module.parameters())
        self._parameters = wrappers.parameter_tables(self.modules)
        #: A number for each weight that it has held. A new weight may get the id of a dead one.
        self._numbers, self._next_number = WeakIdKeyDictionary(), itertools.count()
        self._held: list[torch.Tensor] = []
        self._held_key: tuple[int, ...] = ()
        ddp = (each for each in self.modules if isinstance(each, DistributedDataParallel))
        trained = (filter(operator.attrgetter("requires_grad"), each.parameters()) for each in ddp)
        self._of_ddp = [weight for each in trained for weight in itertools.islice(each, 1)]
        self.names = names
        self._tables, self._keys = zip(*wrappers.switches_of(self.modules), strict=True)
        self._really_gathered = wrappers.gathering_of(self.modules)
        #: What FSDP would have gathered if the replayed calls had run, where that is not so.
        self.pretended: Gathered | None = None
        self._forwards: dict[Hashable, list[Forward]] = defaultdict(list)
        #: The recorded backwards that reach this model first.
        self.backwards: dict[Hashable, list[Backward]] = {}
        self._tries: dict[Hashable, int] = {}
        self._credit = _CREDIT

    @property
    def module(self) -> nn.Module:
        module = self._module()
        assert module is not None, "only a call of the module asks for it"
        return module

    @property
    def modules(self) -> list[nn.Module]:
        return [each for each in (self._module(), *self._inner) if each is not None]

    def drop(self) -> None:
        """Break the cycles that would keep the weights alive until the next collection."""
        self.undo()
        self._module = lambda: None
        self._forwards.clear()
        self.backwards.clear()

    def renewed(self) -> "Model":
        """Return one without recordings, for a module that has got other parts."""
        return Model(self.module, self.names)

    @property
    def has_other_parts(self) -> bool:
        return self._children_now() != self._children

    def _children_now(self) -> list[int]:
        return list(map(id, itertools.chain.from_iterable(map(dict.values, self._child_tables))))

    @property
    def weights(self) -> list[torch.Tensor]:
        """Those that it began with, and any that FSDP or the script has put in their place."""
        return list({id(each): each for each in (*self._first_weights, *self._held)}.values())

    def _weights_key(self) -> tuple[int, ...]:
        if self._held and any(self._really_gathered()):
            return self._held_key  # FSDP has put its whole weights in their place for a while.
        held = [each for table in self._parameters for each in table.values() if each is not None]
        if len(held) != len(self._held) or not all(map(operator.is_, held, self._held)):
            numbers = (self._numbers.setdefault(each, next(self._next_number)) for each in held)
            self._held, self._held_key = list(held), tuple(numbers)
        return self._held_key

    def _accumulators(self) -> tuple[object, ...]:
        """Return the node that gathers the gradient of one weight of each DDP.

        A cast or a move gives a weight a new one, without DDP's hook.
        """
        if not (self._of_ddp and torch.is_grad_enabled()):
            return ()
        with disable_current_modes():
            return tuple(
                get_gradient_edge(each).node for each in self._of_ddp if each.requires_grad
            )

    def gathered(self) -> Gathered:
        return self._really_gathered() if self.pretended is None else self.pretended

    def pretend(self, gathered: Gathered) -> None:
        self.pretended = None if gathered == self._really_gathered() else gathered

    def switches(self) -> tuple[object, ...]:
        return tuple(map(operator.getitem, self._tables, self._keys))

    def flipped_since(self, before: Sequence[object]) -> Flips:
        now = enumerate(zip(self.switches(), before, strict=True))
        return [(place, value) for place, (value, old) in now if value != old]

    def flip(self, flips: Flips) -> None:
        for place, value in flips:
            self._tables[place][self._keys[place]] = value

    def key_for(self, arguments: Hashable) -> tuple[Hashable, ...]:
        """Return what must be equal for two calls to do the same, besides their ``State``."""
        modes = (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        casts = (torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu"))
        trained = (
            self._weights_key(),
            self._accumulators(),
            *[each.requires_grad for each in self._held],
        )
        return arguments, modes, casts, trained, self.switches(), self.gathered()

    def state(self) -> State:
        guards = Guards(self.names, self.modules)
        return State(guards, guards.values())

    def state_after(self, forwards: Iterable[Forward]) -> State:
        """Return one of the forwards' states if that still holds, so that it is checked once."""
        own = (each.state for each in forwards if each.model is self)
        return next(filter(self.is_unchanged_since, own), None) or self.state()

    def is_unchanged_since(self, state: State) -> bool:
        """Return whether a call has run only known code, and has changed nothing that it reads."""
        return state.guards.known == len(self.names.codes) and state.holds()

    def replayable(self, key: Hashable, step: int) -> Forward | None:
        for forward in self._forwards.get(key, ()):
            if self._may_be_replayed(forward, step) and forward.state.holds():
                self._credit = _CREDIT
                return forward
        return None

    def _may_be_replayed(self, forward: Forward, step: int) -> bool:
        if not forward.trains:
            return forward.before == forward.after
        # A step is recorded whole first, since a backward cannot run once its forward is replayed.
        return (
            forward.step < step
            and (forward.before == forward.at_rest or self.pretended is not None)
            and any(self._all_hold(states, forward.state) for states in forward.backwards or ())
        )

    def _all_hold(self, states: list[State], but: State) -> bool:
        return all(each is but or each.holds() for each in states)

    def recorded(self, key: Hashable) -> Forward | None:
        return next((each for each in self._forwards.get(key, ()) if each.state.holds()), None)

    def is_worth_recording(self, key: Hashable) -> bool:
        tries = self._tries[key] = self._tries.get(key, -1) + 1
        self._credit -= 1
        return tries < _MAX_STATES and (tries > 0 or self._credit >= 0)

    def keep(self, key: Hashable, forward: Forward) -> None:
        self._forwards[key].append(forward)
