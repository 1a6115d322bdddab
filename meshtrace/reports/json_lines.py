"""Results for programs: one JSON object a line, and nothing else on stdout."""

import dataclasses
import json
import sys

from meshtrace.ir.trace_json import encode
from meshtrace.ir.words import one_line
from meshtrace.reports.output import Output
from meshtrace.reports.results import Diagnosed, Note, TorchSupport, Traced


class JsonLines(Output):
    def __init__(self, *, verbose: bool = False, is_full: bool = False) -> None:
        super().__init__(verbose=verbose, is_full=is_full)
        self._torch: str | None = None
        self._faults: list[dict[str, str]] = []

    def traced(self, result: Traced) -> None:
        print(encode(result.trace), flush=True)

    def note(self, note: Note) -> None:
        print("\n".join(map(one_line, note.lines())), file=sys.stderr)
        if isinstance(note, TorchSupport):
            self._torch = note.torch
        elif isinstance(note, Diagnosed):
            self._faults.append(dataclasses.asdict(note.diagnosis))

    def close(self) -> None:
        if self._torch is not None:
            print(
                json.dumps({"format": 1, "torch": self._torch, "faults": self._faults}), flush=True
            )
