"""Notes which weights the script writes between their updates, as when it loads a checkpoint.

The graph of values cannot tell an old copy of a weight from a new one, since replayed updates leave
no trace in it. So each copy of a weight, in memory or in a file, is marked with its step.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from meshtrace._torch import frames
from meshtrace._torch.comm_ops import tensors_in
from meshtrace._torch.dispatch import (
    disable_dynamo,
    fake_mode_is_on,
    local_part,
    written_tensors,
)
from meshtrace._torch.optimizers import weights_of
from meshtrace._torch.patching import together
from meshtrace._torch.storages import TAG_SIZE, tag_at
from meshtrace.capture.events import MomentsChanged, OpRan, TensorLoaded, TensorSaved
from meshtrace.capture.provenance.flow import COPYING, changes_no_value
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.capture.provenance.weights import may_have_replicas
from meshtrace.ir.lineage import Form, Node
from meshtrace.loop_checks.replicas.later_observer import LaterLineage
from meshtrace.loop_checks.replicas.moments import Address, Moments, address_of, moments_of
from meshtrace.loop_checks.replicas.overwrites import Overwrite, Overwrites, Overwritten, Target
from meshtrace.tracing.rank import Rank, RankObserver

_MARK = "_meshtrace_copy_of_step"
_COPYING_INTO = ("copy_", "_foreach_copy_")
_COPYING = (*COPYING, "cat", "stack")


class _Held(NamedTuple):
    """An optimizer at its last update."""

    #: The sizes of its groups, and its weights by their names.
    sizes: list[int]
    weights: dict[str, torch.Tensor]
    #: The id of its state. ``load_state_dict`` makes a new dict while the old one lives.
    state: int
    moments: Moments


class WeightOverwrites(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._provenance = rank.capture.observer(Provenance)
        self._weights = rank.capture.observer(LaterLineage).weights
        self._held = WeakKeyDictionary[Optimizer, _Held]()
        self._names: dict[Address | None, str] = {}
        #: Each weight's address and step at its last update, and the last write since then.
        self._updated: dict[str, tuple[Address | None, int]] = {}
        self._pending: dict[str, Overwrite] = {}
        #: By a weight's name: the last write to each of its moments since its update.
        self._to_moments = defaultdict[str, dict[Address, Overwrite]](dict)
        #: How many optimizers are stepping, as one may step another.
        self._stepping = 0
        self._has_new_moments = False
        #: The optimizers whose state the script has asked for since their last update.
        self._asked = WeakSet[Optimizer]()
        self._found: list[Overwritten] = []

    def installed(self) -> AbstractContextManager[object]:
        return together(
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
        )

    @disable_dynamo
    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        self._stepping += 1
        if (held := self._held.get(optimizer)) and (writes := dict(self._writes(optimizer, held))):
            step = self._updated[next(iter(held.weights))][1]
            calls = self.stream.notes.journal.collectives
            before = self._found[-1].writes if self._found else {}
            self._found.append(
                Overwritten(step, len(calls), before if before == writes else writes)
            )
        if self._has_new_moments:
            self._has_new_moments = False
            self.stream.emit(MomentsChanged())

    def _writes(self, optimizer: Optimizer, held: _Held) -> Iterator[tuple[Target, Overwrite]]:
        replaced = defaultdict(list)
        for name, moment in held.moments.replaced(optimizer, held.weights):
            replaced[name].append(self._new_moment(name, moment))
        for name, weight in held.weights.items():
            write = self._pending.pop(name, None)
            address, last = self._updated[name]
            if address_of(weight) != address:
                step = self._step_of(weight)
                write = Overwrite(self._node_of(weight).source, step, step != last, is_pointed=True)
            if write:
                is_lasting = write.is_lasting and weight.requires_grad and not self._is_sent(weight)
                yield (name, "weight"), write._replace(is_lasting=is_lasting)
            to_moments = self._to_moments.pop(name, {}).values()
            if id(optimizer.state) != held.state:
                yield (name, "state"), self._new_state(optimizer, weight, name in replaced)
            elif writes := [*to_moments, *replaced.get(name, ())]:
                write = max(writes, key=lambda each: each.is_lasting)
                is_sent = any(map(self._is_sent, moments_of(optimizer, weight).values()))
                self._has_new_moments |= write.is_lasting and not is_sent
                yield (name, "state"), write._replace(is_lasting=write.is_lasting and not is_sent)

    def _new_moment(self, name: str, moment: torch.Tensor | None) -> Overwrite:
        """A copy of the last update's moment only brings that back, as from the host."""
        if moment is None:
            return Overwrite(frames.own_line(), None, is_lasting=True)
        step, node = self._step_of(moment), self._node_of(moment)
        is_unknown = step is None and node.form in (Form.LOADED, Form.UNKNOWN)  # As from NumPy.
        return Overwrite(node.source, step, step != self._updated[name][1] and not is_unknown)

    def _new_state(
        self, optimizer: Optimizer, weight: torch.Tensor, had_moments: bool
    ) -> Overwrite:
        """If the script has just asked for the state, it may only have put that back."""
        if not (tensors := list(moments_of(optimizer, weight).values())):
            return Overwrite(frames.own_line(), None, is_lasting=had_moments)
        is_in_doubt = optimizer in self._asked or self._is_sent(tensors[0])
        return Overwrite(self._node_of(tensors[0]).source, None, is_lasting=not is_in_doubt)

    @disable_dynamo
    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        self._stepping -= 1
        is_on = self.is_listening and self._provenance.is_listening and self.rank.plan.steps
        if not (is_on and (step := self.rank.steps.current)) or self.stream.has_weights:
            return
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        if (held := self._held.get(optimizer)) and held.sizes == sizes:
            weights = held.weights
        else:
            self._weights.find()
            names = self._weights.names_of(filter(may_have_replicas, weights_of(optimizer)))
            weights = {name: self._weights.tensors[name] for name in names}
        if held is None and weights:
            optimizer.register_state_dict_pre_hook(self._asked.add)
        self._asked.discard(optimizer)
        if held and held.weights.keys() == weights.keys() and held.moments.are_in_place(optimizer):
            moments = held.moments
        else:
            moments = Moments(optimizer, weights)
        self._held[optimizer] = _Held(sizes, weights, id(optimizer.state), moments)
        for name, weight in weights.items():
            address = address_of(weight)
            self._names[address], self._updated[name] = name, (address, step)

    def _node_of(self, tensor: torch.Tensor) -> Node:
        contents = self._provenance.contents
        return contents.nodes[contents.value(local_part(tensor))]

    def _is_sent(self, weight: torch.Tensor) -> bool:
        """Return whether its value has gone into a call, or has come out of one."""
        contents, exchanged = self._provenance.contents, self._provenance.deliveries.exchanged
        number = contents.pieces(local_part(weight)).nodes[0]
        while number not in exchanged:
            node = contents.nodes[number]
            if node.form is not Form.MAPPED or len(node.operands) != 1:
                return False
            number = node.operands[0]
        return True

    def on_op(self, event: OpRan) -> None:
        if self._stepping or not self._names or fake_mode_is_on():
            return
        op = event.op
        if op._opname in _COPYING:
            for pair in zip(tensors_in(event.result), tensors_in(event.args[0]), strict=False):
                self._see_write(*pair)
        elif op._schema.is_mutable and not changes_no_value(op):
            targets = written_tensors(op, event.args, event.kwargs)
            sources = tensors_in(event.args[1]) if op._opname in _COPYING_INTO else ()
            for target, source in itertools.zip_longest(targets, sources):
                self._see_write(target, source)

    def _see_write(self, target: torch.Tensor, source: torch.Tensor | None) -> None:
        step = None if source is None else self._step_of(source)
        if source is not None and target.itemsize < source.itemsize:
            step = None if self._owner_of_moment(address_of(source)) else step  # It is rounded.
        if (address := address_of(target)) is None:
            return
        if source is not None and address_of(source) == address:
            return
        if name := self._name_at(address):
            self._pending[name] = self._write(name, target, step, name in self._pending)
        elif name := self._owner_of_moment(address):
            earlier = self._to_moments[name]
            earlier[address] = self._write(name, target, step, address in earlier)
        else:
            setattr(local_part(target).untyped_storage(), _MARK, step)

    def _write(
        self, name: str, target: torch.Tensor, step: int | None, is_second: bool
    ) -> Overwrite:
        # A second write of unknown values may undo the first, as after an evaluation.
        is_lasting = not is_second if step is None else step != self._updated[name][1]
        return Overwrite(frames.own_line(), step, is_lasting and target.nbytes >= TAG_SIZE)

    def _owner_of_moment(self, address: Address | None) -> str | None:
        owners = (each.moments.weight_at(address) for each in self._held.values())
        return next(filter(None, owners), None)

    def _name_at(self, address: Address) -> str | None:
        """Return the weight that lies there, unless it has moved since its update."""
        weight = self._weights.tensors.get(name := self._names.get(address, ""))
        return name if weight is not None and address_of(weight) == address else None

    def _step_of(self, tensor: torch.Tensor) -> int | None:
        """Return the step whose update made these values, if they are a weight's or a moment's."""
        if (address := address_of(tensor)) is None:
            return None
        if name := self._name_at(address):
            return self._pending[name].step if name in self._pending else self._updated[name][1]
        if name := self._owner_of_moment(address):
            write = self._to_moments[name].get(address)
            return write.step if write else self._updated[name][1]
        local = local_part(tensor)
        storage, start = local.untyped_storage(), int(local.storage_offset()) * local.itemsize
        return getattr(storage, _MARK, None) or tag_at(storage, start)

    def on_save(self, event: TensorSaved) -> None:
        event.tag = self._step_of(event.tensor)

    def on_load(self, event: TensorLoaded) -> None:
        setattr(event.tensor.untyped_storage(), _MARK, event.tag)

    def report(self) -> Overwrites:
        return Overwrites(self._found, max((step for _, step in self._updated.values()), default=0))
