"""The tape: every kernel, allocation and wait of a rank, from which its run is estimated."""

import functools
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from weakref import WeakKeyDictionary

import msgspec
import torch
from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from meshtrace._torch import cuda, frames
from meshtrace._torch.comm_ops import tensors_in
from meshtrace._torch.dispatch import (
    PIN_MEMORY,
    OpOverload,
    disable_dynamo,
    fake_mode_is_on,
    has_saved_tensor_hooks,
    in_backward,
    local_part,
    written_tensors,
)
from meshtrace._torch.modes import Args, Kwargs, operands
from meshtrace._torch.optimizers import weights_of
from meshtrace.capture import events
from meshtrace.estimating.taping import host_costs, op_work
from meshtrace.estimating.taping.boundaries import Boundaries
from meshtrace.estimating.taping.buffers import Buffer, Buffers
from meshtrace.estimating.taping.calls import Calls
from meshtrace.estimating.taping.graph_plans import GraphPlan, plan_of
from meshtrace.estimating.taping.graph_runs import GraphRun
from meshtrace.estimating.taping.jumps import Jumps
from meshtrace.estimating.taping.labels import BEFORE_THE_STEP, Labels
from meshtrace.estimating.taping.launches import Launches
from meshtrace.estimating.taping.lent_gradients import LentGradients
from meshtrace.estimating.taping.places import Places
from meshtrace.estimating.taping.sizes import concrete, symbols_in
from meshtrace.estimating.taping.streams import Streams
from meshtrace.estimating.taping.tape import (
    HOST,
    Kernel,
    MemoryEntry,
    Moment,
    Place,
    Start,
    Tape,
    TapeEntry,
    Wait,
    Work,
)
from meshtrace.estimating.taping.writer import Writer
from meshtrace.machine.gpu.graphs import CUDAGraph
from meshtrace.machine.specs import PYTHONS_THRESHOLDS
from meshtrace.tracing.rank import Rank, RankObserver


class Taping(RankObserver):
    goes_on = wants_a_second_step = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        #: A loop has a steady step among its own. A step that is declared is run again for that.
        self._has_loop = rank.plan.steps is not None
        self._has_gpus = has_gpus = rank.plan.machine.simulates_nccl
        self._places = Places(rank)
        self._writer = writer = Writer(self._places.moment_of)
        self._streams = Streams(writer, has_gpus=has_gpus)
        self._buffers = Buffers(writer.write, self._streams.current, has_gpus=has_gpus)
        self._labels, self._lent = Labels(self._buffers), LentGradients(self._buffers)
        self._launches = Launches(rank, writer, self._streams, self._buffers)
        self._calls = Calls(writer, self._streams, self._buffers, self._places, has_gpus=has_gpus)
        self._boundaries, self._jumps = Boundaries(writer), Jumps()
        self._plans: dict[tuple[object, ...], GraphPlan | None] = {}
        #: One for each graph that is running. Only the outermost can have a plan.
        self._graphs: list[GraphRun | None] = []
        self._captures: dict[events.CaptureStarted, list[TapeEntry]] = {}
        self._was_timed = False
        #: A program's tensors that gather gradients, its arguments among them.
        self._leaves: list[torch.Tensor] = []
        self._saves: set[int] = set()
        self._updates_of = WeakKeyDictionary[Optimizer, int]()
        #: The size of the step's first batch, and how many backwards had run before that step.
        self._batch: tuple[int | None, int] = (None, 0)
        #: The tape of the traced steps, once it has been reported, and its length.
        self._traced: tuple[Tape, int] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        gc.set_threshold(*PYTHONS_THRESHOLDS)  # A real rank frees the tensors in its garbage.
        with (
            self._streams.following(),
            register_optimizer_step_pre_hook(disable_dynamo(lambda *a: self._before_update(*a))),
            register_optimizer_step_post_hook(disable_dynamo(lambda *a: self._after_update(*a))),
        ):
            yield

    def around_script(self) -> AbstractContextManager[object]:
        return self._buffers.following_resizes()

    @property
    def _run(self) -> GraphRun | None:
        return self._graphs[0] if self._graphs else None

    def _write_call(self, entry: TapeEntry) -> None:
        if self._run:
            node = self.stream.under_way.node
            self._run.entries[node.node.name if node else ""].append(entry)
        else:
            self._writer.write(entry)

    def on_op(self, event: events.OpRan) -> None:
        self._see(event.op, event.args, event.kwargs, event.result)

    def on_higher_order(self, event: events.HigherOrderRan) -> None:
        self._see(event.op, event.tensors, {}, event.result)

    def on_subclass_op(self, event: events.SubclassOp) -> None:
        self._writer.launch += 0 if self._run else host_costs.SUBCLASS_OP

    def _see(self, op: op_work.Op, args: Args, kwargs: Kwargs, result: object) -> None:
        if self._run or fake_mode_is_on():
            return
        self._calls.end_backward()
        self._lent.look()
        here, tensors = functools.cache(self._places.here), operands(args, kwargs)
        given = [each for tensor in tensors if (each := self._buffers.see(tensor, here))]
        self._writer.launch += host_costs.HOOKS if has_saved_tensor_hooks() else 0
        if isinstance(op, OpOverload) and op.is_view:
            for tensor in tensors_in(result) if given else ():
                self._buffers.bind(tensor, given[0])
            self._writer.launch += host_costs.VIEW
            return
        # A backward formula takes such an op's in-place form, unless a mode like ours is on.
        is_in_place = op_work.writes_by_index(op) and frames.is_called_by_autograd()
        if given and is_in_place:
            self._buffers.bind(tensors_in(result)[0], given[0])
        written = self._see_results(op, args, kwargs, result, here)
        if not self._writer.is_timed:
            return
        if self._calls.reducing and frames.is_called_by_autograd():
            self._calls.wait_for_buckets(given)
        if op_work.name_of(op).endswith("chunk_cat"):  # FSDP packs whole gradients with it.
            self._labels.label(args[0], "gradients")
        elif op_work.kind_of(op) == "copy" and not (in_backward() or here().module):
            self._labels.see_copy([each for each in given if each not in written], written)
        self._launches.see_op(op, args, kwargs, result, here, is_in_place=is_in_place)

    def _see_results(
        self, op: op_work.Op, args: Args, kwargs: Kwargs, result: object, here: Callable[[], Place]
    ) -> list[Buffer]:
        """Allocate what an op has made, and return all buffers that it has written."""
        buffers, written = self._buffers, []
        for tensor in tensors_in(result):
            least = op_work.least_result(op, args)
            if op is PIN_MEMORY or kwargs.get("pin_memory"):  # Its allocator has powers of two.
                least = 1 << (concrete(tensor.nbytes) - 1).bit_length()
            if buffer := buffers.see_made(tensor, here, least):
                written.append(buffer)
                if self._places.updates and buffer.allocation.place.phase == "update":
                    buffer.allocation.use = "optimizer"
        for tensor in written_tensors(op, args, kwargs) if isinstance(op, OpOverload) else ():
            if (storage := buffers.storage_of(tensor)) is not None:
                buffers.resized(storage)
                written += filter(None, [buffers.find(tensor)])
        return written

    def on_call(self, event: events.CallStarted) -> None:
        self._calls.see_start(event, self._write_call)

    def on_return(self, event: events.CallReturned) -> None:
        if not self._run:
            self._calls.see_return(event)

    def on_wait(self, event: events.Waited) -> None:
        self._write_call(Wait(self._streams.current(), event.index))

    def on_graph_entered(self, event: events.GraphEntered) -> None:
        self._lent.look()
        symbols = symbols_in(event.graph, event.inputs)
        if (key := (event.graph, *symbols.values())) not in self._plans:
            fuses = self._has_gpus or event.is_from_inductor
            self._plans[key] = plan = plan_of(event.graph, symbols, fuses=fuses)
            for stage in plan.stages if plan else ():
                if stage.work and op_work.is_uncounted(stage.node.target, stage.work):
                    self._launches.unknown[str(stage.node.target)] = None
        if self._run or (plan := self._plans[key]) is None:
            self._graphs.append(None)
            return
        run = GraphRun(
            plan,
            event.inputs,
            self._buffers,
            place_of=lambda node, site_of=event.site_of: self._places.here(site_of(node), node),  # type: ignore[misc]
            here=self._places.here,
        )
        self._graphs.append(run)

    def on_graph_left(self, event: events.GraphLeft) -> None:
        if (run := self._graphs.pop()) and event.outputs is not None:
            run.write(event.outputs, self._writer, self._launches.launch)

    def on_capture(self, event: events.CaptureStarted) -> None:
        self._buffers.pool = HOST - 1 - CUDAGraph.pool_in_use[1]
        self._writer.captured = self._captures[event] = []
        self._was_timed, self._writer.is_timed = self._writer.is_timed, True

    def on_captured(self, event: events.CallsTakenBack) -> None:
        self._calls.end_backward()
        self._buffers.pool = self._writer.captured = None
        self._writer.is_timed, self._writer.launch = self._was_timed, 0.0

    def on_capture_replayed(self, event: events.CaptureReplayed) -> None:
        self._writer.replay(self._captures[event.capture], event.shift)

    def _before_update(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        if not self.is_listening:
            return
        self._calls.end_backward()
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        self._places.begin_update(has_closure=has_closure)
        if not self._traced:
            # An optimizer whose tensors are tiny leaves no other mark.
            self._writer.write(Kernel(self._streams.current(), Work(0), self._places.here()))
        if self._is_to_be_labelled(optimizer):
            self._labels.label_weights(weights_of(optimizer))
            self._labels.label_modules(self.stream.sites.names)

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if not self.is_listening:
            return
        self._places.end_update()
        if self._is_to_be_labelled(optimizer):
            self._updates_of[optimizer] = self._updates_of.get(optimizer, 0) + 1
            self._labels.label_state(optimizer)
        if not self._traced and self._has_loop and self._writer.captured is None:
            self._boundaries.see_update()

    def _is_to_be_labelled(self, optimizer: Optimizer) -> bool:
        """A later stage's optimizer is watched for as many steps as the first one was."""
        return not self._traced or self._updates_of.get(optimizer, 0) < (self.rank.plan.steps or 1)

    def on_update(self, event: events.Updated) -> None:
        if not self._places.updates:
            self._boundaries.see_update()
        if self._traced:
            self._writer.thin_out()
            if self._jumps.is_one(self._writer.level):
                self.stream.emit(events.MemoryJumped())

    def on_hand_update(self, event: events.UpdatedByHand) -> None:
        self._labels.label_weights(event.weights)
        self._boundaries.see_hand_update()

    def on_pass(self, event: events.PassStarted) -> None:
        self._boundaries.see_pass()

    def on_job_step(self, event: events.JobStepStarted) -> None:
        self._labels.forget_copies()
        if not self._traced and self._writer.captured is None:
            if not self._writer.is_timed:
                self._buffers.end_set_up()
            self._boundaries.start_step()

    def on_training(self, event: events.TrainingStarted) -> None:
        self._batch = (_size_of(event.batch), self.rank.steps.backwards)
        if not event.forwards_before:
            self._writer.see_training(self.rank.steps.current)

    def on_lent(self, event: events.BackwardReplayed) -> None:
        self._lent.lend(event.lent)

    def on_save(self, event: events.TensorSaved) -> None:
        if event.is_for_a_file:
            self._saves.add(self.rank.steps.done)

    def on_declared(self, event: events.StepDeclared) -> None:
        """A builder is not watched, so the tape starts with the tensors that its step holds."""
        for tensor in event.step.tensors().values():
            self._buffers.see(tensor, lambda: BEFORE_THE_STEP)
            self._leaves += [tensor] * (tensor.requires_grad and tensor.is_leaf)
        given = operands(event.step.args, event.step.kwargs)
        self._batch = (
            _size_of([each for each in given if type(each) is not nn.Parameter]),
            0,
        )
        self._buffers.end_set_up()
        self._boundaries.start_step()

    def finish(self) -> None:
        self._calls.end_backward()
        self._labels.label_weights(self.stream.sites.parameters.values())
        self._labels.label_modules(self.stream.sites.names)
        self._labels.label((each.grad for each in self._leaves), "gradients")
        if not self._has_loop:
            self._boundaries.end_step()

    def report(self) -> Tape | None:
        """Return the tape, or None if no step was finished. A rank that goes on reports twice."""
        if not (traced := self._traced or self._traced_steps()):
            return None
        self._traced, self._writer.is_timed = traced, False
        rank, (tape, length) = self.rank, traced
        rest = [each for each in self._writer.entries[length:] if isinstance(each, MemoryEntry)]
        last = None if rank.was_stopped else rank.steps_followed
        return msgspec.structs.replace(
            tape, rest=rest, saves=frozenset(self._saves), last_step=last
        )

    def _traced_steps(self) -> tuple[Tape, int] | None:
        plan, steps = self.rank.plan, self.rank.steps
        length = self._boundaries.finish(plan.steps if steps.passes else None)
        if not length:
            return None
        calls = self.rank.calls()  # They have their phases and the names of their groups by now.

        def final(entry: TapeEntry) -> TapeEntry:
            if type(entry) is Start and entry.number < len(calls):
                return msgspec.structs.replace(entry, call=calls[entry.number])
            is_a_pass = type(entry) is Moment and steps.passes and entry.what == "evaluation"
            return Moment("step", 1) if is_a_pass else entry

        size, backwards = self._batch
        is_pipelined = any(call.cause and call.cause.by == "pipelining" for call in calls)
        batches = max(steps.backwards - backwards, 1) if self._has_loop and not is_pipelined else 1
        options = (os.environ.get(f"PYTORCH{part}_ALLOC_CONF") for part in ("_CUDA", ""))
        tape = Tape(
            entries=list(map(final, self._writer.entries[:length])),
            samples=size and size * batches,
            has_gpus=self._has_gpus,
            ranks_per_host=plan.launch.ranks_per_node if self._has_loop else None,
            allocator_options=f"{next(filter(None, options), '')},{cuda.allocator_settings()}",
            has_nvls=os.environ.get("NCCL_NVLS_ENABLE") != "0",
            unknown_ops=tuple(self._launches.unknown),
        )
        self._writer.thin_out()
        return tape, length


def _size_of(batch: Sequence[torch.Tensor]) -> int | None:
    return next((concrete(local_part(each).size(0)) for each in batch if each.dim()), None)
