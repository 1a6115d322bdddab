"""The comment in which a golden names the file that uses it, so that pruning need not guess."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple, cast
from urllib.parse import quote, unquote

from meshtrace.errors import FormatError
from meshtrace.graph_checks.goldens.golden_format import MAX_BYTES
from meshtrace.ir.files import read_text

OwnerKind = Literal["program", "test", "trace", "command"]
OWNER_LINE = re.compile(
    r"^[ \t]*# of the (program|test|trace|command) in (\S+)[ \t]*$\n?", re.MULTILINE
)


class Owner(NamedTuple):
    kind: OwnerKind
    file: Path

    def line(self, golden: Path) -> str:
        """Return the golden's comment that names this owner.

        Links are not followed, so the path holds wherever the two are checked out.
        """
        path = os.path.relpath(self.file, golden.parent)
        return f"# of the {self.kind} in {quote(path, errors='surrogateescape')}\n"


def owner_in(text: str, golden: Path) -> Owner | None:
    if not (found := OWNER_LINE.search(text)):
        return None
    path = golden.parent / unquote(found[2], errors="surrogateescape")
    return Owner(cast(OwnerKind, found[1]), Path(os.path.abspath(path)))


def read_owner(golden: Path) -> Owner | None:
    try:
        return owner_in(read_text(golden, MAX_BYTES), golden)
    except FormatError:
        return None
