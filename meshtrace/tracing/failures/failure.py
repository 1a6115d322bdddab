"""How a rank can fail, as data that it or the caller works out."""

import ast
import contextlib
import re
import subprocess
import traceback
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from traceback import FrameSummary
from typing import Literal

from meshtrace._torch.frames import CodeOwner, is_user_file, last_user_line, owner_of, package_of
from meshtrace._torch.gloo_errors import comes_from_gloo, says_a_peer_is_gone
from meshtrace.errors import (
    LacksPackage,
    MeshtraceError,
    NoRoom,
    NotSimulated,
    SimulationFailed,
    StoppedByFence,
    UsageError,
)
from meshtrace.machine.packages.catalog import package_wanted_by
from meshtrace.tracing.failures.advice import Diagnosis, advice_for
from meshtrace.tracing.failures.blame import is_ours
from meshtrace.tracing.failures.missing import what_is_missing

#: From here on, a message of torch's is for its own developers.
_FOR_DEVELOPERS = re.compile(
    r"\n\s*(Sharding propagation failed|Developer debug context|from user code|While executing"
    r"|Set TORCHDYNAMO_VERBOSE|For more (debug|info|details)|This error (occurred in|is also more)"
    r"|Exception raised from|Potential framework code culprit|consider using data-dependent)"
)
#: Dynamo quotes the error of an op that it ran on fake tensors.
_QUOTED = re.compile(r"Dynamo failed to run FX node.*?: got (\w+)\((['\"].*['\"])\)$", re.MULTILINE)
_MAX_LINES, _MAX_WIDTH = 8, 300
_MAX_LIBRARY_FRAMES = 2


@dataclass(frozen=True, slots=True)
class Raised:
    """An exception, cut down to what concerns the user."""

    #: Its type and first line.
    summary: str
    #: The user's frames, and the rest of the message.
    detail: tuple[str, ...]
    #: The user's line that it came from.
    source: str | None
    #: The whole traceback, if torch is in it.
    internals: str | None

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        detail: list[str] = []
        # torch's own chains only say one thing several times.
        for link in reversed(chain(error)[1:]):
            if _is_users(link):
                detail += [*_traceback(link), *_message(link), "which led to:"]
        summary, *rest = _message(error)
        detail += [*_traceback(error), *rest]
        first = chain(error)[-1]
        if first is not error and not _is_users(first):
            cause = _message(first)
            if cause[-1].partition(": ")[2] not in "\n".join([summary, *detail]):
                detail += [f"It was caused by {cause[0]}", *cause[1:][-1:]]
        frames = _frames(error)
        is_torchs = any(owner_of(frame.filename) is CodeOwner.TORCH for frame in frames[-1:])
        whole = "".join(traceback.format_exception(error)).rstrip() if is_torchs else None
        return cls(summary, tuple(detail), last_user_line(frames), whole)

    def __str__(self) -> str:
        return "\n".join([self.summary, *(f"  {line}" for line in self.detail)])


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a rank gave no result."""

    #: ``refused`` is an error of ours, and ``raised`` any other exception. ``fenced`` is any of
    #: these that the fence has caused, and ``no room`` means that this machine is too small.
    #: ``not simulated`` is any that a cluster would not have met. With ``lacks``, the cause is a
    #: missing package for which we have a stand-in.
    kind: Literal[
        "refused", "raised", "died", "timed out", "fenced", "no room", "not simulated", "lacks"
    ]
    #: The exception's first line, our message, how the process ended, or the time limit.
    cause: str
    source: str | None = None
    #: The printed frames that the rank was at, and the rest of an exception's message.
    detail: tuple[str, ...] = ()
    #: The cause in the user's terms, where we can tell it better than the exception does.
    explanation: str | None = None
    advice: str | None = None
    internals: str | None = None
    #: Whether the rank only found that another one had gone, and whether gloo raised at all.
    peer_is_gone: bool = False
    from_gloo: bool = False
    #: Whether a file, a connection or a subprocess failed on the way to the exception.
    is_about_io: bool = False
    #: After a time-out in which every running rank waited for a peer: the ranks that had ended.
    all_waited_for: tuple[int, ...] | None = None

    @classmethod
    def of(
        cls, error: BaseException, diagnosis: Diagnosis | None = None, *, has_gpus: bool = False
    ) -> "Failure":
        if package := package_wanted_by(chain(error)):
            return cls("lacks", package)
        raised = Raised.of(error)
        if cause := what_is_missing(chain(error), raised.source):
            return cls("refused", cause, raised.source)
        for link in chain(error):
            if isinstance(link, NotSimulated):
                cause = f"it needs {link}"
            elif isinstance(link, SimulationFailed):
                cause = str(link)
            elif not isinstance(link, MeshtraceError) and is_ours(link, has_gpus=has_gpus):
                cause = _message(link)[0]
            else:
                continue
            whole = "".join(traceback.format_exception(error)).rstrip()
            return cls("not simulated", cause, raised.source, internals=whole)
        if isinstance(error, MeshtraceError):
            return cls(
                "no room" if isinstance(error, NoRoom) else "refused", str(error), raised.source
            )
        diagnosis = diagnosis or advice_for(chain(error))
        return cls(
            "raised",
            raised.summary,
            raised.source,
            raised.detail,
            explanation=diagnosis.cause,
            advice=diagnosis.fix,
            internals=raised.internals,
            peer_is_gone=says_a_peer_is_gone(raised.summary),
            from_gloo=comes_from_gloo(raised.summary),
            is_about_io=is_about_io(error),
        )

    def as_our_error(self, name: str, who: str) -> UsageError | None:
        """Return the error for a failure that is no fault of the job's. ``who`` has failed."""
        if self.kind == "lacks":
            return LacksPackage(self.cause)
        if self.kind == "fenced":
            return StoppedByFence(f"the fence stopped {name}: {who} {self.cause}")
        if self.kind == "not simulated":
            where = f" at {self.source}" if self.source else ""
            return SimulationFailed(
                f"{name}: meshtrace could not simulate {who}{where}: {self.cause}\n"
                "  That says nothing about the job. docs/limits.md has some workarounds.",
                self.internals,
            )
        return UsageError(f"{name}: {self.cause}") if self.kind == "no room" else None

    @property
    def fault(self) -> Hashable:
        """Equal for ranks that met one fault, even if its message has their own sizes in it."""
        if self.kind != "raised":
            return self
        return self.source, self.explanation or re.sub(r"0x[0-9a-f]+|\d+", "", self.cause)


def is_about_io(error: BaseException) -> bool:
    kinds = (OSError, EOFError, subprocess.SubprocessError)
    return any(isinstance(link, kinds) for link in chain(error))


def format_frames(frames: Iterable[FrameSummary]) -> list[str]:
    """Return the user's frames, and the innermost one if that is torch's."""
    stack = list(frames)
    is_torchs = bool(stack) and owner_of(stack[-1].filename) is CodeOwner.TORCH
    return _printed([*(f for f in stack if is_user_file(f.filename)), *stack[-1:] * is_torchs])


def _printed(frames: Iterable[FrameSummary]) -> list[str]:
    plain = [(frame.filename, frame.lineno or 1, frame.name, frame.line) for frame in frames]
    return "".join(traceback.StackSummary.from_list(plain).format()).splitlines()


def _traceback(error: BaseException) -> list[str]:
    """Return the user's own frames, and the last few of the libraries that they called."""
    frames = [frame for frame in _frames(error) if is_user_file(frame.filename)]
    first_kept = len(frames) - _MAX_LIBRARY_FRAMES
    shown = [f for n, f in enumerate(frames) if n >= first_kept or not package_of(f.filename)]
    return ["Traceback (most recent call last):", *_printed(shown)] if shown else []


def _message(error: BaseException) -> list[str]:
    name, text = type(error).__name__, str(error)
    if isinstance(error, SyntaxError):
        *place, last = "".join(traceback.format_exception_only(error)).splitlines()
        return [last, *place]
    if quoted := _QUOTED.search(text):
        with contextlib.suppress(ValueError, SyntaxError):
            name, text = quoted[1], str(ast.literal_eval(quoted[2]))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not _is_users(error):
        lines = _FOR_DEVELOPERS.split("\n".join(lines))[0].splitlines()
        if len(lines) > _MAX_LINES:  # A quoted traceback ends with its cause.
            is_quoting = any(line.startswith("Traceback") for line in lines)
            lines = [*lines[: 1 if is_quoting else _MAX_LINES - 2], "...", lines[-1]]
        lines = [line if len(line) < _MAX_WIDTH else f"{line[:_MAX_WIDTH]}..." for line in lines]
    return [": ".join([name, *lines[:1]]), *lines[1:]]


def _is_users(error: BaseException) -> bool:
    last = traceback.extract_tb(error.__traceback__)[-1:]
    return any(is_user_file(frame.filename) for frame in last)


def _frames(error: BaseException) -> list[FrameSummary]:
    # Dynamo raises before the user's code runs, and keeps that code's stack on the side.
    compiled = getattr(error, "real_stack", None) or ()
    return [*traceback.extract_tb(error.__traceback__), *compiled]


def chain(error: BaseException) -> list[BaseException]:
    """Return an exception and its causes, back to what first went wrong."""
    links: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in links:
        links.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return links
