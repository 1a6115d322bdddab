"""Notes where weights and gradients come from, in each later step that is of a new kind.

A replayed update writes no weight. But an update of weights that have not had one runs in full,
and so does whatever the script itself does to them. A replayed backward writes no gradient either,
so its gradients are given the values of the backward that was recorded.
"""

from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from meshtrace._torch.dispatch import disable_dynamo, local_part
from meshtrace._torch.optimizers import weights_of
from meshtrace.capture.events import BackwardRecorded, BackwardReplayed, JobStepStarted
from meshtrace.capture.provenance.contents import Pieces
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.capture.provenance.weights import Weights, may_have_replicas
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
        self._contents = self._provenance.contents
        self.weights = Weights(self._contents, self.stream.sites, are_real=False, keeps=False)
        self._latest: dict[str, int] = {}
        #: How many ops and calls each kind of step has, and how many had run when this one began.
        self._kinds: set[tuple[int, int]] = set()
        self._before = (0, 0)
        #: Each optimizer, with how many backwards and calls have led up to one of its updates.
        self._updates: set[tuple[int, int, int]] = set()
        self._first_step = self._first_node = self._traced_updates = 0
        #: For each recorded backward: its weights, each with the node for its gradient.
        self._recorded = WeakKeyDictionary[object, list[tuple[ref[torch.Tensor], int]]]()
        #: By the id of a gradient that replays lend: its local part.
        self._lent = WeakValueDictionary[int, torch.Tensor]()

    def installed(self) -> AbstractContextManager[object]:
        # An optimizer that is given a closure has its gradients only afterwards.
        return register_optimizer_step_post_hook(self._after_update)

    def after_traced_steps(self) -> None:
        self._first_step, self._first_node = self.rank.steps.done, len(self._contents.nodes)
        self._traced_updates = len(self._updates)

    def _may_look(self, looks: int) -> bool:
        is_small = len(self._contents.nodes) - self._first_node < _MAX_NEW_NODES
        is_on = self.stream.is_later and self.is_listening and self._provenance.is_listening
        return is_on and is_small and looks < _MAX_LOOKS

    def on_step(self, event: JobStepStarted) -> None:
        now = (self.rank.steps.ops, len(self.stream.notes.journal.collectives))
        kind, self._before = (now[0] - self._before[0], now[1] - self._before[1]), now
        if kind not in self._kinds and self._may_look(len(self._kinds)):
            self._kinds.add(kind)
            self._note_weights(event.number)

    def _note_weights(self, step: int) -> None:
        self.weights.find()
        before, self._latest = self._latest, self.weights.values()
        is_early = step <= self._first_step + _RECORDED_STEPS + 1
        for name, node in self._latest.items():
            weight = self.weights.known[name]
            if node != before.get(name) and not (is_early and weight.cut_over):
                weight.history[Moment(step, 0)] = node

    def on_recording(self, event: BackwardRecorded) -> None:
        weights = [e for e in event.weights if may_have_replicas(e) and e.grad is not None]
        nodes = self._provenance.for_replays([each.grad for each in weights], event.step)  # type: ignore[misc]
        self._recorded[event.backward] = list(zip(map(ref, weights), nodes, strict=True))
        self._lent |= {id(each): local_part(each) for each in event.to_lend}

    def on_replay(self, event: BackwardReplayed) -> None:
        for weight, node in self._recorded[event.backward]:
            gradient = getattr(weight(), "grad", None)
            if (lent := self._lent.get(id(gradient))) is not None:
                self._contents.put(lent, node)
            elif gradient is not None:
                self._contents.write(local_part(gradient), Pieces((1,), (node,)))

    @disable_dynamo
    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        steps = self.rank.steps
        if not (self.rank.plan.steps and steps.current):
            return
        if (kind := (id(optimizer), *steps.training_so_far)) in self._updates:
            return
        # Leaving the loop jumps to its last step, and skips whatever would even a difference out.
        if not self.rank.exit and self._may_look(len(self._updates) - self._traced_updates):
            self._note_gradients(optimizer)
        self._updates.add(kind)

    def _note_gradients(self, optimizer: Optimizer) -> None:
        self.weights.find()
        for name in self.weights.names_of(filter(may_have_replicas, weights_of(optimizer))):
            if (gradient := self.weights.tensors[name].grad) is not None:
                node = self._contents.value(local_part(gradient))
                self.weights.known[name].history[Moment(self.rank.steps.current, 1)] = node

    def report(self) -> LaterWeights | None:
        weights = self.weights.known
        roots = [node for each in weights.values() for node in each.history.values()]
        return LaterWeights(weights, needed_for(roots, self._contents.nodes)) if weights else None
