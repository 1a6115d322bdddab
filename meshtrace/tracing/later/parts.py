"""A model whose own forward differs in each step, as a Lightning module's does.

That forward always runs, and the calls of the model's parts are replayed in its place.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from meshtrace._torch import frames, wrappers
from meshtrace.tracing.later.guards import Names, State
from meshtrace.tracing.later.models import Gathered, Model
from meshtrace.tracing.later.outlines import layouts_in


def can_be_opened(module: nn.Module, *, job_compiles: bool) -> bool:
    """A library's engine and FSDP keep state of their own from a forward to its backward.

    Compiled code must not meet a replay, so the parts have to be what the job compiles.
    """
    shells, parts = wrappers.shells_of(module), parts_of(module)
    is_plain = not any(wrappers.is_sharded(each) or wrappers.is_compiled(each) for each in shells)
    is_compiled_inside = any(wrappers.is_compiled(e) for part in parts for e in part.modules())
    is_own = frames.is_own_class(type(shells[-1]))
    return bool(parts) and is_own and is_plain and (is_compiled_inside or not job_compiles)


def parts_of(module: nn.Module) -> list[nn.Module]:
    """Return the children that have weights. A list or a dict of modules stands for its items."""

    def inside(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if type(child).forward is nn.Module.forward:
                yield from inside(child)
            elif next(child.parameters(), None) is not None:
                yield child

    return list(dict.fromkeys(inside(wrappers.shells_of(module)[-1])))


class Opened(Model):
    """It takes part in each backward through its parts, since its hooks run there."""

    def __init__(self, module: nn.Module, names: Names) -> None:
        super().__init__(module, names)
        self.parts = [Part(each, self) for each in parts_of(module)]
        #: What its running call is like, and whether each recorded backward would still fit that.
        self.call: Hashable = None
        self.fitting: dict[int, bool] = {}
        self._shells = len(wrappers.shells_of(module))

    def _forget(self, modules: Sequence[nn.Module] = ()) -> None:
        super()._forget(modules)
        ddp = (each for each in modules[:1] if isinstance(each, DistributedDataParallel))
        self._reducers = list(map(wrappers.DeferringReducer, ddp))

    @property
    def own_weights(self) -> list[torch.Tensor]:
        of_parts = {id(each) for part in self.parts for each in part.weights}
        return [each for each in self.weights if id(each) not in of_parts]

    @contextmanager
    def called_with(self, arguments: object) -> Iterator[None]:
        """If the call is of a new kind, then so are all of its parts'."""
        outer, self.fitting, reducers = self.call, {}, self._reducers
        self.call = self.key_for(layouts_in(arguments))
        try:
            yield
        finally:
            self.call, self.fitting = outer, {}
            for each in reducers:
                each.stand_in(is_on=False)

    def see_replayed_part(self) -> None:
        for each in self._reducers if self.call else ():
            each.stand_in(is_on=True)

    def see_backward(self, *, runs: bool) -> None:
        for each in self._reducers:
            each.see_backward(runs=runs)

    def state(self) -> State:
        return State(self.names, self.modules[: self._shells], replays_forwards=False)

    def gathered(self) -> Gathered:
        return ()

    def pretend(self, gathered: Gathered) -> None:
        """Each part does that for itself."""


class Part(Model):
    def __init__(self, module: nn.Module, outer: Opened) -> None:
        super().__init__(module, outer.names)
        self.outer = outer

    @property
    def is_retired(self) -> bool:
        return super().is_retired or self.outer.is_retired

    def key_for(self, arguments: Hashable) -> tuple[Hashable, ...]:
        return *super().key_for(arguments), self.outer.call

    def _all_hold(self, states: list[State], but: State) -> bool:
        """One check serves all parts, whose number would else be squared."""
        fitting = {} if self.outer.call is None else self.outer.fitting
        if id(states) not in fitting:
            fitting[id(states)] = super()._all_hold(states, but)
        return fitting[id(states)]
