"""Takes a rank through its later steps and out of its loop, and notes what it meets there."""

import gc
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from traceback import walk_tb
from typing import NoReturn
from weakref import WeakSet

import torch
from torch import nn

from meshtrace._torch import frames, modes
from meshtrace._torch.compiler import never_compile_at_all
from meshtrace._torch.dispatch import CAST, in_backward
from meshtrace.capture import events
from meshtrace.capture.capturing import Capture
from meshtrace.capture.forwards import outermost_forward
from meshtrace.capture.steps import Steps
from meshtrace.capture.stream import Observer
from meshtrace.machine.specs import PYTHONS_THRESHOLDS
from meshtrace.machine.stand_ins import AmongSimulatedPeers
from meshtrace.machine.tensors.origins import Origin
from meshtrace.tracing.later.followed import Followed
from meshtrace.tracing.later.guards import Names
from meshtrace.tracing.later.leaving import Exit, Leaving, Places, into_no_call, places_here
from meshtrace.tracing.later.milestones import Milestones
from meshtrace.tracing.later.missing import cause_of
from meshtrace.tracing.later.output import HeldOutput
from meshtrace.tracing.later.parts import can_be_opened
from meshtrace.tracing.later.passes import Passes
from meshtrace.tracing.later.recordings import Recorder
from meshtrace.tracing.later.trainers import bring_forward, running_trainer
from meshtrace.tracing.later.updates import Updates
from meshtrace.tracing.later.watchdog import watchdog

#: Leaving takes a last round of each loop. A script that takes more than so many has not left.
_MAX_LAST_ROUNDS = 16
#: An exception that comes so few ops after Python has read a stand-in may be due to its value.
_OPS_AFTER_A_STAND_IN = 4
_ABOUT_VALUES = (ValueError, ArithmeticError, AssertionError, LookupError, RuntimeError, SystemExit)


class LaterSteps(Observer):
    goes_on = True

    def __init__(
        self,
        capture: Capture,
        steps: Steps,
        peers: AmongSimulatedPeers,
        *,
        will_go_on: bool,
        replays: bool,
        stop: Callable[[], NoReturn],
    ) -> None:
        """``stop`` ends the rank from any thread, before its script has ended."""
        super().__init__(capture.stream)
        self._steps, self._peers, self._replays, self._stop = steps, peers, replays, stop
        self._recorder = Recorder(capture, steps, peers.exchange)
        self._updates = Updates(self._recorder, steps)
        self._will_go_on = will_go_on
        self._hooks, self._output = ExitStack(), list[HeldOutput]()
        self._evaluation, self._replaying, self._watched = ExitStack(), ExitStack(), ExitStack()
        self._passes: Passes | None = None
        self._learning, self._names = ExitStack(), Names()
        #: The models whose parts could be replayed, should they never be, and whose parts are.
        self._closed, self._opened = WeakSet[nn.Module](), WeakSet[nn.Module]()
        self._start: Places = {}
        self._milestones = Milestones(steps)
        self._leaving, self._cut_trainers = Leaving(self.stream.emit), WeakSet[object]()
        self._replayed, self._raised = 0, list[tuple[int, int]]()
        #: Whether stand-ins improve. An exception that is due to one may then come much later.
        self.has_trend = False
        self._obstacle: str | None = None
        self._needs_no_replays = self._is_compiled_outside = self._compiles = False
        self._skipped: events.StepsSkipped | None = None
        self._has_a_trainer = False
        self._stand_in: tuple[int, str | None] = (-sys.maxsize, None)

    @property
    def exit(self) -> Exit | None:
        return self._leaving.exit

    def installed(self) -> AbstractContextManager[object]:
        return self._updates.watching()

    def go_on(self, seconds: float, *, takes_two_steps: bool) -> None:
        """Begin to follow. The rank is stopped wherever it is after so many seconds.

        Only a second step holds what the first has left behind, such as a new optimizer's state.
        """
        self._leaving.last_steps = 2 if takes_two_steps else 0
        self._peers.values.on_read = self._see_read
        self._output.append(HeldOutput())
        gc.set_threshold(*PYTHONS_THRESHOLDS[:2], 1_000)
        _run_to_the_next_wait()
        never_compile_at_all(into_no_call.__code__)
        modes.RESTING_HOOKS.append(into_no_call)
        self._watched.enter_context(watchdog(seconds, partial(self._time_is_up, seconds)))

    def _time_is_up(self, seconds: float) -> None:
        if not self.stream.in_step:
            return  # The script is over, and other values are being tried.
        where = f" at {line}" if (line := frames.own_line_of_main_thread()) else ""
        self.give_up(f"the script was still running{where} after {seconds:g} s")

    def give_up(self, obstacle: str) -> NoReturn:
        self._obstacle = self._obstacle or obstacle
        self._stop()

    def _cannot_replay(self) -> NoReturn:
        self._needs_no_replays = True
        self._stop()

    def _see_read(self, origin: Origin | None) -> None:
        if origin:
            self._stand_in = (self._steps.ops, frames.user_line())
        else:
            self._recorder.see_true_read()

    def on_evaluation(self, event: events.EvaluationRepeats) -> None:
        """In the traced steps, replay the rest of an evaluation."""
        is_compiled = self._is_compiled_outside or frames.is_in_compiled_function()
        if self._replays and not (self.stream.is_later or self._steps.is_at_limit or is_compiled):
            passes = Passes(self._recorder, self._steps, self._cannot_replay, Names())
            self._evaluation.enter_context(passes.replaying(self._models(), trains=False))

    def on_training(self, event: events.TrainingStarted) -> None:
        self._evaluation.close()
        self._is_compiled_outside |= event.is_in_compiled_code
        last = self._peers.mailbox.last_step
        if self.stream.is_later and last is not None and self._steps.current >= last:
            if self._steps.current > last + _MAX_LAST_ROUNDS * (1 + self._leaving.last_steps):
                self.give_up("meshtrace found no way out of the training loop")
            self._start = self._leaving.see_start()

    def on_update(self, event: events.Updated) -> None:
        if self._steps.is_at_limit and self._will_go_on and not self.stream.is_later:
            self._prepare_replays()
        elif event.step + 1 == self._steps.limit and self._will_go_on and self._replays:
            self._learn_names()
        elif (
            self._closed and self._passes and (opened := self._closed & self._passes.never_replayed)
        ):
            self._closed, self._opened = self._closed - opened, self._opened | opened
            self._replay_passes(Names())
        if self._start:
            self._bring_forward()
            self._leaving.leave(event.step, self._start, places_here())
            self._start = {}

    def _bring_forward(self) -> None:
        if (trainer := running_trainer()) is not None and trainer not in self._cut_trainers:
            self._cut_trainers.add(trainer)
            self._has_a_trainer = True
            if bring_forward(trainer):
                self._milestones.see_ending()

    def _learn_names(self) -> None:
        """Watch the models in the last traced step, so that the next one can be recorded."""
        models = set(map(id, self._models()))

        def is_in_a_model() -> bool:
            frame = outermost_forward()
            return in_backward() or bool(
                frame and id(frames.variables_of(frame).get("self")) in models
            )

        if not self._is_compiled_outside:
            self._learning.enter_context(self._names.learning_alongside(is_in_a_model))

    def _prepare_replays(self) -> None:
        """It is done one step early, so that the first forward of the next is already seen."""
        self._learning.close()
        self._hooks.close()
        self._hooks.enter_context(self._updates.replaying())
        if self._replays and not self._is_compiled_outside:
            openable = partial(can_be_opened, job_compiles=self._compiles)
            self._closed = WeakSet(filter(openable, self._models()))
            self._replay_passes(self._names)

    def _replay_passes(self, names: Names) -> None:
        self._replaying.close()
        self._passes = Passes(self._recorder, self._steps, self._cannot_replay, names)
        self._replaying = self._passes.replaying(self._models(), opened=self._opened)

    def _models(self) -> list[nn.Module]:
        """Return the outermost modules that have been called and have weights."""
        modules = list(self.stream.sites.names)
        inner = {id(child) for module in modules for child in module.children()}
        outer = (each for each in modules if id(each) not in inner)
        return [each for each in outer if next(each.parameters(), None) is not None]

    def on_op(self, event: events.OpRan) -> None:
        if event.op is CAST and isinstance(source := event.args[0], torch.Tensor):
            has_left = source.is_cuda and event.kwargs.get("device") not in (None, source.device)
            self._updates.moves += has_left and source.is_floating_point()

    def on_cut(self, event: events.LoopCut) -> None:
        self._milestones.see_ending()

    def on_skip(self, event: events.StepsSkipped) -> None:
        self._skipped = self._skipped | event if self._skipped else event

    def on_raised(self, event: events.CountsRaised) -> None:
        self._raised.append((self._steps.done, event.steps))

    def on_jump(self, event: events.MemoryJumped) -> None:
        if self._passes:
            self._passes.step_in_full = self._steps.done + 1

    def on_moments(self, event: events.MomentsChanged) -> None:
        self._updates.run_again()

    def on_region(self, event: events.RegionEntered) -> None:
        self._compiles = True

    def on_replay(self, event: events.Replayed) -> None:
        self._replayed += 1

    def on_save(self, event: events.TensorSaved) -> None:
        if event.is_for_a_file:
            self._milestones.see_save()

    def see_failure(self, error: BaseException) -> None:
        """Note if an exception may be due to how the loop was followed, and not to the job."""
        ops, line = self._stand_in
        is_after_a_read = self._steps.ops - ops <= _OPS_AFTER_A_STAND_IN or self.has_trend
        what = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if isinstance(error.__context__, SystemExit):
            error = error.__context__
        skipped = None if self._leaving.skipped_stages else self._skipped
        running = self.exit.lines if self.exit else {}
        cause = cause_of(error, running, skipped, has_a_trainer=self._has_a_trainer)
        if isinstance(error, ConnectionError):
            self._obstacle = f"the script needs a server, and raised {what}"
        elif cause == "the skipped steps":
            self._obstacle = f"without the steps that were left out, {_raiser(error)} raised {what}"
        elif not cause and is_after_a_read and isinstance(error, _ABOUT_VALUES):
            why = f"after it read a stand-in at {line}, the script raised {what}"
            self._obstacle = None if frames.is_raised_by_torch(error) else why

    def followed(self, *, has_ended: bool) -> Followed:
        while self._output:
            self._output.pop().release()
        steps, groups = self._steps, self.stream.groups
        mesh, order = groups.mesh()
        kinds, numbers = steps.by_kind()
        left_after, met = self.exit and self.exit.step, list(self._milestones.met())
        has_evaluated = any(each.what == "evaluation" and each.step for each in met)
        has_seen_all = has_evaluated and self._leaving.are_stages_repeated
        return Followed(
            kinds=[tuple(map(groups.renamed, calls)) for calls in kinds],
            steps=numbers,
            mesh=mesh,
            mesh_ranks=order,
            updates=steps.done,
            replayed=self._replayed,
            has_ended=has_ended and not self._obstacle,
            left_after=left_after,
            cuts=tuple(self._leaving.cuts),
            added_steps=self._raised,
            jumps=self._leaving.jumps,
            skipped_stages=None if has_seen_all else self._leaving.skipped_stages,
            met=met,
            obstacle=self._obstacle,
            has_joins=self.stream.sites.has_joins,
            needs_no_replays=self._needs_no_replays,
        )


def _raiser(error: BaseException) -> str:
    places = ((frames.file_of(frame), line) for frame, line in walk_tb(error.__traceback__))
    own = [frames.source_name(*each) for each in places if frames.is_own_file(each[0])]
    return own[-1] if own else "the script"


def _run_to_the_next_wait() -> None:
    """Ask Linux not to interrupt a running rank in favour of one that has just been woken.

    Replayed steps are so short that refilling the CPU's caches would take a good part of each.
    """
    with suppress(AttributeError, OSError):  # Only Linux has this policy.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
