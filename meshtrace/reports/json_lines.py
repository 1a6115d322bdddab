"""Results for programs: one JSON object a line, and nothing else on stdout."""

import sys

from meshtrace.ir import Trace
from meshtrace.ir.notation import one_line
from meshtrace.ir.trace_json import encode


class JsonLines:
    def trace(self, trace: Trace) -> None:
        print(encode(trace), flush=True)

    findings = trace

    def result(self, trace: Trace, status: str) -> None:
        self.trace(trace)

    def note(self, message: str) -> None:
        print(one_line(message), file=sys.stderr)

    def close(self) -> None:
        pass
