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
from meshtrace.tracing.later.guards import Names, State
from meshtrace.tracing.later.outlines import Outline, Pattern
from meshtrace.tracing.later.recordings import Effects
from meshtrace.tracing.later.trees import ModuleTree, living

#: This many calls are recorded at first sight. After that, only arguments that come again are.
_CREDIT = 8
#: A model that is so often in a new state for the same arguments is no longer recorded for them.
_MAX_STATES = 6
_ASKS_FOR_A_GRADIENT = operator.attrgetter("requires_grad")
Gathered = tuple[bool, ...]
WeightRef = Callable[[], torch.Tensor | None]
#: The switches that a call has changed, by their places, with their new values.
Flips = Sequence[tuple[int, object]]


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
    gradients: Sequence[tuple[WeightRef, torch.Tensor]]


class Model:
    """It keeps no module and no weight alive, so each is freed just when it is in a real job."""

    def __init__(self, module: nn.Module, names: Names) -> None:
        self._module, self.names = weakref.ref(module), names
        #: A number for each weight that it has held. A new weight may get the id of a dead one.
        self._numbers, self._next_number = WeakIdKeyDictionary(), itertools.count()
        #: What FSDP would have gathered if the replayed calls had run, where that is not so.
        self.pretended: Gathered | None = None
        self._forwards: dict[Hashable, list[Forward]] = defaultdict(list)
        #: The recorded backwards that reach this model first.
        self.backwards: dict[Hashable, list[Backward]] = {}
        self._tries: dict[Hashable, int] = {}
        self._is_wrapped = False
        self._read_anew()

    def _read_anew(self) -> None:
        self._tree = ModuleTree(self.module, self._forget)
        self._forget(self.modules)
        self._first_weights = list(map(weakref.ref, self.module.parameters()))

    def _forget(self, modules: Sequence[nn.Module] = ()) -> None:
        """Drop the recordings, and hold the variables of these modules only."""
        self._forwards.clear()
        self.backwards.clear()
        self._tries.clear()
        self._credit, self.pretended = _CREDIT, None
        #: The numbers of the weights that it holds, at this version of its tree.
        self._held_key: tuple[int, ...] = ()
        self._version = 0
        ddp = (each for each in modules if isinstance(each, DistributedDataParallel))
        trained = (filter(_ASKS_FOR_A_GRADIENT, each.parameters()) for each in ddp)
        self._of_ddp = [weakref.ref(e) for each in trained for e in itertools.islice(each, 1)]
        switches = wrappers.switches_of(modules)
        self._tables, self._keys = [e[0] for e in switches], [e[1] for e in switches]
        self._really_gathered = wrappers.gathering_of(modules)

    @property
    def module(self) -> nn.Module:
        module = self._module()
        assert module is not None, "only a call of the module asks for it"
        return module

    @property
    def modules(self) -> list[nn.Module]:
        return self._tree.modules

    @property
    def is_retired(self) -> bool:
        """Whether its module is gone, or has got a wrapper whose hooks no replay would run."""
        return self._is_wrapped or self._module() is None

    def see_wrapper(self) -> None:
        self._is_wrapped = True

    def see_call(self) -> None:
        if not self._tree.is_unchanged():
            self._tree.close()
            self._read_anew()

    @property
    def weights(self) -> list[torch.Tensor]:
        """Those that it began with, and any that FSDP or the script has put in their place."""
        weights = (*living(self._first_weights), *self._tree.last_weights())
        return list({id(each): each for each in weights}.values())

    def listed_weights(self) -> list[torch.Tensor]:
        """Return what ``parameters()`` gives now, or nothing if that takes a walk."""
        is_plain = self._tree.lists_weights_as_torch_does and not any(self._really_gathered())
        return self._tree.weights() if is_plain and self._tree.is_unchanged() else []

    def _weights_key(self) -> tuple[object, ...]:
        # FSDP puts its whole weights in their place for a while.
        is_gathered = self._version and any(self._really_gathered())
        held = list(self._tree.last_weights()) if is_gathered else self._tree.weights()
        if self._version != self._tree.version:
            numbers = (self._numbers.setdefault(each, next(self._next_number)) for each in held)
            self._version, self._held_key = self._tree.version, tuple(numbers)
        return self._held_key, *map(_ASKS_FOR_A_GRADIENT, held)

    def _accumulators(self) -> tuple[object, ...]:
        """Return the node that gathers the gradient of one weight of each DDP.

        A cast or a move gives a weight a new one, without DDP's hook.
        """
        if not (self._of_ddp and torch.is_grad_enabled()):
            return ()
        with disable_current_modes():
            weights = (each for each in living(self._of_ddp) if each.requires_grad)
            return tuple(get_gradient_edge(each).node for each in weights)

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
        trained = (self._weights_key(), self._accumulators())
        return arguments, modes, casts, trained, self.switches(), self.gathered()

    def state(self) -> State:
        return State(self.names, self.modules)

    def state_after(self, forwards: Iterable[Forward]) -> State:
        """Return one of the forwards' states if that still holds, so that it is checked once."""
        own = (each.state for each in forwards if each.model is self)
        return next(filter(self.is_unchanged_since, own), None) or self.state()

    def is_unchanged_since(self, state: State) -> bool:
        """Return whether a call has run only known code, and has changed nothing that it reads."""
        return state.known == len(self.names.codes) and state.holds()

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
