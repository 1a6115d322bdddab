"""How large a pile is when the script stops it, from two looks at its holder."""

from collections.abc import Sequence
from typing import NamedTuple

from meshtrace.loop_checks.ahead.conditions import times_to_go
from meshtrace.loop_checks.memory.changes import Change


class Look(NamedTuple):
    """A holder at one moment."""

    #: How many items with tensors it has, and how many it has room for, if that is fixed.
    size: int
    room: int | None
    changes: Sequence[Change]
    #: The bytes of the pile.
    bytes: int
    #: For a dict whose keys are indices: one more than the largest.
    indices: int | None = None

    @property
    def stopped_at(self) -> str | None:
        """A line that will stop the pile at some time."""
        kinds = {each.kind: each.source for each in reversed(self.changes)}
        may_stop = None if "adds" in kinds else kinds.get("stops") or kinds.get("fills")
        return kinds.get("drops") or may_stop

    @property
    def is_a_cache(self) -> bool:
        """Whether it stops only if its keys come again."""
        return {each.kind for each in self.changes} == {"fills"}

    def limit(self, before: "Look") -> int | None:
        """Return the bytes at which the pile stops, if all counts go on as since ``before``."""
        earlier = {each.place: each for change in before.changes for each in change.gauges}

        def times(change: Change) -> list[float]:
            each = (times_to_go(earlier.get(gauge.place), gauge) for gauge in change.gauges)
            return [time for time in each if time is not None]

        # One line that drops is enough, once all its tests pass. But all lines that add must stop.
        ends = [max(own) for each in self.changes if each.kind == "drops" and (own := times(each))]
        adding = [times(each) for each in self.changes if each.kind != "drops"]
        if adding and all(adding):
            ends.append(max(map(min, adding)))
        if self.room is not None:
            ends.append((self.room - self.size) / (self.size - before.size))
        return self.bytes + int(min(ends) * (self.bytes - before.bytes)) if ends else None

    def at_first(self) -> "Look":
        """Return how it must have begun, for a run that is too short for two looks."""
        changes = [
            each._replace(gauges=[gauge._replace(now=0) for gauge in each.gauges])
            for each in self.changes
        ]
        return Look(0, self.room, changes, 0)
