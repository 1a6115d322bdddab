"""The main function of every rank. This is the only place where watching and standing in meet.

A plan's script gets the ``Rank``, and calls it in this order::

    with rank.watched():
        with rank.building(): ...     # only a script that marks its own step
        with rank.recording(): ...
        with rank.repeating(): ...    # only if rank.wants_a_second_step
"""

import _thread
import dataclasses
import gc
import multiprocessing
import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NoReturn

import numpy
import torch
from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch import frames
from meshtrace._torch.duplicate_tracebacks import without_duplicate_tracebacks
from meshtrace._torch.version import format_version, torch_version
from meshtrace.capture.capturing import Capture
from meshtrace.capture.groups import DeclaredGroups, DetectedGroups
from meshtrace.capture.steps import Steps
from meshtrace.capture.stream import Observer, Stream
from meshtrace.ir import Collective
from meshtrace.ir.journal import Journal
from meshtrace.ir.notation import format_line
from meshtrace.machine.compiler.backends import Compiler
from meshtrace.machine.files.views import ChangeFeed
from meshtrace.machine.gpu.device import plug_in
from meshtrace.machine.network.combining import Contributors
from meshtrace.machine.network.gloo import Rendezvous
from meshtrace.machine.network.groups import Place
from meshtrace.machine.network.mailbox import Mailbox
from meshtrace.machine.network.payloads import Absence, Payload
from meshtrace.machine.stand_ins import AmongGlooPeers, AmongSimulatedPeers, StandIns
from meshtrace.machine.tensors import marks
from meshtrace.machine.threads import HelperThreads
from meshtrace.tracing.later.leaving import Exit
from meshtrace.tracing.later.steps import LaterSteps
from meshtrace.tracing.plans import RankSpec
from meshtrace.tracing.processes.process import Process
from meshtrace.tracing.processes.protocol import Done, JournalLine, Paused, SoFar
from meshtrace.tracing.results import Hints, RankResult
from meshtrace.tracing.saves import Saves
from meshtrace.tracing.weight_limit import limited_weights

#: It is far from any seed that a script would choose.
_FIRST_SEED = 0x5EED_0000


class RankObserver(Observer):
    """An observer that needs more of the rank than its events, or that reports to a check."""

    #: Whether it wants two steps where others get one, so that the optimizer has its state.
    wants_a_second_step = False

    def __init__(self, rank: "Rank") -> None:
        super().__init__(rank.stream)
        self.rank = rank

    def around_script(self) -> AbstractContextManager[object]:
        """Return hooks that lie on top of the machine's stand-ins while the script runs."""
        return nullcontext()

    def around_steps(self) -> AbstractContextManager[object]:
        """Return hooks that lie on top of all others while the rank is recording."""
        return nullcontext()

    def report(self) -> object:
        """Return what the caller is to get, or None. It is called once the rank has ended."""
        return None


class Rank:
    def __init__(self, spec: RankSpec, process: Process) -> None:
        self.spec, self.plan, self.number, self.process = spec, spec.plan, spec.rank, process
        self.hints = Hints()
        #: How the script has ended. ``RankResult`` explains the first two.
        self.finished, self.was_stopped, self.lacked_a_peer = True, False, False
        self.has_raised = False
        self._result: RankResult | None = None
        self._later: LaterSteps | None = None
        self._ending = threading.Lock()
        #: The peers that it keeps in step with.
        self._alongside = spec.contributors
        self._enter_launch()
        if (machine := self.plan.machine).has_gpus:
            gpus, seed = self.plan.launch.gpus, _FIRST_SEED + self.number
            process.has_gpus = True
            plug_in(machine, gpus, lambda: self.steps.capturing(), seed)
        self.stand_ins = self._meet_peers()

    def run(self) -> None:
        with self.stand_ins.process_groups(), without_duplicate_tracebacks():
            try:
                value = self.plan.script(self)
            except BaseException as error:
                self.process.send(self.hints)
                if self._is_later and self._later:
                    self._later.see_failure(error)
                    self.finished, self.has_raised = False, True
                    self._on_another_thread(self._collect)
                    self.process.send(self._result)
                raise
            self.process.finish(Done(RankResult(value=value)))

    def _enter_launch(self) -> None:
        """Take this rank's variables and arguments, and a seed of its own as a real process has."""
        for seed in (random.seed, numpy.random.seed, torch.default_generator.manual_seed):
            seed(_FIRST_SEED + self.number)
        if multiprocessing.get_start_method(allow_none=True) == "fork":
            multiprocessing.set_start_method(None, force=True)  # The server's use has fixed it.
        os.environ.update(self.plan.launch.start_of(self.number).variables)

    def _meet_peers(self) -> StandIns:
        process, machine = self.process, self.plan.machine
        # A compile makes little garbage for its many objects, but garbage can hold real weights.
        gc.set_threshold(200_000 if machine.has_data else 2_000_000, 20, 20)
        place = Place(self.number, self.plan.launch.world_size)
        if machine.peers == "gloo":
            return AmongGlooPeers(machine, place, Rendezvous(self.spec.store, self.spec.timeout))
        assert process.fence is not None
        mailbox = Mailbox(process.send, process.receive, ChangeFeed(process.fence.view))
        return AmongSimulatedPeers(
            machine,
            mailbox,
            place,
            Contributors(self.spec.contributors, self.spec.kinds),
            self._give_up,
        )

    @contextmanager
    def watched(self, mesh: DeviceMesh | None = None) -> Iterator[None]:
        """Run the block on the plan's machine, under its observers, and then send the result.

        Without a ``mesh``, groups are named after the meshes that the block makes.
        """
        plan, machine = self.plan, self.plan.machine
        self._make_observers(mesh)
        with ExitStack() as stack:
            # Capture comes first, so that in a new thread its mode lies on top of the stand-ins'.
            stack.enter_context(self.capture.installed(threads=not machine.compiles_for_real))
            stack.enter_context(self.stand_ins.installed())
            stack.enter_context(self.compiler.installed())
            if self.spec.room is not None:
                stack.enter_context(limited_weights(self.spec.room, plan))
            for observer in self._observers:
                stack.enter_context(observer.around_script())
            yield
            self._end()

    def _make_observers(self, mesh: DeviceMesh | None) -> None:
        plan, machine, process = self.plan, self.plan.machine, self.process
        on_gloo = machine.peers == "gloo"
        # A gloo rank may never return, so its journal goes out as it grows. The supervisor then
        # compares calls that were written at different times, whose groups must keep their names.
        journal = Journal((lambda line: process.send(JournalLine(line))) if on_gloo else None)
        groups = (
            DetectedGroups(self.number, plan.launch.world_size, names_early=not on_gloo)
            if mesh is None
            else DeclaredGroups(mesh)
        )
        self.stream = Stream(
            groups,
            journal,
            None if mesh is None else plan.source,
            has_weights=machine.has_data,
            has_real_peers=on_gloo,
            fake_backend="nccl" if machine.simulates_nccl else "gloo",
        )
        self.stream.is_made_up = lambda tensor: not machine.has_data and marks.origin_of([tensor])
        is_first = self.number == min(self.spec.contributors, default=self.number)
        self.compiler = Compiler(
            self.stream, machine, self.stand_ins.prune, say=process.say, is_first_rank=is_first
        )
        self._raced: set[str | None] = set()
        self.helpers = HelperThreads(lambda: len(journal.collectives), self._report_race)
        self.stream.take_turn = self.helpers.take_turn
        if isinstance(self.stand_ins, AmongSimulatedPeers):
            self.stand_ins.mailbox.holds_up_the_rank = self.helpers.holds_up_the_rank
        self.steps = Steps(self.stream)
        self.steps.before_start = self.helpers.catch_up
        self.capture = Capture(self.stream, self.steps)
        if isinstance(peers := self.stand_ins, AmongSimulatedPeers) and plan.steps:
            peers.values.files = Saves(self.stream)
            self._later = LaterSteps(
                self.capture,
                self.steps,
                peers,
                will_go_on=plan.until > plan.steps,
                replays=self.spec.replays,
                stop=self.stop,
            )
            self.capture.add(self._later)
        self._observers: list[RankObserver] = []
        for each in plan.observers:
            if issubclass(each.resolve(), RankObserver):
                self._observers.append(self.capture.add(each(self)))
            else:
                self.capture.add(each(self.stream))

    def building(self) -> AbstractContextManager[None]:
        """Mark the block that makes the model, which is no part of the trace."""
        self.process.say("building")
        return self.capture.building()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the block's calls as the trace.

        With ``plan.steps``, it is stopped after that many.
        """
        with ExitStack() as stack:
            if self.plan.steps is not None:
                self.steps.at_start.insert(0, self._start_step)
                stack.enter_context(self.steps.counting(self.plan.steps, self._stop_after_steps))
            stack.enter_context(self.capture.step())
            for observer in self._observers:
                stack.enter_context(observer.around_steps())
            stack.enter_context(self.helpers.watching())
            yield
            self.helpers.catch_up()

    def _report_race(self, index: int, line: str | None) -> None:
        call = self.stream.notes.journal.collectives[index]
        if (source := call.source) in self._raced:
            return
        self._raced.add(source)
        at = f" at {format_line(call)}" if source else ""
        message = (
            f"a helper thread's {call.kind}{at} shares its group with another thread's call, so "
            f"ranks may make them in different orders\n  The main thread is at {line}.\n"
            "  Give the thread a group of its own, or wait for it first."
        )
        self.stream.report("rank-mismatch", message, source or line, call.module)

    @property
    def wants_a_second_step(self) -> bool:
        return any(observer.wants_a_second_step for observer in self._observers)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Mark a second run of the step, which only the observers that want it see."""
        staying = [each for each in self._observers if each.wants_a_second_step]
        self._observers = [each for each in self._observers if each not in staying]
        self._on_another_thread(self._collect)
        self._observers = staying
        self.capture.keep_only(staying)
        with self.recording():
            yield

    def watch_only_with(self, *observers: Observer) -> None:
        """In a fork: stop all other observers, but for those that steer the rank."""
        self.capture.keep_only([self.steps, *filter(None, [self._later]), *observers])
        self._observers = [each for each in self._observers if each in observers]
        self.stream.wants_subclass_results = False

    def calls(self) -> tuple[Collective, ...]:
        """Return the calls so far, with their steps and the names that their groups have by now."""
        groups, calls = self.stream.groups, self.stream.notes.journal.collectives
        groups.mesh()
        return tuple(map(groups.renamed, self.steps.labelled(calls[: self.steps.end])))

    def _start_step(self, step: int) -> None:
        """Wait until the peers have begun the step before, so that the rank sees their earlier
        files.
        """
        if not self._is_later:  # There, steps are too many and too quick.
            self.process.say(f"in step {step}")
        if isinstance(self.stand_ins, AmongSimulatedPeers):
            self.stand_ins.values.has_trained = step > 1
            mailbox, own = self.stand_ins.mailbox, (("step", step), Payload("step"))
            if 1 < step <= (self.plan.steps or 0) or self._is_later:
                others = tuple(rank for rank in self._alongside if rank != self.number)
                mailbox.collect(("step", step - 1), others, needs_payloads=False, posting=own)
            else:
                mailbox.post(*own)

    @property
    def has_made_up_order(self) -> bool:
        peers = self.stand_ins
        return isinstance(peers, AmongSimulatedPeers) and peers.values.has_made_up_order

    @property
    def steps_followed(self) -> int:
        """How many updates it has made, without those that only leaving the loop has taken."""
        return self.exit.step if self.exit else self.steps.done

    @property
    def exit(self) -> Exit | None:
        """How its loop has been cut short, if it has."""
        return self._later.exit if self._later else None

    @property
    def last_step(self) -> int | None:
        """The step after which it is to leave its loop, once it is past the traced ones."""
        peers = self.stand_ins
        return peers.mailbox.last_step if isinstance(peers, AmongSimulatedPeers) else None

    @property
    def _is_later(self) -> bool:
        return self._later is not None and self.stream.is_later

    def _stop_after_steps(self) -> None:
        """End the traced steps.

        On gloo the rank then goes on in silence, since a peer may still need its next call.
        """
        if self._later and self._is_later:
            self._later.give_up("the script has stopped making updates")
        if not self.process.has_finished:
            self.was_stopped = True
            self._pause_or_end()

    def _give_up(self, absence: Absence) -> None:
        """End a rank whose peer will not answer. If the peer has only run its steps, pause it."""
        self.lacked_a_peer, calls = True, self.stream.notes.journal.collectives
        is_joining = any(map(frames.JOIN.runs, frames.outwards()))
        if (
            absence == "stopped"
            and not self._is_later
            and (is_joining or (self.steps.is_at_limit and calls[-1].kind == "recv"))
        ):
            self.steps.end, self.was_stopped = len(calls) - 1, True
            self._pause_or_end(is_joining=is_joining)
        else:
            self.stop()

    def stop(self) -> NoReturn:
        """End a rank among simulated peers, before its script has ended."""
        self.finished = False
        self._end()
        raise AssertionError("a rank among simulated peers does not go on")

    def _pause_or_end(self, *, is_joining: bool = False) -> None:
        """Send the result of the traced steps, and go on if the caller says so."""
        peers, later = self.stand_ins, self._later
        is_due = self.plan.until > (self.plan.steps or 0) and (self.steps.is_at_limit or is_joining)
        if not (is_due and later and isinstance(peers, AmongSimulatedPeers)):
            return self._end()
        self._on_another_thread(self._conclude)
        self.process.send(Paused(self._result))
        self._alongside = peers.mailbox.wait_to_go_on()
        self._result, self.was_stopped = None, False
        self._observers = [each for each in self._observers if each.goes_on]
        self.capture.go_on()
        self.steps.go_on()
        self.steps.before_start = self.helpers.catch_up_with_callers
        return later.go_on(self.spec.patience, takes_two_steps=self.wants_a_second_step)

    def hold(self, reason: object) -> None:
        """In a later step: wait until the caller has looked at the files, and at the reason."""
        if self._is_later and isinstance(self.stand_ins, AmongSimulatedPeers):
            self.process.send(Paused(reason=reason))
            self.stand_ins.mailbox.wait_to_go_on()

    def _end(self) -> None:
        """Send the result. Among simulated peers this never returns."""

        def send() -> None:
            with self._ending:
                self._conclude()
                self.process.finish(Done(self._result))

        if not self.process.has_finished:
            self._on_another_thread(send, returns=self.plan.machine.peers == "gloo")

    def _conclude(self) -> None:
        if isinstance(self.stand_ins, AmongSimulatedPeers):
            self.stand_ins.mailbox.post("end", Payload("end"))
        if self.plan.steps is not None:
            self.steps.conclude()
        if self.stream.in_step and self.finished:
            self.capture.finish()
        self.stream.in_step = False
        if self._later and not (self._is_later or self.process.is_muted):
            self.process.send(SoFar(self._own_result()))
        self._collect()

    def _on_another_thread(self, work: Callable[[], None], *, returns: bool = True) -> None:
        """Wait while a fresh thread does the work.

        The script may be stopped in the middle of an op, under its modes, its autocast and its
        autograd. All of these are per thread, and ``_thread`` passes our patch of ``threading`` by.
        """
        done = _thread.allocate_lock()
        done.acquire()

        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.process.fail(error)
            else:
                if returns:
                    done.release()

        _thread.start_new_thread(run, ())
        done.acquire()

    def _collect(self) -> None:
        """Make the result if there is none yet, and add the reports of the observers."""
        reports = [observer.report() for observer in self._observers]
        if self._later and (self._is_later or not self.was_stopped):
            reports.append(self._later.followed(has_ended=self.finished))
        result = self._result or self._own_result()
        by_type = {type(each): each for each in reports if each is not None}
        self._result = dataclasses.replace(result, reports={**result.reports, **by_type})

    def _own_result(self) -> RankResult:
        notes, (mesh, order) = self.stream.notes, self.stream.groups.mesh()
        if isinstance(self.stand_ins, AmongSimulatedPeers):
            pipelines = self.stand_ins.pipelines
            self.hints.stages += (n for stages in pipelines if 0 in stages for n in stages)
        return RankResult(
            torch=format_version(torch_version()),
            backend=self.compiler.backend,
            mesh=mesh,
            mesh_ranks=order,
            collectives=() if self._is_later else self.calls(),
            graphs=() if self._is_later else tuple(notes.graphs),
            findings=tuple(notes.journal.findings),
            modules=self.stream.sites.modules,
            disputed_axes=tuple(notes.disputed_axes),
            finished=self.finished,
            was_stopped=self.was_stopped,
            steps=self.steps.done or self.steps.passes,
            has_updates=bool(self.steps.done),
            made_a_group=self.stand_ins.groups.was_initialised,
            hints=self.hints,
        )
