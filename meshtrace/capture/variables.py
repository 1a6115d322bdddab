"""Finds the objects that the running script holds, by the names that it uses."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from meshtrace._torch import frames

#: How deep it looks into objects, and how many members one may have.
_DEPTH, _MEMBERS = 3, 256


def variables() -> Iterator[tuple[str, Any]]:
    """Yield each once, under its shortest name, such as ``self.ema.shadow``."""
    own = [each for each in frames.outwards() if frames.is_own_file(frames.file_of(each))]
    scopes = (each for frame in own for each in (frames.variables_of(frame), frame.f_globals))
    found = [item for each in scopes for item in each.items() if not item[0].startswith("__")]
    seen = set[int]()
    for _ in range(_DEPTH):
        level, found = found, []
        for name, value in (each for each in level if id(each[1]) not in seen):
            seen.add(id(value))
            is_dict = issubclass(type(value), dict)
            yield name, value
            members = value if is_dict else _attributes(value)
            if dict.__len__(members) <= _MEMBERS:
                found += (
                    (f"{name}[{key!r}]" if is_dict else f"{name}.{key}", each)
                    for key, each in list(dict.items(members))
                    if type(key) is str
                )


def _attributes(value: object) -> dict[str, object]:
    """Return those of an object of the user's or of a package, without running any of its code."""
    module = sys.modules.get(type(value).__module__)
    with suppress(AttributeError, KeyError):
        if module and (file := vars(module)["__file__"]) and frames.is_user_file(file):
            found = object.__getattribute__(value, "__dict__")
            return found if type(found) is dict else {}
    return {}
