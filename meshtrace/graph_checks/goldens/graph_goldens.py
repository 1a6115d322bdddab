"""The text of a graph golden: the normalised graphs of one kind, region by region."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

from meshtrace.errors import FormatError, UsageError
from meshtrace.graph_checks.goldens.golden_format import MAX_BYTES, Golden
from meshtrace.graph_checks.goldens.problems import GraphChanged
from meshtrace.ir import Trace
from meshtrace.ir.files import read_text
from meshtrace.ir.trace_json import newer_format

GRAPHS_FORMAT = 1
_HEADER = re.compile(r"^\s*#\s*meshtrace\s+graphs\s+(\d{1,9})(?:\s+\(torch (\S+)\))?", re.MULTILINE)
_NONE = "no graphs\n"


@dataclass(frozen=True, slots=True)
class GraphGolden:
    #: The torch that wrote it. It is not compared: it tells an update whether to add a variant.
    torch: str | None
    body: str

    @classmethod
    def of(cls, trace: Trace, kind: str) -> "GraphGolden":
        """Return the graphs of the lowest rank of each distinct schedule."""
        if trace.graphs is None:
            raise UsageError(f"the trace of {trace.program} has no graphs; save it with --graphs")
        sections = Golden.of(trace, keep_ranks=True).sections
        blocks = [
            f"rank {rank} region {graph.region}\n{graph.text}\n"
            for rank in (min(section.ranks or (0,)) for section in sections)
            for graph in sorted(trace.graphs, key=lambda graph: graph.region)
            if graph.kind == kind and rank in graph.ranks
        ]
        return cls(trace.torch, "\n".join(blocks) or _NONE)

    @property
    def is_empty(self) -> bool:
        return self.body == _NONE

    def text(self) -> str:
        version = f" (torch {self.torch})" if self.torch else ""
        return f"# meshtrace graphs {GRAPHS_FORMAT}{version}\n\n{self.body}"

    def statements(self) -> list[str]:
        # The printer escapes every # inside a string, so the first one starts a comment.
        lines = (" ".join(line.partition("#")[0].split()) for line in self.body.split("\n"))
        return [line for line in lines if line]


def is_graph_golden(text: str) -> bool:
    return _HEADER.search(text[:4096]) is not None


def read_graph_golden(path: Path) -> GraphGolden:
    text = read_text(path, MAX_BYTES)
    header = _HEADER.search(text[:4096])
    if not header:
        raise FormatError(path, 1, f"expected `# meshtrace graphs {GRAPHS_FORMAT}` first")
    if int(header[1]) != GRAPHS_FORMAT:
        line = text.count("\n", 0, header.end()) + 1
        raise FormatError(path, line, newer_format("graph golden", int(header[1]), GRAPHS_FORMAT))
    return GraphGolden(header[2], text)


def compare_graphs(old: GraphGolden, new: GraphGolden, kind: str) -> list[GraphChanged]:
    before, after = old.statements(), new.statements()
    if before == after:
        return []
    # One new node renumbers all later ones, so align on lines without their value numbers.
    bare = [[re.sub(r"\bv\d+\b", "v", line) for line in side] for side in (before, after)]
    if bare[0] == bare[1]:
        bare = [before, after]
    edits: list[tuple[bool, str]] = []
    for tag, i, i_end, j, j_end in difflib.SequenceMatcher(a=bare[0], b=bare[1]).get_opcodes():
        if tag != "equal":
            edits += ((False, text) for text in before[i:i_end])
            edits += ((True, text) for text in after[j:j_end])
    return [GraphChanged(kind, edits, old.torch, new.torch)]
