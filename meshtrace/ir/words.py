"""How counts, names, meshes and ranks are written, in goldens and in messages."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import quote


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def one_line(text: str) -> str:
    """Return a user's text with line breaks and terminal controls spelt out, as plain text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_name(name: str) -> str:
    """Return an axis name as one word: other characters are percent-encoded."""
    return re.sub(r"[^\w.-]", lambda match: quote(match[0], safe=""), name)


def format_mesh(mesh: Mapping[str, int]) -> str:
    return " ".join(f"{format_name(axis)}={size}" for axis, size in mesh.items())


def format_ranks(ranks: Iterable[int]) -> str:
    """
    >>> format_ranks([0, 1, 2, 3, 6, 7])
    '0-3,6,7'
    """
    parts: list[str] = []
    for _, pairs in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return ",".join(parts)


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'' if len(ranks) == 1 else 's'} {format_ranks(ranks)}"


def format_group_of(axes: Iterable[str], ranks: Iterable[int] | None) -> str:
    return "+".join(map(format_name, axes)) if ranks is None else f"ranks({format_ranks(ranks)})"
