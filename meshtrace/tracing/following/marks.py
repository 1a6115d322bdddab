"""Which attributes, keys and global variables hold a value that comes from the rank's number.

They are known by name, since objects get copied and variables imported. A mark counts only while
the value under that name is still the one that was marked.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from meshtrace.tracing.following.values import is_marked, matches

_MAX_OWNERS = 64


class _Mark(NamedTuple):
    #: The type of the object that has it. ``object`` stands for any.
    kind: type
    value: Any


class Marks:
    def __init__(self) -> None:
        self._by_name: dict[str, dict[int, _Mark]] = defaultdict(dict)
        #: The last marked result of each function, by its name.
        self.results: dict[str, Any] = {}
        #: Every name that has ever had a mark.
        self.names: set[str] = set()

    def put(self, name: str, value: Any, kind: type = object, owner: int = 0) -> None:
        """Note what was assigned. ``owner`` is the id of the object, if it is known."""
        if not (is_marked(value) or name in self._by_name):
            return
        owners = self._by_name[name]
        owners.pop(owner, None)
        owners[owner] = _Mark(kind, value if is_marked(value) else None)
        self.names.add(name)
        if len(owners) > _MAX_OWNERS:
            del owners[next(key for key in owners if key)]

    def get(self, name: str, live: Any, kind: type = object, owner: int = 0) -> Any:
        """Return the mark of a name that holds ``live``, or else ``live``."""
        owners = self._by_name.get(name, {})
        for mark in [owners[owner]] if owner and owner in owners else reversed(owners.values()):
            is_related = kind is object or mark.kind in kind.__mro__
            if is_related and mark.value is not None and matches(mark.value, live):
                return mark.value
        return live

    def put_result(self, function: str, value: Any) -> None:
        self.results[function] = value
        self.names.add(function)
