"""How a rank can fail, as data that it or the caller works out."""

import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from traceback import FrameSummary
from typing import Literal

from meshtrace._torch.frames import Owner, is_user_file, last_user_line, owner_of
from meshtrace._torch.gloo_errors import comes_from_gloo, says_a_peer_is_gone
from meshtrace.errors import MeshtraceError
from meshtrace.worker.advice import advice_for


@dataclass(frozen=True, slots=True)
class Raised:
    """An exception, cut down to what concerns the user."""

    #: Its type and first line.
    summary: str
    traceback: tuple[str, ...]
    #: The user's line that it came from.
    source: str | None

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        lines: list[str] = []
        for link in reversed(_chain(error)):
            if lines:
                lines.append("which led to:")
            if stack := format_frames(_frames(link)):
                lines += ["Traceback (most recent call last):", *stack]
            whole = "".join(traceback.format_exception_only(link))
            lines += whole.partition("Set TORCHDYNAMO_VERBOSE=1")[0].rstrip().splitlines()
        first_line = next(iter(str(error).strip().splitlines()), "")
        summary = f"{type(error).__name__}: {first_line[:200]}".removesuffix(": ")
        return cls(summary, tuple(lines), last_user_line(_frames(error)))

    def __str__(self) -> str:
        return "\n".join([self.summary, *(f"  {line}" for line in self.traceback)])


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a rank gave no result. Ranks that failed alike have equal values."""

    #: ``refused`` is an error of ours; ``raised`` is any other exception.
    kind: Literal["refused", "raised", "died", "timed out"]
    #: The exception, how the process ended, or the time limit.
    cause: str
    source: str | None = None
    #: For a rank that died or timed out: the printed frames that it was at.
    stack: tuple[str, ...] = ()
    advice: str | None = None
    #: Whether the rank only found that another one had gone, and whether gloo raised at all.
    peer_is_gone: bool = False
    from_gloo: bool = False
    #: After a time-out in which every running rank waited for a peer: the ranks that had ended.
    all_waited_for: tuple[int, ...] | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        raised = Raised.of(error)
        if isinstance(error, MeshtraceError):
            return cls("refused", str(error), raised.source)
        return cls(
            "raised",
            str(raised),
            raised.source,
            advice=advice_for(_chain(error)),
            peer_is_gone=says_a_peer_is_gone(raised.summary),
            from_gloo=comes_from_gloo(raised.summary),
        )


def format_frames(frames: Iterable[FrameSummary]) -> list[str]:
    """The user's frames, and the innermost one if that is torch's."""
    stack = list(frames)
    shown = [frame for frame in stack if is_user_file(frame.filename)]
    if stack and owner_of(stack[-1].filename) is Owner.TORCH:
        shown.append(stack[-1])
    return "".join(traceback.StackSummary.from_list(shown).format()).splitlines()


def _frames(error: BaseException) -> list[FrameSummary]:
    # Dynamo raises before the user's code runs, and keeps that code's stack on the side.
    compiled = getattr(error, "real_stack", None) or ()
    return [*traceback.extract_tb(error.__traceback__), *compiled]


def _chain(error: BaseException) -> list[BaseException]:
    """From ``error`` back to what first went wrong."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return chain
