"""A scout: one Python of a launch command, which runs until it turns out to be a rank.

It is one if it joins a process group or trains. Until then it has GPUs and blank weights, as a rank
has, since a script may build its model before it starts its ranks.
"""

import argparse
import multiprocessing
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed import run as torchrun
from torch.nn.modules.module import register_module_forward_pre_hook

from meshtrace._torch import c10d, frames, patches
from meshtrace.errors import UsageError
from meshtrace.machine.files.views import View
from meshtrace.machine.gpu.device import plug_in
from meshtrace.machine.packages.installing import gpu_packages
from meshtrace.machine.specs import GPUS_PER_HOST, Machine
from meshtrace.machine.tensors.installing import known_values
from meshtrace.machine.tensors.mode import ValuesMode
from meshtrace.tracing.failures.failure import Failure
from meshtrace.workloads.launchers.claims import Claim, place_by
from meshtrace.workloads.launchers.python import Python
from meshtrace.workloads.launchers.reports import Ended, send_report
from meshtrace.workloads.launchers.spawning import call_of, forking_children
from meshtrace.workloads.launchers.torchrun import taking_over_agents

#: After so many calls of its model, or so many backwards, a process is the job. With fewer, it may
#: only be checking the model, and may yet start ranks.
_FORWARDS, _BACKWARDS = 8, 3
#: One step of a longer command may use a model to prepare the data, so it gets more calls.
_FORWARDS_OF_A_PART = 128


class Scout:
    def __init__(
        self, python: Python, machine: Machine, view: View, *, is_the_command: bool
    ) -> None:
        self._most_forwards = _FORWARDS if is_the_command else _FORWARDS_OF_A_PART
        self._machine, self._view, self._pid = machine, view, os.getpid()
        start = {"cwd": os.getcwd(), "variables": dict(os.environ)}
        #: How this process was started. None in a helper, such as a worker of a pool.
        self._start: Claim | None = Claim(python=python, changes_before=self._changes(), **start)  # type: ignore[arg-type]
        #: Why a child of multiprocessing could not be started again as a rank.
        self._obstacle: Exception | None = None
        self._forwards, self._backwards, self._gpus = 0, 0, 1

    def _changes(self) -> int:
        return self._view.changes().size()

    def run(self) -> int:
        """Return the process's exit status. In a rank, this never returns."""
        assert self._start is not None
        python, failure, status = self._start.python, None, 0
        multiprocessing.set_start_method(None, force=True)  # The server's use has fixed it.
        try:
            python.prepare()
            with self._watching(python):
                _run(python)
        except SystemExit as ending:
            status = ending.code or 0 if isinstance(ending.code, int | None) else 1
            if not isinstance(ending.code, int | None):
                failure = Failure("refused", f"{python.target} exited with {str(ending.code)!r}")
        except BaseException as error:
            status, failure = 1, Failure.of(error, has_gpus=self._machine.has_gpus)
        has_a_model = self._forwards or self._backwards
        if self._pid == os.getpid() and (failure or has_a_model):
            send_report(self._view, Ended(failure, self._alone() if has_a_model else None))
        return status

    def _watching(self, python: Python) -> ExitStack:
        machine, stack, patch = self._machine, ExitStack(), patches.LAUNCHERS
        stack.enter_context(taking_over_agents(python, self._claim, self._fail))
        stack.enter_context(patch.applied_at("error", lambda _: self._refusing(python)))
        is_torchrun = python.target == torchrun.__name__
        counts_gpus = not is_torchrun or any(w.endswith(("gpu", "auto")) for w in python.arguments)
        if machine.has_gpus and counts_gpus:
            plug_in(machine, GPUS_PER_HOST, ExitStack, seed=0)
        if is_torchrun:
            return stack
        stack.enter_context(gpu_packages(machine))
        if not machine.has_data:
            mode = ValuesMode(keeps_weights=False, has_gpus=machine.has_gpus)
            stack.enter_context(known_values(mode))
        groups = patches.LAUNCHED_GROUPS
        for hook in (
            forking_children(self._starting_a_child),
            torch.compiler.set_stance("force_eager"),
            register_module_forward_pre_hook(self._on_forward),
            groups.applied_at("init_process_group", lambda _: self._join),
            groups.applied_at("is_nccl_available", lambda _: torch.cuda.is_available),
            patch.applied_at("_engine_run_backward", self._training),
        ):
            stack.enter_context(hook)
        return stack

    def _claim(self, claims: Sequence[Claim]) -> NoReturn:
        send_report(self._view, list(claims))
        while True:  # The dispatcher ends it. Its parent must not go on.
            signal.pause()

    def _fail(self, error: Exception) -> NoReturn:
        send_report(self._view, Ended(Failure.of(error), is_fatal=True))
        while True:
            signal.pause()

    def _refusing(self, python: Python) -> object:
        def error(parser: argparse.ArgumentParser, message: str) -> NoReturn:
            is_torchrun = python.target.startswith("torch.distributed.")
            program = "torchrun" if is_torchrun else os.path.basename(python.target)
            reason = message.replace(", training_script_args", "")
            raise UsageError(
                f"{program} would not accept `{shlex.join(python.arguments)}`: {reason}"
            )

        return error

    @contextmanager
    def _starting_a_child(self, process: object, how: str) -> Iterator[None]:
        """Be the child for the time of the fork."""
        before, call = (self._start, self._obstacle), call_of(process, how)
        if call is None or self._start is None:
            self._start = None
        else:
            self._obstacle = call if isinstance(call, Exception) else None
            now = {"variables": dict(os.environ), "changes_before": self._changes()}
            self._start = replace(self._start, call=None if self._obstacle else call, **now)  # type: ignore[arg-type]
        try:
            yield
        finally:
            self._start, self._obstacle = before

    def _as_a_rank(self, **facts: int) -> Claim:
        if self._obstacle or self._start is None:
            why = self._obstacle or "it is the worker of a pool"
            self._fail(UsageError(f"a rank that multiprocessing starts cannot be traced: {why}"))
        return replace(self._start, later_variables=dict(os.environ), **facts)  # type: ignore[arg-type]

    def _alone(self) -> Claim:
        """Return the claim of a process that has no group, or none yet."""
        place = place_by(os.environ)
        return self._as_a_rank(**place, gpus=GPUS_PER_HOST if place["world"] > 1 else self._gpus)

    def _join(self, *args: object, **kwargs: object) -> NoReturn:
        given, place = c10d.bind_init_arguments(args, kwargs), place_by(os.environ)
        place |= c10d.place_in_url(given.get("init_method"))
        for ours, theirs in (("rank", "rank"), ("world", "world_size")):
            place[ours] = place[ours] if given.get(theirs, -1) in (-1, None) else int(given[theirs])
        if torch.cuda.is_initialized():
            self._gpus = max(self._gpus, torch.cuda.current_device() + 1)
        self._claim(
            [self._as_a_rank(**place, gpus=GPUS_PER_HOST if place["world"] > 1 else self._gpus)]
        )

    def _on_forward(self, module: nn.Module, _: object) -> None:
        if (weight := next(module.parameters(), None)) is None or weight.is_meta or not self._start:
            return
        self._gpus = max(self._gpus, (weight.device.index or 0) + 1)
        self._forwards += sum(map(frames.CALL_MODULE.runs, frames.outwards())) == 1
        if self._forwards >= self._most_forwards:
            self._claim([self._alone()])

    def _training(self, original: Callable[..., Any]) -> object:
        def _engine_run_backward(*args: object, **kwargs: object) -> object:
            self._backwards += 1
            if self._start and self._backwards >= _BACKWARDS:
                self._claim([self._alone()])
            return original(*args, **kwargs)

        return _engine_run_backward


def _run(python: Python) -> None:
    if python.target == torchrun.__name__:  # Run as __main__, it would be a copy without our hooks.
        sys.argv[1:] = python.arguments
        torchrun.main()
    else:
        python.run()
