"""Results for a person at a terminal, or reading a log."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from meshtrace.ir import Trace
from meshtrace.ir.notation import one_line
from meshtrace.reports import text

_STYLES = {
    r"^\s*(forward|backward|repeat \d+|end)\b": "cyan",
    r"^.{12}\+ .*": "green",
    r"^.{12}- .*": "red",
    r"^ {6,}\S+:\d+( in .*)?$": "dim",
    r"\(implicit.*\)$": "yellow",
}


class Terminal:
    """Users' text goes in as ``Text``, never as markup."""

    def __init__(self) -> None:
        self.console = Console(soft_wrap=True, highlight=False, emoji=False, markup=False)
        self.coloured = self.console.is_terminal and not self.console.no_color

    def lines(self, lines: Iterable[str], first_word: str = "") -> None:
        for number, line in enumerate(lines):
            if not self.coloured:
                print(line, file=self.console.file)
                continue
            styled = Text(line)
            for pattern, style in _STYLES.items():
                styled.highlight_regex(pattern, style)
            if number == 0 and first_word:
                styled.highlight_regex(r"^\S+", first_word)
            self.console.print(styled)
        self.console.file.flush()

    def findings(self, trace: Trace, width: int | None = None) -> None:
        for finding in trace.findings:
            colour = "red" if finding.severity == "error" else "yellow"
            lines = text.finding_lines(finding, trace)
            self.lines(text.wrapped(lines, width) if width else lines, f"bold {colour}")

    def trace(self, trace: Trace) -> None:
        width = max(self.console.width, 60) if self.console.is_terminal else 80
        self.lines(text.wrapped(text.trace_lines(trace), width), "bold")
        self.lines([*text.graph_lines(trace), ""])
        self.findings(trace, width)
        if trace.findings:
            self.lines([""])

    def result(self, trace: Trace, status: str) -> None:
        self.findings(trace)
        self.lines([text.status_line(trace, status)], "bold red" if trace.errors else "bold green")

    def note(self, message: str) -> None:
        self.lines([one_line(message)])

    def close(self) -> None:
        pass
