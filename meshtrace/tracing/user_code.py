"""Telling the user's code from torch's and ours, and naming its lines."""

import importlib.util
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_STDLIB = sysconfig.get_path("stdlib") + os.sep
_PACKAGES = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
#: A frame as traceback, FX and faulthandler print it.
_PRINTED_FRAME = re.compile(r'File "([^"\n]+)", line (\d+),? in (\S+)')


@cache
def _library_folders() -> tuple[str, ...]:
    specs = (importlib.util.find_spec(name) for name in ("meshtrace", "torch"))
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin)


@cache
def is_user_file(file: str) -> bool:
    """Other libraries count as the user's: a model often lives in one."""
    if file.startswith(_library_folders()) or "torchinductor" in file or "eval_with_key" in file:
        return False
    if file.endswith("typing_extensions.py"):  # It wraps torch's deprecated functions.
        return False
    if file.startswith("<"):
        return file.startswith(("<stdin", "<ipython", "<doctest"))
    return not file.startswith(_STDLIB) or bool(_PACKAGES.match(file))


def package_of(file: str) -> str | None:
    """The installed package that a file belongs to, unless that is torch."""
    packages = _PACKAGES.match(file) if is_user_file(file) else None
    return Path(file[packages.end() :]).parts[0].removesuffix(".py") if packages else None


@cache
def _short_path(file: str, cwd: str) -> str:
    if packages := _PACKAGES.match(file):
        return file[packages.end() :]
    path = Path(cwd, file)
    roots = (Path(cwd), *sorted((Path(cwd, entry) for entry in sys.path), reverse=True))
    return next((str(path.relative_to(root)) for root in roots if root in path.parents), file)


def source_name(file: str, line: int | None) -> str:
    """``model.py:41``, with the path as seen from the working folder or from the import path."""
    return f"{_short_path(file, os.getcwd())}:{line or 1}"


def printed_frames(text: str) -> list[traceback.FrameSummary]:
    return [
        traceback.FrameSummary(file, int(line), name, lookup_line=False)
        for file, line, name in _PRINTED_FRAME.findall(text)
    ]


def last_user_line(frames: Iterable[traceback.FrameSummary]) -> str | None:
    for frame in reversed(list(frames)):
        if is_user_file(frame.filename):
            return source_name(frame.filename, frame.lineno)
    return None


def format_frames(frames: Iterable[traceback.FrameSummary]) -> list[str]:
    """The user's frames, and the innermost one if that is torch's."""
    stack = list(frames)
    shown = [frame for frame in stack if is_user_file(frame.filename)]
    if stack and stack[-1].filename.startswith(_library_folders()[1:]):
        shown.append(stack[-1])
    return "".join(traceback.StackSummary.from_list(shown).format()).splitlines()


def exception_chain(error: BaseException) -> list[BaseException]:
    """From ``error`` back to what first went wrong."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return chain


def describe_exception(error: BaseException) -> tuple[str, str | None]:
    """A one-line summary followed by the user's traceback, and the user's line."""

    def frames(link: BaseException) -> list[traceback.FrameSummary]:
        # Dynamo raises before the user's code runs, and keeps that code's stack on the side.
        compiled = getattr(link, "real_stack", None) or ()
        return [*traceback.extract_tb(link.__traceback__), *compiled]

    def text(link: BaseException) -> list[str]:
        whole = "".join(traceback.format_exception_only(link))
        return whole.partition("Set TORCHDYNAMO_VERBOSE=1")[0].rstrip().splitlines()

    lines: list[str] = []
    for link in reversed(exception_chain(error)):
        if lines:
            lines.append("which led to:")
        if stack := format_frames(frames(link)):
            lines += ["Traceback (most recent call last):", *stack]
        lines += text(link)
    first_line = next(iter(str(error).strip().splitlines()), "")
    summary = f"{type(error).__name__}: {first_line[:200]}".removesuffix(": ")
    return "\n".join([summary, *(f"  {line}" for line in lines)]), last_user_line(frames(error))
