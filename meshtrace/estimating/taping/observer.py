"""The tape: every kernel, allocation and wait of a rank, from which its step is estimated."""

import functools
import gc
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from meshtrace._torch import frames
from meshtrace._torch.comm_ops import input_tensors, output_tensors, tensors_in
from meshtrace._torch.dispatch import (
    OpOverload,
    disable_dynamo,
    fake_mode_is_on,
    in_backward,
    written_tensors,
)
from meshtrace._torch.modes import Args, Kwargs, operands
from meshtrace.capture import events
from meshtrace.capture.sites import Site
from meshtrace.estimating.taping import op_work
from meshtrace.estimating.taping.buffers import Buffer, Buffers
from meshtrace.estimating.taping.graph_plans import GraphPlan, plan_of
from meshtrace.estimating.taping.graph_runs import GraphRun
from meshtrace.estimating.taping.sizes import symbols_in
from meshtrace.estimating.taping.streams import Streams
from meshtrace.estimating.taping.tape import (
    Allocate,
    Boundary,
    Free,
    Kernel,
    Place,
    Start,
    Tape,
    TapeEntry,
    Wait,
    Work,
)
from meshtrace.ir.collective import Phase
from meshtrace.ir.cost import total_bytes
from meshtrace.ir.estimates import Use
from meshtrace.tracing.rank import Rank, RankObserver

#: Smaller work than this is on counters, and is left out.
_LEAST_BYTES = 64
#: A rank hardly collects garbage, for speed. A real one does, and frees the tensors in it.
_PYTHONS_THRESHOLDS = (700, 10, 10)
_SET_UP = Place("forward", None, None)


class Taping(RankObserver):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        #: A loop has a steady step among its own. A step that is declared is run again for that.
        self._has_loop = rank.plan.steps is not None
        self.wants_a_second_step = not self._has_loop
        self._has_gpus = rank.plan.machine.simulates_nccl
        self._entries: list[TapeEntry] = []
        self._streams = Streams(self._entries.append, has_gpus=self._has_gpus)
        self._buffers = Buffers(
            self._entries.append, self._streams.current, has_gpus=self._has_gpus
        )
        self._plans: dict[tuple[object, ...], GraphPlan | None] = {}
        #: One for each graph that is running. Only the outermost can have a plan.
        self._graphs: list[GraphRun | None] = []
        self._has_started = False
        self._updates = 0
        #: Where the open step's last optimizer has returned.
        self._step_end: int | None = None
        self._is_updated_by_hand = False
        #: Where each pass through the model starts, for a job that makes no update.
        self._passes: list[int] = []
        #: A program's tensors that gather gradients, its arguments among them.
        self._leaves: list[torch.Tensor] = []
        #: The calls of DDP's reducer, with their buckets. It waits for them in C++, before it
        #: copies a bucket back or else at the end of the backward.
        self._reducing: dict[int, Buffer | None] = {}
        self._unknown: dict[str, None] = {}
        self._shared = functools.cache(lambda value: value)

    @contextmanager
    def installed(self) -> Iterator[None]:
        gc.set_threshold(*_PYTHONS_THRESHOLDS)
        with (
            self._streams.following(),
            register_optimizer_step_pre_hook(disable_dynamo(lambda *a: self._before_update(*a))),
            register_optimizer_step_post_hook(disable_dynamo(lambda *a: self._after_update(*a))),
        ):
            yield

    def around_script(self) -> AbstractContextManager[object]:
        return self._buffers.following_resizes()

    def _place(self, site: Site | None = None) -> Place:
        site = site or self.stream.site()
        phase: Phase = "backward" if in_backward() else "update" if self._updates else "forward"
        place: Place = self._shared(Place(phase, site.module, site.source))
        return place

    @property
    def _run(self) -> GraphRun | None:
        return self._graphs[0] if self._graphs else None

    def _write_call(self, entry: TapeEntry) -> None:
        node = self.stream.under_way.node
        entries = self._run.entries[node.node.name if node else ""] if self._run else self._entries
        entries.append(entry)

    def _end_backward(self) -> None:
        if self._reducing and not in_backward():
            self._wait_for_buckets(list(self._reducing.values()))

    def _wait_for_buckets(self, buckets: list[Buffer | None]) -> None:
        for number in [number for number, each in self._reducing.items() if each in buckets]:
            self._entries.append(Wait(self._streams.current(), number))
            del self._reducing[number]

    def on_op(self, event: events.OpRan) -> None:
        self._see(event.op, event.args, event.kwargs, event.result)

    def on_higher_order(self, event: events.HigherOrderRan) -> None:
        self._see(event.op, event.tensors, {}, event.result)

    def _see(self, op: op_work.Op, args: Args, kwargs: Kwargs, result: object) -> None:
        if self._run or fake_mode_is_on():
            return
        self._end_backward()
        here, buffers = functools.cache(self._place), self._buffers
        given = [(each, buffers.see(each, here)) for each in operands(args, kwargs)]
        for tensor in tensors_in(result):
            if isinstance(op, OpOverload) and op.is_view and given and given[0][1]:
                buffers.bind(tensor, given[0][1])
                continue
            buffer = buffers.see(tensor, here, op_work.least_result(op, args))
            if buffer and self._updates and buffer.allocation.place.phase == "update":
                buffer.allocation.use = "optimizer"
        for tensor in written_tensors(op, args, kwargs) if isinstance(op, OpOverload) else ():
            if (storage := buffers.storage_of(tensor)) is not None:
                buffers.resized(storage)
        is_on_the_host = not any(buffer for _, buffer in given) and not any(
            map(buffers.find, tensors_in(result))
        )
        if not self._has_started or is_on_the_host or op_work.runs_no_kernel(op):
            return
        if self._reducing and frames.is_called_by_autograd():
            self._wait_for_buckets([buffer for _, buffer in given if buffer])
        if op_work.name_of(op).endswith("chunk_cat"):  # FSDP packs whole gradients with it.
            self._label(args[0], "gradients")
        if (work := op_work.work_of(op, args, kwargs, result)).bytes > _LEAST_BYTES:
            if op_work.is_uncounted(op, work):
                self._unknown[str(op)] = None
            self._entries.append(self._shared(Kernel(self._streams.current(), work, here())))

    def on_call(self, event: events.CallStarted) -> None:
        self._end_backward()
        stream = self._streams.current()
        for number, call in zip(event.indices, event.collectives, strict=True):
            self._write_call(Start(stream, number, call))
            if call.wait is not None:
                self._write_call(Wait(stream, number))
            elif call.cause and call.cause.by == "DDP" and in_backward():
                buckets = map(self._buffers.find, input_tensors(event.arguments))
                self._reducing[number] = next(buckets, None)

    def on_return(self, event: events.CallReturned) -> None:
        if self._run:
            return
        call = event.call
        tensors = [*tensors_in(event.result), *output_tensors(call.arguments)]
        if call.op.namespace == "c10d":
            tensors += input_tensors(call.arguments)
        for tensor in tensors:
            buffer = self._buffers.see(tensor, lambda: self._place(call.site))
            if buffer and buffer.allocation.use == "activations":
                buffer.allocation.use = "communication"
        for each in () if self._has_gpus else call.collectives:
            # gloo works on a copy of the whole.
            whole = {"all_gather": each.outputs, "reduce_scatter": each.inputs}.get(each.kind, ())
            if size := total_bytes(whole):
                self._buffers.borrow(size, self._place(call.site), "communication")

    def on_wait(self, event: events.Waited) -> None:
        self._write_call(Wait(self._streams.current(), event.index))

    def on_graph_entered(self, event: events.GraphEntered) -> None:
        symbols = symbols_in(event.graph, event.inputs)
        if (key := (event.graph, *symbols.values())) not in self._plans:
            fuses = self._has_gpus or event.is_from_inductor
            self._plans[key] = plan = plan_of(event.graph, symbols, fuses=fuses)
            for stage in plan.stages if plan else ():
                if stage.work and op_work.is_uncounted(stage.node.target, stage.work):
                    self._unknown[str(stage.node.target)] = None
        if self._run or (plan := self._plans[key]) is None:
            self._graphs.append(None)
            return
        run = GraphRun(
            plan,
            event.inputs,
            self._buffers,
            place_of=lambda node, site_of=event.site_of: self._place(site_of(node)),  # type: ignore[misc]
            here=self._place,
        )
        self._graphs.append(run)

    def on_graph_left(self, event: events.GraphLeft) -> None:
        if (run := self._graphs.pop()) and event.outputs is not None:
            run.write(event.outputs, self._entries.append, self._streams.current())

    def _label(self, tensors: Iterable[object], use: Use, module: str | None = None) -> None:
        for tensor in (each for each in tensors if isinstance(each, torch.Tensor)):
            if buffer := self._buffers.see(tensor, lambda: _SET_UP):
                buffer.allocation.use = use
                if module is not None:
                    buffer.allocation.place = self._shared(Place("forward", module, None))

    def _label_modules(self) -> None:
        for module, name in list(self.stream.sites.names.items()):
            weights = list(module.parameters(recurse=False))
            self._label((*weights, *module.buffers(recurse=False)), "weights", name)
            self._label((each.grad for each in weights if each.is_leaf), "gradients", name)

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if not self.is_listening:
            return
        self._end_backward()
        self._updates += 1
        if self._has_started:  # An optimizer that works on the host leaves no other mark.
            self._entries.append(Kernel(self._streams.current(), Work(0), self._place()))
        self._label_weights(each for group in optimizer.param_groups for each in group["params"])
        self._label_modules()

    def _label_weights(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            self._label([weight], "weights")
            self._label([weight.grad if weight.is_leaf else None], "gradients")

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if not self.is_listening:
            return
        self._updates -= 1
        for weight, state in optimizer.state.items():
            owner = self._buffers.find(weight) if torch.is_tensor(weight) else None
            self._label(
                tensors_in(state), "optimizer", owner.allocation.place.module if owner else None
            )
        if self._has_loop and self._has_started:
            self._step_end = len(self._entries)

    def on_hand_update(self, event: events.UpdatedByHand) -> None:
        self._label_weights(event.weights)
        self._is_updated_by_hand = True

    def on_pass(self, event: events.PassStarted) -> None:
        self._passes.append(len(self._entries))

    def on_job_step(self, event: events.JobStepStarted) -> None:
        self._close_job_step()
        self._start()

    def _close_job_step(self) -> None:
        """Mark the end of the last step.

        A step is measured from one update to the next, so that it holds the whole loop.
        """
        if self._is_updated_by_hand:
            self._step_end, self._is_updated_by_hand = len(self._entries), False
        if self._step_end is not None:
            self._entries.insert(self._step_end, Boundary())
            self._step_end = None

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self._entries.append(Boundary())

    def on_declared(self, event: events.StepDeclared) -> None:
        """A builder is not watched, so the tape starts with the tensors that its step holds."""
        for tensor in event.step.tensors().values():
            self._buffers.see(tensor, lambda: _SET_UP)
            self._leaves += [tensor] * (tensor.requires_grad and tensor.is_leaf)
        self._start()

    def finish(self) -> None:
        self._end_backward()
        self._label_weights(self.stream.sites.parameters.values())
        self._label_modules()
        self._label((each.grad for each in self._leaves), "gradients")
        if not self._has_loop:
            self._entries.append(Boundary())

    def report(self) -> Tape | None:
        """Return the tape, or None if no step was finished."""
        self._close_job_step()
        if self.rank.steps.passes and self._has_started:
            later = [*self._passes[1:], len(self._entries)]
            for end in reversed(later[: self.rank.plan.steps]):
                self._entries.insert(end, Boundary())
        ends = [index for index, entry in enumerate(self._entries) if type(entry) is Boundary]
        if len(ends) < 2:
            return None
        set_up, steps = self._entries[: ends[0]], self._entries[ends[0] : ends[-1] + 1]
        gone = {each.buffer for each in set_up if type(each) is Free}
        calls = self.rank.calls()  # They have their phases and the names of their groups by now.
        entries = [
            Start(entry.stream, entry.number, calls[entry.number])
            if isinstance(entry, Start) and entry.number < len(calls)
            else entry
            for entry in (*set_up, *steps)
            if not (isinstance(entry, Allocate | Free) and entry.buffer in gone)
        ]
        options = (os.environ.get(f"PYTORCH{part}_ALLOC_CONF") for part in ("_CUDA", ""))
        return Tape(
            entries=entries,
            has_gpus=self._has_gpus,
            expandable_segments=bool(
                re.search(r"expandable_segments\s*:\s*True", next(filter(None, options), ""))
            ),
            unknown_ops=tuple(self._unknown),
        )
