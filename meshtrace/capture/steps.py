"""Telling a job's set-up and its steps apart, and each step's update from its backward.

A step starts with the first forward after an optimizer step. Forwards are read from the stack,
since Dynamo would see a module hook, and compile other graphs.

A job without an Optimizer ends a step where it updates its weights by hand. If it never does that
either, each *pass* through its model is a step, which is known only in hindsight.
"""

import gc
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from meshtrace._torch import comm_ops, frames
from meshtrace._torch.compiler import never_compile_at_all
from meshtrace._torch.dispatch import CAST, backward_number, disable_dynamo, written_tensors
from meshtrace._torch.modes import Args, operands
from meshtrace.capture import step_marks
from meshtrace.capture.events import (
    CallsTakenBack,
    CallStarted,
    CaptureReplayed,
    CaptureStarted,
    EvaluationRepeats,
    ForwardStarted,
    JobStepStarted,
    NodeRan,
    OpRan,
    PassStarted,
    RegionEntered,
    StepDeclared,
    SubclassOp,
    TrainingStarted,
    Updated,
    UpdatedByHand,
    UpdateIsDue,
)
from meshtrace.capture.forwards import (
    batch_in,
    is_a_metrics_op,
    is_called_by_compiled_code,
    outermost_forward,
)
from meshtrace.capture.hand_updates import HandUpdates, an_optimizer_exists
from meshtrace.capture.received import Received
from meshtrace.capture.step_marks import Step
from meshtrace.capture.stream import Observer, Stream
from meshtrace.ir import Collective

#: After so many backward calls with no update, a job is taken to make none.
MAX_BACKWARDS = 1024
#: So is a job without an Optimizer, after so many passes.
MAX_PASSES = 128
#: So many batches of an evaluation run in full. Before any update, each may also be a step.
_FULL_EVALUATIONS = 4


class _Forward(NamedTuple):
    frame: FrameType | None
    start: int


class Steps(Observer):
    """It must be the first observer, so that a call which starts a step is not yet in the last."""

    goes_on = True

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._calls = stream.notes.journal.collectives
        self._steps: list[Step] = []
        #: Whether the open step has had a forward that records gradients.
        self._is_training = self._is_declared = False
        self._forward: _Forward | None = None
        #: Where a forward without any module would have started.
        self._bare_start: int | None = None
        self._backward = -1
        self._stepped_in_backward = False
        self._received = Received()
        #: None once an Optimizer has stepped.
        self._by_hand: HandUpdates | None = HandUpdates()
        #: The passes until the first update, and the frame of the last.
        self._passes: list[Step] = []
        self._pass_frame: FrameType | None = None
        self._parts: set[int] = set()
        #: The models whose forwards have started a step.
        self._trained: set[int] = set()
        self._untrained_forwards = 0
        #: While a CUDA graph is captured: the tensors that it takes its batch from.
        self._captured: list[torch.Tensor] | None = None
        #: How many ops have run, and how many forwards between steps or as the first of one.
        self.ops = self.forwards = 0
        #: Where the schedule is to end, if the rank has started calls of a step too many.
        self.end: int | None = None
        self.optimizer_calls = 0
        self._limit = sys.maxsize
        self._stop: Callable[[], None] = lambda: None
        #: Each gets the number of a step that starts, before any observer hears of it.
        self.at_start: list[Callable[[int], None]] = []
        #: It may add calls, which still belong to the step that has ended.
        self.before_start: Callable[[], None] = lambda: None

    @contextmanager
    def counting(self, limit: int, stop: Callable[[], None]) -> Iterator[None]:
        """Count optimizer steps.

        ``stop`` is called when training is about to go on after ``limit`` of them.
        """
        self._limit, self._stop = limit, stop
        with (
            register_optimizer_step_pre_hook(disable_dynamo(lambda *_: self._meet_an_optimizer())),
            register_optimizer_step_post_hook(disable_dynamo(lambda *_: self._stepped())),
            ExitStack() as stack,
        ):
            never_compile_at_all(self._forget_an_ended_forward.__code__)
            gc.callbacks.append(self._forget_an_ended_forward)
            stack.callback(gc.callbacks.remove, self._forget_an_ended_forward)
            yield

    def _forget_an_ended_forward(self, *_: object) -> None:
        """Its frame would keep its model and its batch alive."""
        forward = self._forward
        if forward and forward.frame and self.is_on_main_thread() and not self.is_evaluating:
            self._forward = forward._replace(frame=None)

    def go_on(self) -> None:
        """Lift the limit of steps."""
        self._limit, self.end = sys.maxsize, None

    def _meet_an_optimizer(self) -> None:
        if self._steps and self._steps[-1].backwards:
            self._by_hand = self._pass_frame = None

    @property
    def passes(self) -> int:
        """How many passes stand for the steps of a job that has made no update. Otherwise 0."""
        return 0 if self.done or self._is_declared else len(self._passes)

    def conclude(self) -> None:
        """Look for a last update by hand. A job that has only communicated is one pass."""
        self._see_hand_update()
        if not (self._passes or self.done) and self._calls:
            self._passes.append(Step(0))

    @property
    def done(self) -> int:
        return len(self._steps) - (not self.is_between_steps)

    @property
    def limit(self) -> int:
        return self._limit

    @property
    def is_at_limit(self) -> bool:
        return self.done >= self._limit

    @property
    def is_between_steps(self) -> bool:
        return not self._steps or self._steps[-1].is_done

    @property
    def is_training(self) -> bool:
        return self._is_training

    @property
    def is_evaluating(self) -> bool:
        """Whether a forward without gradients is running between two steps."""
        return self._forward is not None and frames.is_running(self._forward.frame)

    @property
    def current(self) -> int:
        return len(self._steps)

    @property
    def training_so_far(self) -> tuple[int, int]:
        """How many backwards and calls the latest step has had since its first forward to train."""
        step = self._steps[-1]
        return step.backwards, len(self._calls) - (step.training or step.start)

    @property
    def starts(self) -> list[int]:
        return [step.start for step in self._steps]

    @property
    def trainings(self) -> list[int | None]:
        return [step.training for step in self._steps]

    @property
    def updates(self) -> list[int]:
        return [step.update or step.start for step in self._steps]

    @property
    def backwards(self) -> int:
        return sum(step.backwards for step in self._steps)

    def labelled(self, calls: Sequence[Collective]) -> Sequence[Collective]:
        """Return the calls with their steps and phases. Those of a declared step need none."""
        if self._is_declared:
            return calls
        return step_marks.labelled(calls, self._passes if self.passes else self._steps)

    def by_kind(self) -> tuple[list[Sequence[Collective]], list[int]]:
        return step_marks.by_kind(self._calls, self._steps)

    def untrained_forwards(self) -> list[int]:
        """Return how many forwards without gradients ran at the start, and after each step."""
        counts = [step.forwards for step in self._steps[: self.done]]
        rest = self._untrained_forwards + (self._forward is not None)
        return [*counts, max(rest, *(step.forwards for step in self._steps[self.done :]), 0)]

    @staticmethod
    def is_on_main_thread() -> bool:
        return threading.current_thread() is threading.main_thread()

    def announce_forward(self, model: nn.Module, arguments: object) -> None:
        """Start a step before the first op of a forward that is known to train."""
        if id(model) in self._trained and torch.is_grad_enabled() and not self._is_training:
            self._see_hand_update()
            self._see_forward(None)
            self._begin(len(self._calls), is_training=True, given=arguments)

    def see_replayed_forward(self, model: nn.Module, *, is_training: bool) -> None:
        if self._by_hand:
            self._see_a_call_of(model)
        if not self._is_training:
            self._see_forward(None)
            self._begin(len(self._calls), is_training=is_training)

    def see_replayed_backward(self) -> None:
        self._backward -= 1
        self._see_backward(self._backward + 1)

    def _see_forward(self, frame: FrameType | None) -> None:
        self.forwards += 1
        self._untrained_forwards += self._forward is not None
        self._forward = _Forward(frame, len(self._calls))
        self.stream.emit(ForwardStarted())
        if self._untrained_forwards == max(_FULL_EVALUATIONS, self._limit * (not self.done)):
            self.stream.emit(EvaluationRepeats())

    def on_declared(self, event: StepDeclared) -> None:
        self._steps, self._is_training, self._is_declared = [Step(0)], True, True
        self._by_hand = None

    def on_op(self, event: OpRan) -> None:
        self.ops += 1
        if not self._see(event.args, is_a_cast=event.op is CAST) and self._by_hand:
            written = written_tensors(event.op, event.args, event.kwargs)
            self._see_by_hand(operands(event.args, event.kwargs), written)
        if self._bare_start is None and not self._is_training:
            self._see_bare(operands(event.args, event.kwargs))
        if self.is_between_steps and self._bare_start is None:
            self._received.see_op(event)

    def on_subclass_op(self, event: SubclassOp) -> None:
        if not self._see(event.tensors, is_a_cast=event.op is CAST) and self._by_hand:
            self._see_by_hand(event.tensors, ())
        self._see_bare(event.tensors)

    def on_node(self, event: NodeRan) -> None:
        """A compiled update ends by copying into its weights."""
        is_a_copy = event.node.target is torch.ops.aten.copy_.default
        if self._by_hand and is_a_copy and isinstance(event.value, torch.Tensor):
            self._see_by_hand((), [event.value])

    def _see_by_hand(self, read: Sequence[object], written: Sequence[torch.Tensor]) -> None:
        if not (self._by_hand and self.is_on_main_thread()):
            return
        if torch.is_grad_enabled():
            self._by_hand.see_forward(read)
        is_outside = self._awaits_an_update and self._pass_frame is None
        if is_outside and written and self._by_hand.is_written(written):
            self._updated_by_hand()

    @property
    def _awaits_an_update(self) -> bool:
        is_open = bool(self._steps and self._steps[-1].backwards and not self._steps[-1].is_done)
        return is_open and self._by_hand is not None and backward_number() == -1

    def _see_hand_update(self) -> None:
        """At the start of a forward: end the last step if it has thrown its gradients away."""
        if self._by_hand and self._awaits_an_update and self._by_hand.is_over(self._weights()):
            self._updated_by_hand()

    def _weights(self) -> Iterator[torch.Tensor]:
        for module in list(self.stream.sites.names):
            yield from module.parameters(recurse=False)

    def _updated_by_hand(self) -> None:
        assert self._by_hand is not None
        self.stream.emit(UpdatedByHand(self._by_hand.weights))
        self._stepped()

    def on_call(self, event: CallStarted) -> None:
        if self._see():
            self._mark_update(event.indices.stop)
        if any(call.kind == "recv" for call in event.collectives) and not self._is_training:
            self._received.add(comm_ops.input_tensors(event.arguments), event.indices[0])

    def on_region(self, event: RegionEntered) -> None:
        if not self._see() and self._by_hand:
            self._see_by_hand(event.inputs, ())
        has_weights = any(isinstance(each, nn.Parameter) for each in event.inputs)
        is_a_pass = has_weights and self._by_hand and backward_number() == -1
        if is_a_pass and outermost_forward() is None:
            self._see_a_call_of(event.call.region)
        if has_weights and torch.is_grad_enabled() and not self._is_training:
            batch = [each for each in event.inputs if not isinstance(each, nn.Parameter)]
            self._begin(len(self._calls), is_training=True, given=batch, is_compiled=True)

    def _see(self, args: Args = (), *, is_a_cast: bool = False) -> bool:
        """Return whether this is part of the open step's backward.

        A cast does not show whether a forward trains: autocast records that of a weight even under
        ``no_grad``.
        """
        if not self.is_on_main_thread():
            return False
        if (backward := backward_number()) != -1:
            return self._see_backward(backward)
        self._stepped_in_backward = False
        is_fresh = self._by_hand and self._awaits_an_update and self._by_hand.look(self._weights())
        if is_fresh and self._by_hand and not self._by_hand.has_optimizer:
            self.stream.emit(UpdateIsDue(self._by_hand.weights))
        is_sought = not self._is_training or self._by_hand
        if is_sought and (frame := self._running_forward()) is not None:
            if self._by_hand and frame is not self._pass_frame:
                self._pass_frame = frame
                self._see_hand_update()
                self._see_a_call_of(frames.variables_of(frame).get("self"))
            if not self._is_training:
                if self._forward is None or self._forward.frame is not frame:
                    self._see_forward(frame)
                elif torch.is_grad_enabled() and is_a_metrics_op(args):
                    return False
                if not is_a_cast:
                    self._begin_in(frame)
        elif self._forward:
            self._forget_an_ended_forward()
        return False

    def _begin_in(self, frame: FrameType) -> None:
        assert self._forward is not None
        if not torch.is_grad_enabled() or any(
            map(frames.FLAT_PARAMETER.runs, frames.torchs_callers())
        ):
            self._begin(self._forward.start, is_training=False)
            return
        variables = frames.variables_of(frame)
        self._trained.add(id(variables.get("self")))
        given = [variables.get(name) for name in ("args", "kwargs", "target")]
        is_compiled = is_called_by_compiled_code(frame)
        self._begin(self._forward.start, is_training=True, given=given, is_compiled=is_compiled)

    def _running_forward(self) -> FrameType | None:
        """Return the outermost forward. It is cheaper to find a known frame than to tell one."""
        if self._pass_frame is not None and frames.is_running(self._pass_frame):
            return self._pass_frame
        self._pass_frame = None  # It would keep the forward's tensors alive.
        return outermost_forward()

    def _see_a_call_of(self, part: object) -> None:
        """A model may be called layer by layer, so a pass ends only when a part comes again."""
        if id(part) in self._parts or not self._passes:
            self._parts.clear()
            self._start_pass(len(self._calls))
        self._parts.add(id(part))

    def _start_pass(self, start: int) -> None:
        if self.done:
            return
        if len(self._passes) == max(MAX_PASSES, self._limit) and not an_optimizer_exists():
            self.end = start
            self._stop()
        self._passes.append(Step(start))
        self.stream.emit(PassStarted())

    def _mark_update(self, place: int) -> None:
        for step in (*self._steps[-1:], *self._passes[-1:]):
            step.update = place

    def _see_bare(self, tensors: Sequence[torch.Tensor]) -> None:
        is_sought = self._bare_start is None and torch.is_grad_enabled() and not self._is_training
        if is_sought and any(tensor.requires_grad and tensor.is_leaf for tensor in tensors):
            self._bare_start = len(self._calls)

    def _see_backward(self, number: int) -> bool:
        if self._by_hand:
            self._pass_frame = None
            self._by_hand.see_backward()
        last = self._steps[-1] if self._steps else None
        is_between_steps = last is not None and last.is_done and last.has_modules
        if not (self._is_training or self._stepped_in_backward or is_between_steps):
            start = len(self._calls) if self._bare_start is None else self._bare_start
            self._begin(start, is_training=True, has_modules=False)
        step = self._steps[-1]
        if not self._passes and not self.done:
            self._start_pass(step.start)
        self._mark_update(len(self._calls))
        step.backwards += number > self._backward
        self._backward = max(self._backward, number)
        if step.backwards > MAX_BACKWARDS and not step.is_done:
            self._stop()
        return True

    def _begin(
        self,
        start: int,
        *,
        is_training: bool,
        has_modules: bool = True,
        given: object = (),
        is_compiled: bool = False,
    ) -> None:
        if self.is_between_steps:
            is_here = start == len(self._calls)
            self.before_start()
            start = len(self._calls) if is_here else start
            start = min(start, self._received.first(self._calls))
        if is_training and self.is_at_limit:
            self.end = start
            self._stop()
        self._is_training = is_training
        if is_training:
            self._forward = None
            # A trainer may have turned this off, and backward's lines come from it.
            if not torch.is_anomaly_enabled():
                torch.set_anomaly_enabled(True, False)
        if self.is_between_steps:
            self._steps.append(Step(start, has_modules=has_modules))
            if len(self._steps) == 1:
                self.stream.sites.forget_names()
            for hook in self.at_start:
                hook(len(self._steps))
            self.stream.emit(JobStepStarted(len(self._steps)))
        if is_training:
            forwards = self._steps[-1].forwards = self._untrained_forwards
            self._untrained_forwards, self._steps[-1].training = 0, start
            if self._captured is None:
                self.stream.emit(TrainingStarted(batch_in(given), forwards, is_compiled))
            else:
                self._captured += batch_in(given)

    def _stepped(self) -> None:
        """Note an optimizer's step.

        A step with no backward before it only makes the optimizer's state.
        """
        self.optimizer_calls += 1
        if self._steps and self._steps[-1].backwards:
            was_done, self._steps[-1].is_done = self._steps[-1].is_done, True
            self._stepped_in_backward = backward_number() != -1
            self._is_training, self._bare_start = False, None
            self._received = Received()
            if not was_done and self._captured is None:
                self.stream.emit(Updated(self.done))

    @contextmanager
    def capturing(self) -> Iterator[Callable[[], None]]:
        """Take the block's calls out of the schedule, as a CUDA graph does, and give a function
        that replays them.
        """
        first, optimizer_calls = len(self._calls), self.optimizer_calls
        outer = (self._steps, self._is_training, self._limit, self.at_start, self._passes)
        inner, calls = Step(first), list[Collective]()
        self._steps, self._is_training, self._limit = [inner], False, sys.maxsize
        self.at_start, self._passes = [], []
        self._captured = batch = list[torch.Tensor]()

        def replay() -> None:
            if has_a_pass:
                self._start_pass(len(self._calls))
            if is_step and not self._is_training:
                self._begin(len(self._calls), is_training=True, given=batch)
            if inner.update is not None:
                self._steps[-1].backwards += inner.backwards
                self._steps[-1].update = len(self._calls) + inner.update - first
            self.stream.emit(CaptureReplayed(capture, len(self._calls) - first))
            self._calls += calls
            if has_optimizer:
                self._stepped()

        self.stream.emit(capture := CaptureStarted())
        yield replay
        self._captured = None
        is_step = self._is_training or inner.backwards
        has_optimizer = self.optimizer_calls > optimizer_calls
        has_a_pass = bool(self._passes)
        self._steps, self._is_training, self._limit, self.at_start, self._passes = outer
        self.stream.emit(CallsTakenBack(first))
        calls += self._calls[first:]
        del self._calls[first:]
