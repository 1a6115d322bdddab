"""The broker keeps what simulated ranks send, and answers each once all that it asks for is in."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import NamedTuple, cast

from meshtrace.machine.files.views import FileChange
from meshtrace.machine.network.payloads import LAST_PAYLOAD, Absence, Answer, Ask, Payload, Post

_COMBINING = ("all_reduce", "reduce", "reduce_scatter", "all_gather", "gather", "all_to_all")


class _Kept(NamedTuple):
    payload: Payload
    #: How many changes to files its sender had made by then.
    changes: int


class Broker:
    def __init__(self) -> None:
        self._payloads: dict[Hashable, dict[int, _Kept]] = defaultdict(dict)
        self._changes: dict[int, list[FileChange]] = defaultdict(list)
        #: For a reader and a writer: how many of the writer's changes the reader has.
        self._told: Counter[tuple[int, int]] = Counter()
        self._asks: list[tuple[int, Ask]] = []
        #: The highest step that a rank has begun, and the one after which all are to leave.
        self.step, self.last_step = 0, cast(int | None, None)

    def take(self, rank: int, message: Post | Ask) -> None:
        if isinstance(message, Ask):
            self._asks.append((rank, message))
            if message.post:
                self.take(rank, message.post)
            return
        if message.payload.kind == "step":
            self.step = max(self.step, cast(tuple[str, int], message.key)[1])
        self._changes[rank] += message.changes
        self._payloads[message.key][rank] = _Kept(message.payload, len(self._changes[rank]))

    def wanted(self, *, objects: bool) -> list[int]:
        """Return the ranks whose objects, or whose tensors, are being waited for."""
        asks = (ask for _, ask in self._asks if ask.is_pickled == objects)
        return [sender for ask in asks for sender in ask.senders or ()]

    def was_misled(self, contributors: Collection[int]) -> bool:
        """Return whether a rank that is no contributor has put other values into a collective than
        it was taken to.
        """
        for senders in self._payloads.values():
            counted = sorted(senders.keys() & contributors)
            for rank in senders.keys() - contributors if counted else ():
                own, at = senders[rank].payload, bisect.bisect(counted, rank)
                near = (senders[each].payload for each in counted[max(at - 1, 0) : at + 1])
                if own.kind not in _COMBINING or own.values is None or own.origin:
                    continue
                # Floats that differ from rank to rank are data, and their sum was only a stand-in.
                is_data = all("float" in each.dtype for each in own.values) and any(
                    senders[each].payload.values != senders[counted[0]].payload.values
                    for each in counted
                )
                if not is_data and any(each.values != own.values for each in near):
                    return True
        return False

    def has_left(self, rank: int) -> Absence | None:
        """Return why a rank that is still running will make no more calls, if it has said so."""
        last = self._payloads[LAST_PAYLOAD].get(rank)
        return last and ("stopped" if last.payload.kind == "stopped" else "ended")

    def go_on(self, last_step: int) -> None:
        """Take up the ranks that had paused after their traced steps."""
        self._payloads.pop(LAST_PAYLOAD, None)
        self.last_step = last_step

    def blocked(self) -> set[int]:
        return {rank for rank, ask in self._asks if ask.blocks}

    def answers(
        self,
        running: Collection[int],
        absence: Callable[[int], Absence | None],
        *,
        more_will_start: bool,
    ) -> Iterator[tuple[int, Answer]]:
        """Yield each answer that is ready, with the rank that has asked.

        ``absence`` says why a rank will send no more, or None while it may.
        """
        self._asks = [(rank, ask) for rank, ask in self._asks if rank in running]
        answered = [(each, self._outcome(each[1], absence)) for each in self._asks]
        ready = [(each, why) for each, (is_ready, why) in answered if is_ready]
        if not (ready or more_will_start) and running and self.blocked().issuperset(running):
            # Some only wait for files, and their going on may still free the others.
            patient = [each for each in self._asks if not each[1].needs_payloads]
            ready = [(each, "stuck") for each in patient or self._asks]
        for (rank, ask), why in ready:
            self._asks.remove((rank, ask))
            yield rank, self._answer(rank, ask, why)

    def _outcome(
        self, ask: Ask, absence: Callable[[int], Absence | None]
    ) -> tuple[bool, Absence | None]:
        payloads = self._payloads.get(ask.key, {})
        if ask.senders is None:
            return bool(payloads), None
        reasons = [absence(sender) for sender in ask.senders if sender not in payloads]
        return all(reasons), next(iter(reasons), None)

    def _answer(self, rank: int, ask: Ask, absence: Absence | None) -> Answer:
        kept = self._payloads.get(ask.key, {})
        kept = {n: kept[n] for n in (kept if ask.senders is None else ask.senders) if n in kept}
        known = {sender: each.changes for sender, each in kept.items()}
        changes: list[FileChange] = []
        for sender, count in known.items():
            changes += self._changes[sender][self._told[rank, sender] : count]
            self._told[rank, sender] = max(self._told[rank, sender], count)
        payloads = {n: each.payload for n, each in kept.items()}
        return Answer(ask.number, payloads, changes, absence, self.last_step)
