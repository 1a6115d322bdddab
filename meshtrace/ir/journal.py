"""A rank's schedule as a stream of JSON lines, each written before the call that it tells of.

So whatever a rank has said survives its crash or hang. Lines are ``{"call": ...}``,
``{"wait": index}``, ``{"unused": index}``, ``{"repeats": [index, first]}``, ``{"finding": ...}``
and ``{"finished": true}``.
"""

from collections.abc import Callable

import msgspec

from meshtrace.ir.collective import Collective
from meshtrace.ir.finding import Finding


class JournalEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    call: Collective | None = None
    #: The index of a call for which the rank now starts to wait.
    wait: int | None = None
    #: With ``wait``: how many calls had started by then, if that is not all so far.
    started: int | None = None
    #: The index of a call whose result nothing has read.
    unused: int | None = None
    #: The index of a call, and that of an earlier one that sent the same value.
    repeats: tuple[int, int] | None = None
    finding: Finding | None = None
    finished: bool | None = None


decode_entry = msgspec.json.Decoder(JournalEntry).decode


class Journal:
    def __init__(self, sink: Callable[[bytes], object] | None = None) -> None:
        self.sink = sink
        self.collectives: list[Collective] = []
        self.findings: dict[Finding, None] = {}
        self.finished = False

    def add(self, entry: JournalEntry) -> None:
        if entry.call is not None:
            self.collectives.append(entry.call)
        if entry.wait is not None:
            started = len(self.collectives) if entry.started is None else entry.started
            self._amend(entry.wait, wait=max(started - entry.wait - 1, 0))
        if entry.unused is not None:
            self._amend(entry.unused, unused=True)
        if entry.repeats is not None:
            self._amend(entry.repeats[0], repeats=entry.repeats[0] - entry.repeats[1])
        if entry.finding is not None:
            if entry.finding in self.findings:
                return
            self.findings[entry.finding] = None
        if entry.finished is not None:
            self.finished = entry.finished
        if self.sink is not None:
            self.sink(msgspec.json.encode(entry) + b"\n")

    def _amend(self, index: int, **fields: object) -> None:
        if not 0 <= index < len(self.collectives):
            raise ValueError(f"there is no call {index}")
        self.collectives[index] = msgspec.structs.replace(self.collectives[index], **fields)
