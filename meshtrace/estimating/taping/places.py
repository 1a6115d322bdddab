"""Where in the script, and at which moment of the job, an entry of the tape is made."""

import functools

from torch import fx

from meshtrace._torch import frames
from meshtrace._torch.dispatch import (
    in_backward,
)
from meshtrace.capture.sites import Site, is_recomputing
from meshtrace.estimating.taping.tape import (
    Moment,
    Place,
)
from meshtrace.ir.collective import Phase
from meshtrace.tracing.rank import Rank


class Places:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._shared = rank, functools.cache(lambda place: place)
        #: How many optimizers are stepping, as one may step another.
        self.updates = 0
        #: How many backwards had run when an optimizer was given a closure, as by Lightning. Until
        #: the next one, that closure's forward is running.
        self._before_closure: int | None = None

    def begin_update(self, *, has_closure: bool) -> None:
        self._before_closure = self._rank.steps.backwards if has_closure else None
        self.updates += 1

    def end_update(self) -> None:
        self.updates -= 1

    def here(self, site: Site | None = None, node: fx.Node | None = None) -> Place:
        site = site or self._rank.stream.site()
        is_update = self.updates and self._before_closure != self._rank.steps.backwards
        phase: Phase = "backward" if in_backward() else "update" if is_update else "forward"
        is_again = phase == "backward" and (is_recomputing() or _is_of_the_forward(node))
        place: Place = self._shared(Place(phase, site.module, site.source, site.lines[0], is_again))
        return place

    def moment_of(self, place: Place) -> Moment:
        steps = self._rank.steps
        if self._rank.plan.steps is None or steps.is_training or self.updates or in_backward():
            return Moment("step", steps.current)
        if steps.is_evaluating:
            return Moment("evaluation", steps.done)
        if steps.done:
            return Moment("between steps", steps.done)
        if steps.current:
            return Moment("step", steps.current)
        callers = frames.outwards()
        is_loading = any(part.runs(f) for f in callers for part in frames.CHECKPOINT_LOADING)
        return Moment("load" if is_loading else "set-up", 0)


def _is_of_the_forward(node: fx.Node | None) -> bool:
    """Return whether a compiler has copied this node of a backward graph from the forward."""
    return node is not None and node.meta.get("partitioner_tag") == "is_forward"
