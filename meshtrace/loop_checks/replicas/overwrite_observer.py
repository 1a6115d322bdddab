"""Notes which weights the script writes between their updates, as when it loads a checkpoint.

The graph of values cannot tell an old copy of a weight from a new one, since replayed updates leave
no trace in it. So each copy of a weight, in memory or in a file, is marked with its step.
"""

import itertools
from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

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
    is_plain,
    local_part,
    storage_number,
    written_tensors,
)
from meshtrace._torch.optimizers import weights_of
from meshtrace._torch.patching import together
from meshtrace._torch.storages import TAG_SIZE, tag_at
from meshtrace.capture.events import OpRan, TensorLoaded, TensorSaved
from meshtrace.capture.provenance.flow import changes_no_value
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.capture.provenance.weights import may_have_replicas
from meshtrace.ir.lineage import Form
from meshtrace.loop_checks.replicas.later_observer import LaterLineage
from meshtrace.loop_checks.replicas.overwrites import Overwrite, Overwrites, Overwritten
from meshtrace.tracing.rank import Rank, RankObserver

_MARK = "_meshtrace_copy_of_step"
_COPYING_INTO = ("copy_", "_foreach_copy_")
_COPYING = ("clone", "_to_copy", "_pin_memory", "cat", "stack")
#: A storage, and an offset into it.
_Address = tuple[int, int]


class WeightOverwrites(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._provenance = rank.capture.observer(Provenance)
        self._weights = rank.capture.observer(LaterLineage).weights
        #: For each optimizer: the sizes of its groups, and the names of its weights.
        self._held = WeakKeyDictionary[Optimizer, tuple[list[int], tuple[str, ...]]]()
        self._names: dict[_Address | None, str] = {}
        #: Each weight's address and step at its last update, and the last write since then.
        self._updated: dict[str, tuple[_Address | None, int]] = {}
        self._pending: dict[str, Overwrite] = {}
        #: How many optimizers are stepping, as one may step another.
        self._stepping = 0
        self._found: list[Overwritten] = []

    def installed(self) -> AbstractContextManager[object]:
        return together(
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
        )

    @disable_dynamo
    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        self._stepping += 1
        writes = {}
        for name in self._held[optimizer][1] if optimizer in self._held else ():
            weight, write = self._weights.tensors[name], self._pending.pop(name, None)
            if _address(weight) != self._updated[name][0]:
                writes[name] = Overwrite(None, None, is_lasting=False)
            elif write:
                is_lasting = write.is_lasting and weight.requires_grad
                writes[name] = write._replace(is_lasting=is_lasting and not self._is_sent(weight))
        if writes:
            step, calls = (
                self._updated[next(iter(writes))][1],
                self.stream.notes.journal.collectives,
            )
            before = self._found[-1].writes if self._found else {}
            self._found.append(
                Overwritten(step, len(calls), before if before == writes else writes)
            )

    @disable_dynamo
    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        self._stepping -= 1
        is_on = self.is_listening and self._provenance.is_listening and self.rank.plan.steps
        if not (is_on and (step := self.rank.steps.current)) or self.stream.has_weights:
            return
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        if optimizer not in self._held or self._held[optimizer][0] != sizes:
            self._weights.find()
            weights = filter(may_have_replicas, weights_of(optimizer))
            self._held[optimizer] = (sizes, self._weights.names_of(weights))
        for name in self._held[optimizer][1]:
            address = _address(self._weights.tensors[name])
            self._names[address], self._updated[name] = name, (address, step)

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
        if (name := self._name_of(target)) is None:
            if source is not None and _address(target):
                setattr(target.untyped_storage(), _MARK, step)
            return
        # A second write of unknown values may undo the first, as after an evaluation.
        is_lasting = name not in self._pending if step is None else step != self._updated[name][1]
        is_lasting &= target.nbytes >= TAG_SIZE
        self._pending[name] = Overwrite(frames.own_line(), step, is_lasting)

    def _name_of(self, tensor: torch.Tensor) -> str | None:
        name = self._names.get(address := _address(tensor))
        return (
            name if address and name and _address(self._weights.tensors[name]) == address else None
        )

    def _step_of(self, tensor: torch.Tensor) -> int | None:
        """Return the step whose update made these values, if they are a weight's."""
        if name := self._name_of(tensor):
            return self._pending[name].step if name in self._pending else self._updated[name][1]
        if not _address(tensor):
            return None
        storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
        return getattr(storage, _MARK, None) or tag_at(storage, start)

    def on_save(self, event: TensorSaved) -> None:
        event.tag = self._step_of(event.tensor)

    def on_load(self, event: TensorLoaded) -> None:
        setattr(event.tensor.untyped_storage(), _MARK, event.tag)

    def report(self) -> Overwrites:
        return Overwrites(self._found, max((step for _, step in self._updated.values()), default=0))


def _address(tensor: torch.Tensor) -> _Address | None:
    local = local_part(tensor)
    if not is_plain(local) or local.layout is not torch.strided or local.is_nested:
        return None
    return storage_number(local.untyped_storage()), int(local.storage_offset())
