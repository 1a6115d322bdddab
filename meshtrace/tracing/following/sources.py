"""Where the number that is followed comes in."""

from collections.abc import Callable, Mapping
from typing import Any

from meshtrace.tracing.following.values import UNKNOWN

#: It gets a call's arguments by their names, and returns the call's result on each rank.
Source = Callable[[Mapping[str, Any]], Any]


class Sources:
    """This one knows no source of a rank's number. Each method returns a value for every rank."""

    rank: Any = UNKNOWN
    local_rank: Any = UNKNOWN
    #: Whether the rank starts in a function, which may get its number on the host first.
    is_spawned = False
    functions: Mapping[Any, Source] = {}

    def is_hinted_at(self, name: str) -> bool:
        """Return whether code with this name in it is worth following from its start."""
        return False

    def variable(self, name: Any) -> Any:
        """Return a variable of the environment."""
        return UNKNOWN

    def position_in(self, group: Any) -> Any:
        return UNKNOWN
