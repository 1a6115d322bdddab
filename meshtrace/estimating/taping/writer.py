"""Writing a tape's entries: with the host's time, and with the moment of each allocation."""

from collections.abc import Callable, Iterator, Sequence

import msgspec

from meshtrace.estimating.taping import host_costs
from meshtrace.estimating.taping.tape import (
    HOST,
    Allocate,
    Free,
    Kernel,
    MemoryEntry,
    Moment,
    Place,
    Start,
    Sync,
    TapeEntry,
    Wait,
)


class Writer:
    def __init__(self, moment_of: Callable[[Place], Moment]) -> None:
        self.entries: list[TapeEntry] = []
        #: Whether kernels and waits are written, and not only what happens to memory.
        self.is_timed = False
        #: The calls of the set-up are written too, since a peer may answer one in its first step.
        self.is_set_up = True
        #: The host's microseconds since the last entry that took them.
        self.launch = 0.0
        #: While a CUDA graph is captured: what it will run.
        self.captured: list[TapeEntry] | None = None
        self._moment_of, self._moment = moment_of, Moment("set-up", 0)
        self._shared: dict[Kernel, Kernel] = {}
        #: Where the entries start that ``thin_out`` may drop, and the live bytes until there.
        self._loose = 0
        self._sizes: dict[int, tuple[bool, int]] = {}
        self._peaks: dict[tuple[str, bool], int] = {}
        self._levels, self._was_new = [0, 0], False
        #: The GPU's live bytes at the last call of ``thin_out``.
        self.level = 0

    def write(self, entry: TapeEntry) -> None:
        if type(entry) is Allocate:
            self._note_moment(entry)
        if isinstance(entry, MemoryEntry):
            self.entries.append(entry)
        elif self.captured is not None:
            self.captured.append(entry)
        elif self.is_timed or (self.is_set_up and isinstance(entry, Start | Wait)):
            self.entries.append(self._launched(entry))

    def _note_moment(self, entry: Allocate) -> None:
        if (moment := self._moment_of(entry.place)) != self._moment:
            self._moment = moment
            self.entries.append(moment)
        if moment.what != "step" and moment.what != "evaluation" and entry.use == "activations":
            entry.use = "other"

    def see_training(self, step: int) -> None:
        """FSDP1 begins a forward without gradients, so it has looked like an evaluation's."""
        if self._moment.what == "evaluation":
            places = (
                n for n in reversed(range(len(self.entries))) if self.entries[n] is self._moment
            )
            self.entries[next(places)] = self._moment = Moment("step", step)

    def _launched(self, entry: TapeEntry) -> TapeEntry:
        if not isinstance(entry, Kernel | Start | Sync):
            return entry
        entry, self.launch = msgspec.structs.replace(entry, launch=self.launch), 0.0
        return self._shared.setdefault(entry, entry) if type(entry) is Kernel else entry

    def replay(self, captured: Sequence[TapeEntry], shift: int) -> None:
        """Write a CUDA graph's run. Its calls have other numbers than when it was captured."""
        self.launch += host_costs.CUDA_GRAPH
        for entry in captured:
            if isinstance(entry, Start | Wait):
                entry = msgspec.structs.replace(entry, number=entry.number + shift)
            self.write(entry)

    def thin_out(self) -> None:
        """Drop the tensors that have come and gone since the last peak, unless they make a new one.

        So a tape grows with what is new in a run, and not with its steps. The step after a new
        peak stays too, since it meets the blocks that the allocator has split.
        """
        loose, levels, is_new = self.entries[self._loose :], list(self._levels), False
        sizes, what = self._sizes, "set-up"
        for entry in loose:
            if type(entry) is Moment:
                what = entry.what
            elif type(entry) is Allocate:
                is_on_host, _ = sizes[entry.buffer] = (entry.stream == HOST, entry.bytes)
                levels[is_on_host] += entry.bytes
                if levels[is_on_host] > self._peaks.get((what, is_on_host), 0):
                    self._peaks[what, is_on_host], is_new = levels[is_on_host], True
            elif type(entry) is Free:
                levels[sizes[entry.buffer][0]] -= sizes[entry.buffer][1]
        self.level = levels[False]
        if is_new or self._was_new:
            self._loose, self._levels = len(self.entries), levels
        else:
            self.entries[self._loose :] = self._without_pairs(loose)
        self._was_new = is_new
        self.entries.append(self._moment)

    def _without_pairs(self, entries: Sequence[TapeEntry]) -> Iterator[TapeEntry]:
        made = {each.buffer for each in entries if type(each) is Allocate}
        gone = made.intersection(each.buffer for each in entries if type(each) is Free)
        for buffer in gone:
            del self._sizes[buffer]
        moment = None
        for entry in entries:
            if type(entry) is Moment:
                moment = entry
            elif isinstance(entry, Allocate | Free) and entry.buffer not in gone:
                yield from (moment, entry) if moment else (entry,)
                moment = None
