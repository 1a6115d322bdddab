"""What all kinds of output have in common."""

import sys
from abc import ABC, abstractmethod

from meshtrace.errors import MeshtraceError, SimulationFailed
from meshtrace.ir.words import one_line
from meshtrace.reports.results import Compared, Note, Result, Traced


def print_error(error: MeshtraceError) -> None:
    print("\n".join(map(one_line, f"meshtrace: {error}".split("\n"))), file=sys.stderr)


class Output(ABC):
    def __init__(self, *, verbose: bool = False, is_full: bool = False) -> None:
        self.verbose, self.is_full = verbose, is_full

    def show(self, result: Result) -> None:
        if isinstance(result, Traced):
            self.traced(result)
        elif isinstance(result, Compared):
            self.compared(result)
        elif isinstance(result, Note):
            self.note(result)
        else:
            self.error(result)

    @abstractmethod
    def traced(self, result: Traced) -> None: ...

    def compared(self, result: Compared) -> None:
        for trace in result.traces:
            self.traced(Traced(trace, "estimate"))

    @abstractmethod
    def note(self, note: Note) -> None: ...

    def error(self, error: MeshtraceError) -> None:
        print_error(error)
        if internals := isinstance(error, SimulationFailed) and error.internals:
            more = internals if self.verbose else "--verbose shows meshtrace's own frames."
            print("\n".join(f"  {one_line(line)}" for line in more.split("\n")), file=sys.stderr)

    def close(self) -> None:  # noqa: B027
        """Called once, after the last result."""
