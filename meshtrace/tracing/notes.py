"""Telling the user of something that a trace has left out or stood in for."""

import sys

from meshtrace.ir.words import one_line


def print_note(text: str) -> None:
    print(one_line(f"meshtrace: note: {text}"), file=sys.stderr, flush=True)
