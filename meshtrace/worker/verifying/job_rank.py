"""What each rank of a job, and of its reference, keeps for ``verify``."""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from meshtrace._torch import frames
from meshtrace._torch.dispatch import disable_dynamo
from meshtrace.capture.observers.provenance import Provenance
from meshtrace.worker.compiler import forcing
from meshtrace.worker.jobs.real_rank import RealRank
from meshtrace.worker.packing import Packed
from meshtrace.worker.performing import Process, perform
from meshtrace.worker.tasks import RankTrace
from meshtrace.worker.verifying.inputs import Inputs
from meshtrace.worker.verifying.parts import Part
from meshtrace.worker.verifying.results import Taken, gradients_at_optimizers
from meshtrace.worker.verifying.rounding import OtherRounding
from meshtrace.worker.verifying.tasks import Measured, MeasureJobRank

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass
class History:
    kind: Literal["weight", "buffer"]
    #: None for a tensor that only an optimizer holds.
    module: str | None
    #: By the step that they end. At 0 is what training starts from.
    values: dict[int, Part]
    gradients: dict[int, Part | None] = field(default_factory=dict)


@dataclass
class Record:
    tensors: dict[str, History] = field(default_factory=dict)
    steps: int = 0
    is_mixed: bool = False
    #: In a run with other rounding, the largest epsilon that it computed with.
    epsilon: float = 0.0
    batch_norm: str | None = None
    #: The line at which the first optimizer takes its step.
    source: str | None = None


@perform.register
def measure_job_rank(task: MeasureJobRank, process: Process) -> None:
    _MeasuringRank(task, process).run(task.rank.command.steps)


class _MeasuringRank(RealRank):
    def __init__(self, task: MeasureJobRank, process: Process) -> None:
        super().__init__(task.rank, process, verifies=True)
        self._backend, self._record = task.backend, Record()
        provenance = self.session.capture.observer(Provenance)
        self._weights = provenance.weights
        self._inputs = Inputs(provenance.contents, lambda: self.steps.current)
        self._is_shaken = task.rounding_seed is not None
        self._rounding = OtherRounding(task.rounding_seed or 0)

    def run(self, limit: int) -> None:
        with ExitStack() as stack:
            if self._is_shaken:  # It lies under the observers, which so see the script's ops alone.
                stack.enter_context(self._rounding)
            super().run(limit)

    @contextmanager
    def around_script(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(super().around_script())
            stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
            stack.enter_context(gradients_at_optimizers(self._note_gradients))
            if self._backend == "eager":
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(self._inputs)
            else:
                stack.enter_context(forcing(self._backend))
            yield

    def step_starts(self, step: int) -> None:
        super().step_starts(step)
        if step == 1:
            self.session.stream.sites.here()  # This names the model that is being called.
            self._weights.find()
            self._note_state(0)
        elif not self.has_reported:
            self._note_state(step - 1)

    @disable_dynamo
    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if self.steps.current and not self.has_reported:
            self._note_state(0)
            self._record.source = self._record.source or frames.user_line()
            self._inputs.end_step([float(g.get("lr") or 0) for g in optimizer.param_groups])

    def _note_gradients(self, taken: list[Taken]) -> None:
        if self.has_reported or all(gradient is None for _, gradient in taken):
            return
        names = {id(tensor): name for name, tensor in self._weights.tensors.items()}
        for weight, gradient in taken:
            if history := self._record.tensors.get(names.get(id(weight), "")):
                part = None if gradient is None else Part.of(gradient)
                history.gradients.setdefault(self.steps.current, part)

    def _note_state(self, step: int) -> None:
        """A tensor starts from what it holds when it is first seen."""
        self._rounding.spare(self._weights.tensors.values())
        for name, tensor, history in self._state():
            if not step:
                history = self._record.tensors.setdefault(name, history)
            if (known := self._record.tensors.get(name)) and step not in known.values:
                known.values[step] = Part.of(tensor)

    def _state(self) -> Iterator[tuple[str, torch.Tensor, History]]:
        modules = self.session.stream.sites.names
        for name, tensor in self._weights.tensors.items():
            weight = self._weights.known[name]
            yield name, tensor, History("weight", weight.module if weight.is_named else None, {})
        for module, path in list(modules.items()):
            if isinstance(module, _BATCH_NORMS) and module.training:
                self._record.batch_norm = self._record.batch_norm or path
            for name, buffer in module.named_buffers(path, recurse=False):
                if not (buffer.is_meta or nn.parameter.is_lazy(buffer)):
                    yield name, buffer, History("buffer", path, {})

    def result(self, trace: RankTrace) -> Measured:
        record = self._record
        record.steps, record.epsilon = self.steps.done, self._rounding.epsilon
        record.is_mixed = self.session.stream.notes.mixed_precision
        self._note_state(record.steps)
        return Measured(trace, Packed(pickle.dumps(record)), self._inputs.seen)
