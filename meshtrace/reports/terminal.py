"""Results for a person at a terminal, or reading a log."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from meshtrace.ir import Trace
from meshtrace.ir.words import one_line
from meshtrace.reports import estimate_text, text
from meshtrace.reports.brief import MAX_LINES, brief_lines, folded, folded_line
from meshtrace.reports.output import Output
from meshtrace.reports.results import Compared, Note, Traced

_STYLES = {
    r"^\s*(forward|backward|update|repeat \d+|end)\b": "cyan",
    r"^(set-up|steps? [\d-]+|afterwards)$": "bold",
    r"^.{12}\+ .*": "green",
    r"^.{12}- .*": "red",
    r"^ {6,}\S+:\d+( in .*)?$": "dim",
    r"\(implicit.*\)$": "yellow",
}


_VERDICTS = {"ok": "green", "changed": "yellow", "new": "yellow", "FAILED": "red"}


def _notes(trace: Trace, width: int | None) -> list[str]:
    notes = [*text.reach_lines(trace), *text.stand_in_lines(trace)]
    return list(text.wrapped(notes, width)) if width else notes


class Terminal(Output):
    """Users' text goes in as ``Text``, never as markup."""

    def __init__(self, *, verbose: bool = False, is_full: bool = False) -> None:
        super().__init__(verbose=verbose, is_full=is_full)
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
        shown = ((each, []) for each in trace.findings) if self.is_full else folded(trace.findings)
        for finding, rest in shown:
            colour = "red" if finding.severity == "error" else "yellow"
            lines = text.finding_lines(finding, trace)
            if finding.internals and not self.verbose:
                lines.append("  --verbose shows all that torch said.")
            if rest:
                lines.append(folded_line(rest))
            self.lines(text.wrapped(lines, width) if width else lines, f"bold {colour}")
            if finding.internals and self.verbose:
                self.lines(f"  {one_line(line)}" for line in finding.internals.split("\n"))
        self.lines(_notes(trace, width), "bold")

    @property
    def _width(self) -> int:
        return max(self.console.width, 60) if self.console.is_terminal else 80

    def compared(self, result: Compared) -> None:
        self.lines(estimate_text.table_lines(result.traces))
        doubts = list(estimate_text.doubt_lines([t.estimate for t in result.traces if t.estimate]))
        if result.are_choices and not result.traces[0].varied:
            doubts.append("Steps compare only if the program keeps its global batch across splits.")
        self.lines(["", *text.wrapped(doubts, self._width)])
        for trace in () if result.are_choices else result.traces:
            self.findings(trace)

    def traced(self, result: Traced) -> None:
        trace, width = result.trace, self._width
        colour = f"bold {_VERDICTS[result.verdict]}"
        if result.show == "verdict":
            self.lines([text.status_line(trace, result.verdict)], colour)
        if result.show in ("verdict", "findings"):
            self.findings(trace)
            return
        width = max(width, 100) if result.show == "estimate" else width
        title = list(text.wrapped([text.title_line(trace, result.verdict)], width))
        self.lines(title, colour)
        self.findings(trace, width)
        if result.show == "estimate":
            lines = estimate_text.estimate_lines(trace, is_full=self.is_full)
            self.lines(text.wrapped(lines, width))
        elif self.is_full:
            self.lines(text.wrapped(text.trace_lines(trace), width))
        else:
            self.lines(
                brief_lines(trace, width, MAX_LINES - 1 - len(title) - len(_notes(trace, width)))
            )
        self.lines([*text.graph_lines(trace), ""])

    def note(self, note: Note) -> None:
        self.lines(map(one_line, note.lines()))
