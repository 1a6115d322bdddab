"""What every command does with its results: show them, and end with the right exit status."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NoReturn

import typer

from meshtrace.api.settings import Given, Settings, resolve
from meshtrace.api.watching import watch
from meshtrace.errors import MeshtraceError
from meshtrace.reports.github import GitHub
from meshtrace.reports.json_lines import JsonLines
from meshtrace.reports.output import Output
from meshtrace.reports.progress import ProgressLine
from meshtrace.reports.results import Compared, Result, Traced
from meshtrace.reports.terminal import Terminal
from meshtrace.workloads.jobs import Job

_OUTPUTS: dict[str, type[Output]] = {"text": Terminal, "json": JsonLines, "github": GitHub}


def invoke(command: Callable[[Settings, ProgressLine], Iterator[Result]], given: Given) -> NoReturn:
    """Show a command's results, and exit: with 1 for an error finding, and 2 if something could not
    be run.
    """
    settings, status = resolve(given), 0
    output = _OUTPUTS[settings.format](verbose=given.verbose, is_full=given.is_full)
    with ExitStack() as stack:
        # Unwinding on this signal lets the progress line be cleared, and the ranks be ended.
        before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, before)
        stack.callback(_printing, output.close)
        progress = stack.enter_context(ProgressLine())
        for result in command(settings, progress):
            progress.clear()
            _printing(partial(output.show, result))
            if isinstance(result, MeshtraceError):
                status = 2
            elif isinstance(result, Traced | Compared) and result.has_failed:
                status = max(status, 1)
    raise typer.Exit(status)


def invoke_watching(
    targets: Sequence[str | Job],
    command: Callable[[str | Job, Settings, ProgressLine], Iterator[Result]],
    given: Given,
    *,
    updates: bool = False,
) -> NoReturn:
    """Run a command under ``--watch``. It gets one target at a time."""

    def run(settings: Settings, progress: ProgressLine) -> Iterator[Result]:
        def once(target: str | Job, now: Settings) -> Iterator[Result]:
            progress.restart()
            return command(target, now, progress)

        return watch(targets, once, settings, updates=updates)

    invoke(run, given)


def _printing(action: Callable[[], None]) -> None:
    try:
        action()
    except BrokenPipeError:
        raise  # The reader has seen enough, and typer ends quietly.
    except OSError as error:
        # Python would try again to write what is buffered when it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise MeshtraceError(f"cannot write the output: {error.strerror}") from None
