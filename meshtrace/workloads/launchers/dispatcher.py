"""The dispatcher: it runs a launch command, forks a scout for each Python in it, and collects the
ranks.
"""

import contextlib
import fcntl
import gc
import json
import os
import select
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import psutil

from meshtrace._torch.frames import name_sources_from
from meshtrace.errors import UsageError
from meshtrace.machine.gpu.bindings import cuda_version
from meshtrace.machine.programs.gpu_tools import show_to_programs
from meshtrace.machine.programs.hosts import BATCH
from meshtrace.machine.programs.installing import folder_in
from meshtrace.machine.programs.relay import MOST_FILES
from meshtrace.machine.programs.replacing import address_of
from meshtrace.machine.programs.slurm import LAUNCHING
from meshtrace.machine.specs import GPUS_PER_HOST, Machine
from meshtrace.tracing.failures.failure import Failure
from meshtrace.tracing.processes.process import this_process
from meshtrace.workloads.launchers.claims import (
    Claim,
    Launched,
    are_complete,
    has_a_rank,
    launched_by,
    place_by,
)
from meshtrace.workloads.launchers.commands import Command
from meshtrace.workloads.launchers.python import Python
from meshtrace.workloads.launchers.reports import Ended, take_reports
from meshtrace.workloads.launchers.scouts import Scout

_TICK = 0.01
#: A command whose processes have all slept for so long is taken to start no more.
_QUIET_SECONDS, _LONGEST_PAUSE, _LOOK_SECONDS = 2.0, 60.0, 0.1
_PAUSING = "pausing"
_BUSY = {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP, psutil.STATUS_TRACING_STOP}
#: A shell sets these for itself.
_OF_THE_SHELL = ("_", "SHLVL", "OLDPWD", LAUNCHING, BATCH)


@dataclass
class _Request:
    """A Python that the command wants to run."""

    words: Sequence[str]
    cwd: str
    variables: Mapping[str, str]
    #: Its open files by their numbers, and the socket on which it waits for its exit status.
    files: Mapping[int, int] = field(default_factory=dict)
    relay: socket.socket | None = None
    #: The script or the module, if the process may be one of several ranks that run it.
    program: Python | None = None

    def claim(self) -> Claim:
        assert self.program is not None
        start = {"cwd": self.cwd, "variables": self.variables}
        return Claim(python=self.program, **start, **place_by(self.variables))  # type: ignore[arg-type]

    def close(self) -> None:
        for descriptor in self.files.values():
            os.close(descriptor)
        if self.relay:
            self.relay.close()


def dispatch(command: Command, machine: Machine) -> Launched | Failure:
    """In a loader: run a command up to its ranks. If it starts none, return why."""
    name_sources_from(os.getcwd())
    try:
        os.chdir(command.cwd)
    except OSError as error:
        raise UsageError(f"the job cannot run in {command.cwd}: {error.strerror}") from None
    if machine.has_gpus:
        del os.environ["CUDA_VISIBLE_DEVICES"]  # The server has hidden the real ones.
    os.environ.update(command.env)
    if machine.has_gpus:
        show_to_programs(machine.gpu, GPUS_PER_HOST, cuda_version())
    gc.enable()
    return _Dispatcher(command, machine).run()


class _Dispatcher:
    def __init__(self, command: Command, machine: Machine) -> None:
        assert this_process.fence is not None
        self._command, self._machine, self._view = command, machine, this_process.fence.view
        self._programs = folder_in(self._view.root, for_launching=True)
        self._base = dict(os.environ)
        self._claims: list[Claim] = []
        self._ended: list[Ended] = []
        #: The running scouts by their ids, and the requests that wait for what one of them finds.
        self._scouts: dict[int, _Request] = {}
        self._held: list[_Request] = []
        self._status: int | None = None
        self._is_a_script = False
        self._busy_at = self._looked_at = time.monotonic()

    def run(self) -> Launched | Failure:
        path = [self._programs, os.path.dirname(sys.executable), os.getenv("PATH", os.defpath)]
        os.environ.update({"PATH": os.pathsep.join(path), LAUNCHING: "1", "PWD": os.getcwd()})
        with self._listening() as listeners:
            first = self._start()
            while not are_complete(self._claims) and not self._is_over():
                for listener in select.select(listeners, [], [], _TICK)[0]:
                    self._accept(listener)
                self._reap(first)
                self._read_reports()
        if fatal := next((each.failure for each in self._ended if each.is_fatal), None):
            return fatal
        claims = self._claims or self._of_a_finished_job()
        return (
            self._without_our_variables(launched_by(claims, self._base)) if claims else self._why()
        )

    def _of_a_finished_job(self) -> list[Claim]:
        """Return the claims of the last script that has used a model, and has ended by itself."""
        claims = [each.claim for each in self._ended if each.claim]
        return [each for each in claims if _same(each.python, claims[-1].python)]

    @contextlib.contextmanager
    def _listening(self) -> Iterator[list[socket.socket]]:
        with socket.socket(socket.AF_UNIX) as self._listener:
            if sys.platform == "linux":
                self._listener.bind(f"\0{address_of(self._view)}")
                self._listener.listen(socket.SOMAXCONN)
            yield [self._listener] if sys.platform == "linux" else []

    def _start(self) -> int:
        """Start the command, and return the id of its process."""
        words = list(self._command.words)
        if python := Python.of_command(words):
            return self._fork(_Request(words, os.getcwd(), dict(os.environ)), python)
        if not shutil.which(words[0]):
            if not os.path.isfile(words[0]):
                raise UsageError(f"there is no program {words[0]}, in {os.getcwd()} or on the PATH")
            words.insert(0, "bash")
        for script in filter(os.path.isfile, words[:2]):
            with open(script, "rb") as file:
                if file.readline(4096).endswith(b"\r\n") and words[0] != "sbatch":
                    raise UsageError(
                        f"{script} has Windows line breaks (CRLF), which no shell reads"
                    )
        self._is_a_script = os.path.basename(words[0]) not in ("srun", "uv", "conda", "pdsh")
        # A shell runs a script without a #! line itself.
        self._first = subprocess.Popen(["sh", "-c", 'exec "$@"', "sh", *words])
        return self._first.pid

    def _accept(self, listener: socket.socket) -> None:
        relay, _ = listener.accept()
        credentials = relay.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("3i", credentials)[1] != os.getuid():
            return relay.close()
        descriptors = socket.recv_fds(relay, 1, MOST_FILES)[1]
        with relay.makefile("rb") as lines:
            if not (line := lines.readline()).endswith(b"\n"):
                return relay.close()  # It has been killed.
        words, cwd, variables, parent, numbers = json.loads(line)
        request = _Request(
            words, cwd, variables, dict(zip(numbers, descriptors, strict=True)), relay
        )
        self._busy_at = time.monotonic()
        if has_a_rank(variables) and not {"-", "-c"} & set(words[:3]) and words:
            request.program = Python.parse(words)
        if request.program and parent in self._scouts and "LOCAL_RANK" in variables:
            self._claims.append(request.claim())
        elif request.program and (self._is_of_a_rank(request) or self._is_being_tried(request)):
            self._held.append(request)
        else:
            self._fork(request, None)

    def _is_of_a_rank(self, request: _Request) -> bool:
        return any(
            _same(request.program, claim.python) and not claim.call for claim in self._claims
        )

    def _is_being_tried(self, request: _Request) -> bool:
        """Return whether another scout runs this program, and will show if it is a rank's."""
        return any(_same(request.program, other.program) for other in self._scouts.values())

    def _fork(self, request: _Request, python: Python | None) -> int:
        sys.stdout.flush()
        if not (pid := os.fork()):
            self._be_scout(request, python)
        self._scouts[pid] = request
        for descriptor in request.files.values():
            os.close(descriptor)
        request.files = {}
        return pid

    def _be_scout(self, request: _Request, python: Python | None) -> NoReturn:
        status = 1
        try:
            self._listener.close()
            for other in (*self._scouts.values(), *self._held):
                other.close()
            if request.relay:
                request.relay.close()
            top = max(request.files, default=0) + 1
            moved = {n: fcntl.fcntl(each, fcntl.F_DUPFD, top) for n, each in request.files.items()}
            for descriptor in request.files.values():
                os.close(descriptor)
            for number, descriptor in moved.items():
                os.dup2(descriptor, number)
                os.close(descriptor)
            os.chdir(request.cwd)
            os.environ.clear()
            os.environ.update(request.variables)
            own = python or Python.parse(request.words)
            status = Scout(own, self._machine, self._view, is_the_command=bool(python)).run()
            sys.stdout.flush()
        finally:
            os._exit(status & 0xFF)

    def _reap(self, first: int) -> None:
        for pid in {*self._scouts, *[first] * (self._status is None)}:
            done, code = os.waitpid(pid, os.WNOHANG)
            if not done:
                continue
            status = os.waitstatus_to_exitcode(code)
            status = 128 - status if status < 0 else status
            self._status = status if pid == first else self._status
            if (request := self._scouts.pop(pid, None)) and request.relay:
                with request.relay, contextlib.suppress(OSError):
                    request.relay.send(bytes([status]))

    def _read_reports(self) -> None:
        for report in take_reports(self._view):
            self._busy_at = time.monotonic()
            if isinstance(report, Ended):
                self._ended.append(report)
            else:
                self._claims += report
        for request in list(self._held):
            if self._is_of_a_rank(request):
                self._held.remove(request)
                self._claims.append(request.claim())
            elif not self._is_being_tried(request):
                self._release([request])

    def _release(self, requests: Sequence[_Request]) -> None:
        for request in list(requests):
            self._held.remove(request)
            self._fork(request, None)

    def _is_over(self) -> bool:
        """Return whether the command will start no more ranks."""
        if any(each.is_fatal for each in self._ended):
            return True
        if (now := time.monotonic()) - self._looked_at < _LOOK_SECONDS:
            return False
        self._looked_at, states = now, set(_states_of_our_group())
        if states & _BUSY:
            self._busy_at = now
        is_quiet = now - self._busy_at > _QUIET_SECONDS
        if self._held and now - self._busy_at > 3 * _LOOK_SECONDS:
            self._release(self._held)  # The scout that they wait for is waiting itself.
            self._busy_at = now
            return False
        if self._claims:  # A script may sleep between the ranks that it starts.
            return is_quiet and (_PAUSING not in states or now - self._busy_at > _LONGEST_PAUSE)
        return self._status is not None and (is_quiet or not (states or self._scouts))

    def _why(self) -> Failure:
        failures = [each.failure for each in self._ended if each.failure]
        if failures:
            return failures[-1]
        how = f"failed with status {self._status}" if self._status else "ended"
        words = shlex.join(self._command.words)
        return Failure("refused", f"`{words}` has {how} without starting ranks or calling a model")

    def _without_our_variables(self, launched: Launched) -> Launched:
        variables = {n: value for n, value in launched.variables.items() if n not in _OF_THE_SHELL}
        if path := variables.get("PATH"):
            entries = (
                each for each in path.split(os.pathsep) if not each.startswith(self._view.root)
            )
            variables["PATH"] = os.pathsep.join(entries)
        return launched._replace(variables=variables, is_part_of_a_script=self._is_a_script)


def _same(one: Python | None, other: Python | None) -> bool:
    return bool(one and other and Path(one.target).name == Path(other.target).name)


def _states_of_our_group() -> Iterator[str]:
    """Yield the state of each other live process of the command, its orphans included."""
    for pid in set(psutil.pids()) - {os.getpid()}:
        with contextlib.suppress(OSError, psutil.Error):
            state = psutil.Process(pid).status() if os.getpgid(pid) == os.getpgrp() else None
            if state not in (None, psutil.STATUS_ZOMBIE):
                yield _PAUSING if psutil.Process(pid).name() == "sleep" else state
