"""Notes where the weights come from after each later step that is of a new kind.

A replayed update writes no weight. But an update of weights that have not had one runs in full,
and so does whatever the script itself does to them.
"""

from meshtrace.capture.events import JobStepStarted
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.capture.provenance.weights import Weights
from meshtrace.ir.lineage import Moment, needed_for
from meshtrace.loop_checks.replicas.later import LaterWeights
from meshtrace.tracing.rank import Rank, RankObserver

#: An optimizer that is not replayed makes the graph too large to send after some time.
_MAX_LOOKS, _MAX_NEW_NODES = 32, 300_000
#: The first later steps are recorded for their replays, and so write every weight.
_RECORDED_STEPS = 2


class LaterLineage(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._provenance = rank.capture.observer(Provenance)
        self._weights = Weights(self._provenance.contents, self.stream.sites, are_real=False)
        self._nodes = self._provenance.contents.nodes
        self._latest: dict[str, int] = {}
        #: How many ops and calls each kind of step has, and how many had run when this one began.
        self._kinds: set[tuple[int, int]] = set()
        self._before = (0, 0)
        self._first_step = self._first_node = 0

    def after_traced_steps(self) -> None:
        self._first_step, self._first_node = self.rank.steps.done, len(self._nodes)

    def on_step(self, event: JobStepStarted) -> None:
        now = (self.rank.steps.ops, len(self.stream.notes.journal.collectives))
        kind, self._before = (now[0] - self._before[0], now[1] - self._before[1]), now
        if not (self.stream.is_later and self._provenance.is_listening) or kind in self._kinds:
            return
        if len(self._kinds) < _MAX_LOOKS and len(self._nodes) - self._first_node < _MAX_NEW_NODES:
            self._kinds.add(kind)
            self._look(event.number)

    def _look(self, step: int) -> None:
        self._weights.find()
        before, self._latest = self._latest, self._weights.values()
        is_early = step <= self._first_step + _RECORDED_STEPS + 1
        for name, weight in self._weights.known.items():
            if self._latest[name] != before.get(name) and not (is_early and weight.cut_over):
                weight.history[Moment(step, 0)] = self._latest[name]

    def report(self) -> LaterWeights | None:
        weights = {name: each for name, each in self._weights.known.items() if each.history}
        roots = [node for each in weights.values() for node in each.history.values()]
        return LaterWeights(weights, needed_for(roots, self._nodes)) if weights else None
