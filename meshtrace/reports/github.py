"""Results under GitHub Actions: the usual log, annotations on the model's lines, and a summary."""

import html
import os
import re
from collections.abc import Iterable
from pathlib import Path

from meshtrace.errors import MeshtraceError
from meshtrace.ir import Finding, Trace
from meshtrace.ir.cost import bytes_by_group, format_bytes
from meshtrace.reports import text
from meshtrace.reports.terminal import Terminal

#: GitHub drops a summary of more than 1 MiB.
_MAX_SUMMARY = 900_000


def _data(value: str) -> str:
    return value.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(value: str) -> str:
    return _data(value).replace(":", "%3A").replace(",", "%2C")


def _place(sources: Iterable[str | None]) -> dict[str, str]:
    """The first line that is in the repository: GitHub can show no other."""
    root = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    for source in filter(None, sources):
        file, _, line = source.rpartition(":")
        if line.isdigit() and os.path.isfile(file) and root in Path(file).resolve().parents:
            return {"file": Path(file).resolve().relative_to(root).as_posix(), "line": line}
    return {}


def annotation(finding: Finding, trace: Trace) -> str:
    fields = {
        **_place([finding.source, trace.source]),
        "title": f"{finding.code} in {trace.program}",
    }
    properties = ",".join(f"{key}={_property(value)}" for key, value in fields.items())
    message = "\n".join(text.finding_lines(finding, trace))
    return f"::{finding.severity} {properties}::{_data(message)}"


def _escaped(value: str) -> str:
    """For an HTML block of Markdown, which a blank line would end."""
    return html.escape(value).replace("\n", "&#10;")


class GitHub(Terminal):
    def __init__(self) -> None:
        super().__init__()
        self.traces: list[Trace] = []
        self.errors: list[str] = []

    def lines(self, lines: Iterable[str], first_word: str = "") -> None:
        # The runner would obey a line of the user's that looks like a command.
        inert = (re.sub(r"^(\s*):(?=:)", r"\1: ", line).replace("##[", "## [") for line in lines)
        super().lines(inert, first_word)

    def findings(self, trace: Trace, width: int | None = None) -> None:
        super().findings(trace, width)
        self.traces.append(trace)
        for finding in trace.findings:
            print(annotation(finding, trace), flush=True)

    def error(self, error: MeshtraceError) -> None:
        super().error(error)
        self.errors.append(str(error))
        print(f"::error title=meshtrace::{_data(str(error))}", flush=True)

    def close(self) -> None:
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
            calls = max((schedule.collectives for schedule in trace.schedules), key=len, default=())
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
