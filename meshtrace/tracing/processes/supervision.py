"""A running rank, from both ends: what it reports, and what we conclude when it does not."""

import importlib
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from traceback import FrameSummary
from typing import Any

from meshtrace.errors import MeshtraceError
from meshtrace.ir import Finding
from meshtrace.ir.journal import Journal, decode_entry
from meshtrace.ir.notation import name_ranks
from meshtrace.tracing.advice import advice_for, advice_for_stack
from meshtrace.tracing.processes.client import TICK, Job
from meshtrace.tracing.user_code import (
    describe_exception,
    format_frames,
    last_user_line,
    printed_frames,
)

#: Takes what the rank is doing, or a line of its journal.
Report = Callable[[str | bytes], None]

_PLUMBING = re.compile(
    r"torch/(_ops|_compile|_dynamo/eval_frame|fx/interpreter|_library/\w+)\.py|meshtrace/tracing/capture/"
)
#: Compiled graphs count: they end by themselves unless a peer is missing.
_COMMUNICATION = re.compile(
    r"torch/distributed/|eval_with_key|torchinductor|_aot_autograd/"
    r"|meshtrace/tracing/gloo_rank\.py"
)
_WAIT = re.compile(r"(?<!Event\(\))\.wait\(\)|wait_tensor|\.synchronize\(")


@dataclass(frozen=True, slots=True)
class Failure:
    code: str
    #: Reads on from "rank 3".
    text: str
    source: str | None = None


def failure_findings(outcomes: Mapping[int, object], fallback_source: str | None) -> list[Finding]:
    """One finding for each set of ranks that failed alike."""
    failed: dict[Failure, list[int]] = {}
    for number, outcome in sorted(outcomes.items()):
        if isinstance(outcome, Failure):
            failed.setdefault(outcome, []).append(number)
    return [
        Finding.of(
            failure.code,
            f"{name_ranks(ranks)} {failure.text}",
            ranks=ranks,
            source=failure.source or fallback_source,
        )
        for failure, ranks in failed.items()
    ]


def _serve_rank(channel: Connection, task: str, args: tuple[Any, ...]) -> None:
    lock = threading.Lock()

    def report(news: str | bytes) -> None:
        with lock:
            channel.send(("news", news))

    # torch rebuilds its thread pool on first use after a fork, and aborts if two threads race to.
    sys.modules["torch"].set_num_threads(1)
    module, _, name = task.partition(":")
    try:
        function = getattr(importlib.import_module(module), name)
        outcome = function(report, *args)
    except MeshtraceError as error:
        outcome = Failure("rank-failed", f"failed: {error}", describe_exception(error)[1])
    except BaseException as error:
        text, source = describe_exception(error)
        outcome = Failure("rank-failed", f"raised {text}{advice_for(error)}", source)
    channel.send(("outcome", outcome))
    channel.recv()  # Peers may still need this process; the caller ends it.


class Rank:
    """A fork that runs ``task(report, *args)``. A task is named, as the caller has no torch."""

    def __init__(self, job: Job, task: str, *args: Any) -> None:
        self.child = job.fork(_serve_rank, task, args)
        self.started = time.monotonic()
        self.activity = "starting"
        self.journal = Journal()
        self.done = False
        #: After a time-out: whether it was waiting for a peer.
        self.waiting = False
        #: The task's value, or a Failure.
        self.outcome: Any = None

    def read(self) -> None:
        try:
            kind, value = self.child.channel.recv()
        except (EOFError, OSError):
            self._fail("rank-failed", self.child.cause_of_death())
            return
        if kind == "news" and isinstance(value, bytes):
            self.journal.add(decode_entry(value))
        elif kind == "news":
            self.activity = value
        else:
            self.done, self.outcome = True, value

    def give_up(self, timeout: float, *, asked: bool = False) -> None:
        if not asked:
            self.child.ask_for_stack()
        self._fail("rank-timeout", f"did not finish within {timeout:g} s")

    def _fail(self, code: str, text: str) -> None:
        frames = printed_frames(self.child.stack())[::-1]
        stack = format_frames(frames)
        self.waiting = _waits_for_a_peer(frames)
        lines = [text, *(["  It was at:"] if stack else []), *(f"  {line}" for line in stack)]
        lines += filter(None, [advice_for_stack(frame.filename for frame in frames)])
        self.done, self.outcome = True, Failure(code, "\n".join(lines), last_user_line(frames))


def _waits_for_a_peer(frames: list[FrameSummary]) -> bool:
    """Judged by the innermost frame that is not dispatch plumbing, since the wait is in C++."""
    for frame in reversed(frames):
        if not _PLUMBING.search(frame.filename):
            return bool(_COMMUNICATION.search(frame.filename) or _WAIT.search(frame.line or ""))
    return False


def poll(ranks: Iterable[Rank], timeout: float = TICK) -> None:
    """Wait a moment for news from the ranks that are not done."""
    running = {rank.child.channel: rank for rank in ranks if not rank.done}
    ready = wait(list(running), timeout) if running else []
    for channel, rank in running.items():
        for _ in range(1000 if channel in ready else 0):
            if rank.done or not channel.poll():
                break
            rank.read()
