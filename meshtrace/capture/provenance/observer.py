"""Where the rank's weights come from, so that they can be held against those of its replicas."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from meshtrace._torch import comm_ops
from meshtrace._torch.dispatch import (
    OpOverload,
    disable_dynamo,
    fake_mode_is_on,
    local_part,
)
from meshtrace._torch.modes import Args, Kwargs, LocalMode
from meshtrace._torch.optimizers import weights_of
from meshtrace._torch.patching import together
from meshtrace.capture import events
from meshtrace.capture.provenance.contents import Contents
from meshtrace.capture.provenance.deliveries import Deliveries
from meshtrace.capture.provenance.flow import Flow
from meshtrace.capture.provenance.graphs import follow_node
from meshtrace.capture.provenance.weights import Weights
from meshtrace.capture.stream import Observer, Stream
from meshtrace.ir.lineage import UNCERTAIN, Form, Lineage, Moment, needed_for


class Flows(Observer):
    """Builds the graph of where each storage's values come from."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.contents = Contents()
        self._flow = Flow(self.contents)
        self.deliveries = Deliveries(self.contents, stream.rank, stream.calls_by_group)

    def on_op(self, event: events.OpRan) -> None:
        if not fake_mode_is_on():
            self._flow.follow(event.op, event.args, event.kwargs, event.result)

    def on_call(self, event: events.CallReturned) -> None:
        self.deliveries.follow(event.call.op, (), event.call.arguments, event.result)

    def on_node(self, event: events.NodeRan) -> None:
        follow_node(event, self.contents, self._flow)

    def on_higher_order(self, event: events.HigherOrderRan) -> None:
        contents, results = self.contents, comm_ops.tensors_in(event.result)
        if new := [tensor for tensor in results if not contents.is_known(tensor)]:
            node = contents.add(Form.COMPUTED, 0, list(map(contents.value, event.tensors)))
            for tensor in new:
                contents.put(tensor, node)


class Provenance(Flows):
    def __init__(self, stream: Stream, *, keeps_weights: bool = True) -> None:
        """Weights that are kept can be compared even after the script's ``main`` has returned."""
        super().__init__(stream)
        are_real = stream.has_real_peers
        self.keeps_weights = keeps_weights
        self.weights = Weights(self.contents, stream.sites, are_real=are_real, keeps=keeps_weights)
        #: Further nodes that the lineage is to explain.
        self.also_needed: list[int] = []
        self._step = 1
        #: The last step in which an optimizer ran.
        self._updated: int | None = None
        #: For each forward that may be replayed: the nodes that its replays' results get.
        self._recorded = WeakKeyDictionary[object, list[int]]()

    def after_traced_steps(self) -> None:
        """Weights are compared only in the traced steps, since their updates are then replayed."""
        self.weights.forget()
        self.also_needed = []

    def stop(self) -> None:
        super().stop()
        self.weights.forget()

    def on_recording(self, event: events.ForwardRecorded) -> None:
        self._recorded[event.forward] = self.for_replays(event.tensors, event.step)

    def for_replays(self, recorded: Iterable[torch.Tensor], step: int) -> list[int]:
        """Return the nodes that replays give in the place of these results.

        Such a node differs between ranks if the recorded one does. It is in doubt against that of
        a rank which has run the pass, or has recorded it in another step.
        """
        contents, op = self.contents, hash(("replayed", step))
        values = (contents.value(local_part(each)) for each in recorded)
        return [contents.add(Form.COMPUTED, op, [each], traits=UNCERTAIN) for each in values]

    def on_replay(self, event: events.Replayed) -> None:
        for tensor, node in zip(event.tensors, self._recorded[event.forward], strict=True):
            if not self.contents.is_known(local := local_part(tensor)):
                self.contents.put(local, node)

    def installed(self) -> AbstractContextManager[object]:
        hook = register_optimizer_step_pre_hook(self._before_update)
        return together(hook, self.weights.watching())

    def building(self) -> AbstractContextManager[object]:
        return _Building(self)

    @disable_dynamo
    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if self.stream.is_later or not (self.is_listening and self.stream.in_step):
            return
        own = list(weights_of(optimizer))
        if any(each.grad is not None for each in own):
            self._updated = self._step
            self.weights.find(own)
            self.weights.note(Moment(self._step, 1))
            self.weights.note_gradients(are_final=False)
        elif self._step > 1 and not self.weights.known:
            self.weights.find(own)  # Their history is to show that nothing writes them.

    def on_hand_update(self, event: events.UpdatedByHand) -> None:
        self._updated = self._step
        if not (self.weights.known or self.stream.is_later):
            self.weights.find(event.weights)
        self.weights.note_gradients(are_final=False)

    def on_update_due(self, event: events.UpdateIsDue) -> None:
        if not self.stream.is_later:
            self.weights.find(event.weights)
            self.weights.note(Moment(self._step, 1))

    def on_start(self, event: events.StepStarted) -> None:
        self.weights.find()
        self.weights.note(Moment(1, 0))

    def on_step(self, event: events.JobStepStarted) -> None:
        self._step = event.number
        self.weights.note(Moment(event.number, 0))

    def finish(self) -> None:
        self.weights.note(Moment(self._updated or 1, 2))
        self.weights.note_gradients(are_final=not self._updated)

    def lineage(self) -> Lineage:
        """Return the weights' histories, with all the nodes that they come from."""
        weights = self.weights.known
        roots = [node for each in weights.values() for node in each.history.values()]
        roots += (each.gradient for each in weights.values() if each.gradient is not None)
        claimed = {id(group): group for each in weights.values() for group, _ in each.replicas}
        return Lineage(
            rank=self.stream.rank,
            nodes=needed_for([*roots, *self.also_needed], self.contents.nodes),
            weights=weights,
            groups=tuple(dict.fromkeys([*self.deliveries.groups, *claimed.values()])),
            transfers=hash(tuple(self.deliveries.transfers)),
            exchanged=frozenset(self.deliveries.exchanged),
            broadcast=self.deliveries.broadcast,
            first_backward=self.contents.first_backward,
            has_update=bool(self._updated),
        )


class _Building(LocalMode):
    """A builder's ops are no part of the step, and so are not in the stream."""

    def __init__(self, observer: Provenance) -> None:
        super().__init__()
        self._observer = observer

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        result = op(*args, **kwargs)
        if not comm_ops.communicates(op):
            self._observer.on_op(events.OpRan(op, args, kwargs, result))
        elif not fake_mode_is_on() and comm_ops.role_of(op) not in ("unknown", "one-sided"):
            self._observer.deliveries.follow(op, args, kwargs, result)
        return result
