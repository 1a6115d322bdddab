"""What every command has in common: settings, output, and the exit status."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Self, get_args

import typer

from meshtrace.api.runners import Runner, tracing
from meshtrace.api.targets import Target
from meshtrace.cli.options import parse_ranks, split_commas
from meshtrace.config import Format, load_config
from meshtrace.errors import MeshtraceError, UsageError, require_one_of
from meshtrace.graph_checks.review import review
from meshtrace.ir import Trace
from meshtrace.ir.budget import Policy
from meshtrace.ir.notation import one_line
from meshtrace.reports.github import GitHub
from meshtrace.reports.json_lines import JsonLines
from meshtrace.reports.progress import ProgressLine
from meshtrace.reports.terminal import Terminal


def print_error(error: MeshtraceError) -> None:
    print("\n".join(map(one_line, f"meshtrace: {error}".split("\n"))), file=sys.stderr)


class Invocation:
    """Leaving the block ends the command, with 1 for an error finding, 2 if it could not run."""

    def __init__(
        self,
        format: str | None,
        forbid: Sequence[str] | None = None,
        allow: Sequence[str] | None = None,
    ) -> None:
        self.config = load_config()
        self.flags = Policy(
            allow=tuple(split_commas(allow)), forbid=tuple(split_commas(forbid))
        ).check()
        default = "github" if os.environ.get("GITHUB_ACTIONS") == "true" else "text"
        format = format or self.config.format or default
        require_one_of("format", format, get_args(Format))
        self.out = (
            JsonLines() if format == "json" else GitHub() if format == "github" else Terminal()
        )
        self.progress = ProgressLine()
        self.status = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, _: TracebackType | None
    ) -> None:
        self.progress.clear()
        self.out.close()
        if kind is None:
            raise typer.Exit(self.status)

    def timeout(self, given: float | None) -> float | None:
        return self.config.timeout if given is None else given

    def tracer(self, ranks: str | None, real: bool, timeout: float | None) -> Runner:
        default = "auto" if real else self.config.ranks
        chosen = default if ranks is None else parse_ranks(ranks)
        return tracing(chosen, real, self.timeout(timeout), self.progress)

    def traces(
        self, targets: Sequence[Target], run: Runner, options: Mapping[str, Any]
    ) -> Iterator[tuple[Target, Trace]]:
        """A file that cannot be loaded is reported, and the others still run."""
        found = False
        for target in targets:
            try:
                for trace in target.traces(run, options, self.progress):
                    found = True
                    if isinstance(trace, UsageError):
                        self.could_not(trace)
                        continue
                    self.progress.clear()
                    yield target, self.reviewed(trace)
            except MeshtraceError as error:
                self.could_not(error)
        if not found and not self.status:
            raise UsageError("none of these files has a @meshtrace.program")

    def reviewed(self, trace: Trace) -> Trace:
        return self.count(review(trace, flags=self.flags, settings=self.config.policy))

    def count(self, trace: Trace) -> Trace:
        self.status = max(self.status, int(bool(trace.errors)))
        return trace

    def could_not(self, error: MeshtraceError) -> None:
        self.progress.clear()
        print_error(error)
        if isinstance(self.out, GitHub):
            self.out.problem(str(error))
        self.status = 2
