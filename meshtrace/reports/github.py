"""Results under GitHub Actions: the usual log, annotations on the model's lines, and a summary."""

import html
import os
import re
from collections.abc import Iterable

from meshtrace.errors import MeshtraceError
from meshtrace.ir import Trace
from meshtrace.ir.cost import bytes_by_group, format_bytes
from meshtrace.ir.words import one_line
from meshtrace.reports import text
from meshtrace.reports.annotations import Annotation, most_useful_first
from meshtrace.reports.terminal import Terminal

#: GitHub drops a summary of more than 1 MiB.
_MAX_SUMMARY = 900_000


def _escaped(value: str) -> str:
    """Escape text for an HTML block of Markdown, which a blank line would end."""
    return "&#10;".join(html.escape(one_line(line)) for line in value.split("\n"))


class GitHub(Terminal):
    def __init__(self, *, verbose: bool = False, is_full: bool = False) -> None:
        super().__init__(verbose=verbose, is_full=is_full)
        self.annotations: list[Annotation] = []
        self.traces: list[Trace] = []
        self.errors: list[str] = []

    def lines(self, lines: Iterable[str], first_word: str = "") -> None:
        # The runner would obey a line of the user's that looks like a command.
        inert = (re.sub(r"^(\s*):(?=:)", r"\1: ", line).replace("##[", "## [") for line in lines)
        super().lines(inert, first_word)

    def findings(self, trace: Trace, width: int | None = None) -> None:
        super().findings(trace, width)
        self.traces.append(trace)
        self.annotations += (Annotation.of(finding, trace) for finding in trace.findings)

    def error(self, error: MeshtraceError) -> None:
        super().error(error)
        self.errors.append(str(error))
        lines = str(error).split("\n")
        self.annotations.append(Annotation("error", None, {"title": "meshtrace"}, lines))

    def close(self) -> None:
        for annotation in most_useful_first(self.annotations):
            print(annotation, flush=True)
        if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
            return
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(self.summary())
        except OSError as error:
            raise MeshtraceError(f"cannot write the job summary {path}: {error.strerror}") from None

    def summary(self) -> str:
        rows = [("Program", "Result", "Collectives", "Sent by a rank", "Ranks")]
        for trace in self.traces:
            calls = max((schedule.of_step() for schedule in trace.schedules), key=len, default=())
            sent = bytes_by_group(calls, trace.mesh).items()
            rows.append(
                (
                    trace.program,
                    "failed" if trace.errors else "warnings" if trace.findings else "ok",
                    f"{len(calls):,}",
                    ", ".join(f"{format_bytes(count)} over {group}" for group, count in sent),
                    text.traced_ranks(trace),
                )
            )
        cells = ("".join(f"<td>{_escaped(cell)}</td>" for cell in row) for row in rows)
        parts = ["## meshtrace", f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"]
        room = _MAX_SUMMARY
        for detail in (*self.errors, *map(text.findings_text, self.traces)):
            if detail and (room := room - len(_escaped(detail).encode())) > 0:
                parts.append(f"<pre>{_escaped(detail)}</pre>")
        return "\n\n".join([*parts, *["More findings are in the log."] * (room <= 0)]) + "\n\n"
