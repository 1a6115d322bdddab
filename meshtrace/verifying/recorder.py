"""The observer that keeps a rank's numbers: its outputs, gradients, weights and buffers."""

import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from meshtrace._torch import frames
from meshtrace._torch.dispatch import disable_dynamo
from meshtrace._torch.patching import together
from meshtrace.capture.events import OpRan, UpdatedByHand
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.capture.stream import Stream
from meshtrace.machine.compiler.backends import forcing
from meshtrace.tracing.processes.packing import Packed
from meshtrace.tracing.rank import Rank, RankObserver
from meshtrace.verifying.gradients import Taken, gradients_at_optimizers, out_of_reach
from meshtrace.verifying.inputs import Inputs
from meshtrace.verifying.marked_step import MarkedStep
from meshtrace.verifying.parts import Part, is_freed, kept
from meshtrace.verifying.quantities import Measured, Quantity
from meshtrace.verifying.records import Record, Start
from meshtrace.verifying.rounding import OtherRounding
from meshtrace.verifying.scratch import attributes_of, scratch_among

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Recorder(RankObserver):
    """It also samples what an eager run is given, and can run the rank with other rounding."""

    def __init__(self, rank: Rank, rounding_seed: int | None = None) -> None:
        super().__init__(rank)
        self._record, self._backend = Record(), rank.plan.machine.backend or "eager"
        provenance = rank.capture.observer(Provenance)
        self._is_shaken = rounding_seed is not None
        self._rounding = OtherRounding(rounding_seed or 0)
        self._inputs = Inputs(provenance.contents, lambda: rank.steps.current)
        self._keeper: MarkedStep | DetectedSteps = (
            MarkedStep(self._record, self._inputs, self._rounding)
            if rank.plan.steps is None
            else DetectedSteps(self._record, self._inputs, self._rounding, rank)
        )
        self._keeper.listen(self.stream)

    def around_script(self) -> AbstractContextManager[object]:
        """Turn on the other rounding.

        This lies under the mode that makes events, so observers see the script's ops alone.
        """
        return self._rounding if self._is_shaken else nullcontext()

    @contextmanager
    def around_steps(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._keeper.hooks())
            if self._backend == "eager":
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(self._inputs)
            else:
                has_gpus = self.rank.plan.machine.has_gpus
                stack.enter_context(forcing(self._backend, has_gpus=has_gpus))
            yield

    def on_op(self, event: OpRan) -> None:
        result = event.result
        self._inputs.origins.note(event.op, result)
        if type(result) is torch.Tensor and result.is_floating_point() and result.itemsize < 4:
            self._record.is_mixed = True

    def report(self) -> Measured:
        self.rank.process.say("keeping its numbers")
        self._record.epsilon = self._rounding.epsilon
        with torch.no_grad():
            self._keeper.finish()
        return Measured(Packed(pickle.dumps(self._record)), self._inputs.seen)


class DetectedSteps:
    """Keeps the gradients that each optimizer step takes, and the state that it leaves."""

    def __init__(self, record: Record, inputs: Inputs, rounding: OtherRounding, rank: Rank) -> None:
        self._record, self._inputs, self._rounding, self._rank = record, inputs, rounding, rank
        self._weights = rank.capture.observer(Provenance).weights

    def listen(self, stream: Stream) -> None:
        self._rank.steps.at_start.append(self._start_step)
        stream.listen(UpdatedByHand, self._after_hand_update)

    def hooks(self) -> AbstractContextManager[None]:
        return together(
            register_optimizer_step_pre_hook(self._before_update),
            gradients_at_optimizers(self._note_gradients),
        )

    def finish(self) -> None:
        self._record.steps = self._rank.steps.done
        self._note_state(self._record.steps)
        for name, tensor in self._scratch().items():
            if name in self._record.starts:
                self._record.values[Quantity("scratch", name, self._record.steps)] = Part.of(tensor)

    @property
    def _is_over(self) -> bool:
        return self._rank.process.has_finished

    def _start_step(self, step: int) -> None:
        if step == 1:
            self._rank.stream.sites.here()  # This names the model that is being called.
            self._weights.find()
            for name, tensor in self._scratch().items():
                self._record.starts[name] = Start("scratch", "", Part.of(tensor))
        if not self._is_over:
            self._note_state(step - 1)

    @disable_dynamo
    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if self._rank.steps.current and not self._is_over:
            self._note_state(0)
        self._end_inputs([float(group.get("lr") or 0) for group in optimizer.param_groups])

    def _after_hand_update(self, event: UpdatedByHand) -> None:
        self._record.is_updated_by_hand = True
        self._end_inputs([0.0])

    def _end_inputs(self, rates: list[float]) -> None:
        if self._rank.steps.current and not self._is_over:
            self._record.source = self._record.source or frames.user_line()
            self._inputs.end_step(rates)

    def _note_gradients(self, taken: list[Taken]) -> None:
        if self._is_over or not self._rank.steps.backwards:
            return
        self._record.out_of_reach = self._record.out_of_reach or out_of_reach(taken)
        if all(gradient is None for _, gradient in taken):
            return
        names = {id(tensor): name for name, tensor in self._weights.tensors.items()}
        for weight, gradient in taken:
            if (name := names.get(id(weight), "")) in self._record.starts:
                quantity = Quantity("gradient", name, self._rank.steps.current)
                self._record.values.setdefault(quantity, kept(gradient))

    def _note_state(self, step: int) -> None:
        """Keep the state after this step. For step 0, that is when a tensor is first seen."""
        record = self._record
        self._rounding.spare(self._weights.tensors.values())
        for name, start in self._state():
            quantity = Quantity(start.kind, name, step)
            if is_freed(start.value):
                record.freed.add(name)
            elif not step and name not in record.starts:
                record.starts[name] = Start(start.kind, start.module, Part.of(start.value))
            elif step and name in record.starts and quantity not in record.values:
                record.values[quantity] = Part.of(start.value)

    def _scratch(self) -> dict[str, torch.Tensor]:
        modules = [(path, module) for module, path in self._rank.stream.sites.names.items()]
        return scratch_among(attributes_of(modules), (start.value for _, start in self._state()))

    def _state(self) -> Iterator[tuple[str, Start[torch.Tensor]]]:
        for name, tensor in self._weights.tensors.items():
            weight = self._weights.known[name]
            yield name, Start("weight", weight.module if weight.is_named else None, tensor)
        for module, path in list(self._rank.stream.sites.names.items()):
            if isinstance(module, _BATCH_NORMS) and module.training:
                self._record.batch_norm = self._record.batch_norm or path
            for name, buffer in module.named_buffers(path, recurse=False):
                if not (buffer.is_meta or nn.parameter.is_lazy(buffer)):
                    yield name, Start("buffer", path, buffer)
