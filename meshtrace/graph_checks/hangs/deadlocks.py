"""Replay schedules that match, to find ranks that wait for each other in a circle.

A rank starts its calls in order, and stops at a wait until that call is done. A call is done once
it is running on every party; a send too waits for its recv, as it does for all but tiny messages.

On gloo a call runs as soon as it is started. On NCCL it joins its communicator's queue, and runs
when all before it are done; a batch is one entry of that queue. docs/hangs.md has the sources.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from meshtrace.graph_checks.hangs.matching import Queue, has_own_communicator
from meshtrace.graph_checks.hangs.problems import Deadlock
from meshtrace.ir import Collective, Schedule

#: A rank, and the position of a call in its schedule.
_Call = tuple[int, int]


@dataclass(slots=True, eq=False)
class _Meeting:
    """The calls of different ranks that belong together."""

    queue: Queue
    number: int
    #: On how many parties it is not running yet.
    absent: int


class _Rank:
    def __init__(self, schedule: Schedule) -> None:
        self.calls = schedule.collectives
        #: A program's builder may have used a group before, and its calls are not here.
        self.has_set_up = schedule.steps is not None
        self.meetings: list[_Meeting | None] = [None] * len(self.calls)
        self.started = 0
        self.running = bytearray(len(self.calls))
        #: For each NCCL communicator, the entries that are not done. Only the first one runs.
        self.queues: dict[Hashable, deque[range]] = defaultdict(deque)
        #: For each count of started calls, the entries that the rank then waits for.
        self.due: dict[int, list[range]] = defaultdict(list)
        #: The communicators of pairs that it has begun to set up, and the one that it waits for.
        self.pairs: set[Hashable] = set()
        self.connecting: tuple[int, Hashable] | None = None

    def pending(self, entry: range) -> list[int]:
        return [
            position
            for position in entry
            if not self.running[position] or ((met := self.meetings[position]) and met.absent)
        ]

    def queue_of(self, position: int) -> Hashable:
        call = self.calls[position]
        return call.group, call.channel, call.peer if has_own_communicator(call) else None

    def next_entry(self) -> range:
        end = self.started + 1
        if self.calls[self.started].backend != "gloo":
            while end < len(self.calls) and self.calls[end].batch == "joins":
                end += 1
        return range(self.started, end)


def _makes_a_communicator(call: Collective) -> bool:
    """Return whether a call blocks until all members have come, if it is its group's first."""
    return call.backend == "nccl" and call.kind not in ("send", "recv")


class _Replay:
    def __init__(
        self, queues: Iterable[Queue], schedules: Mapping[int, Schedule], *, from_start: bool
    ) -> None:
        self.ranks = {rank: _Rank(schedule) for rank, schedule in schedules.items()}
        self.from_start = from_start
        for queue in queues:
            count = max(map(len, queue.calls.values()))
            shared = [_Meeting(queue, number, len(queue.calls)) for number in range(count)]
            for (rank, _), positions in queue.calls.items():
                for position, meeting in zip(positions, shared, strict=False):
                    self.ranks[rank].meetings[position] = meeting
        #: The ranks that may be able to go on, in order.
        self.ready = dict.fromkeys(self.ranks)

    def run(self) -> None:
        while self.ready:
            number, _ = self.ready.popitem()
            rank = self.ranks[number]
            for queue in rank.queues.values():
                self._drain(rank, queue)
            while not self._is_blocked(rank) and rank.started < len(rank.calls):
                self._start(number, rank.next_entry())

    def _drain(self, rank: _Rank, queue: deque[range]) -> None:
        while queue and not rank.pending(queue[0]):
            queue.popleft()
            if queue:
                self._set_running(rank, queue[0])

    def _is_blocked(self, rank: _Rank) -> bool:
        if rank.connecting:
            peer, pair = rank.connecting
            if pair not in self.ranks[peer].pairs:
                return True
            rank.connecting = None
        waits = rank.due.get(rank.started)
        while waits and not rank.pending(waits[-1]):
            waits.pop()
        return bool(waits)

    def _start(self, number: int, entry: range) -> None:
        rank = self.ranks[number]
        rank.started, first = entry.stop, rank.calls[entry.start]
        for position in entry:
            if (wait := rank.calls[position].wait) is not None:
                rank.due[min(max(position + 1 + wait, entry.stop), len(rank.calls))].append(entry)
        if first.backend == "gloo":
            self._set_running(rank, entry)
            return
        is_first = rank.queue_of(entry.start) not in rank.queues
        if is_first and self.from_start and rank.has_set_up and _makes_a_communicator(first):
            rank.due[entry.stop].append(entry)
        queue = rank.queues[rank.queue_of(entry.start)]
        queue.append(entry)
        if len(queue) == 1:
            self._set_running(rank, entry)
        self._drain(rank, queue)
        meeting = rank.meetings[entry.start]
        if self.from_start and has_own_communicator(first) and meeting and first.peer is not None:
            self._connect(number, meeting.queue.group[first.peer], meeting.queue.communicator)

    def _connect(self, number: int, peer: int, communicator: Hashable) -> None:
        """The first transfer between two ranks blocks its caller until the other has come too."""
        rank, pair = self.ranks[number], (communicator, frozenset((number, peer)))
        if pair not in rank.pairs and peer in self.ranks:
            rank.pairs.add(pair)
            rank.connecting = (peer, pair)
            self.ready[peer] = None

    def _set_running(self, rank: _Rank, entry: range) -> None:
        for position in entry:
            rank.running[position] = True
            if meeting := rank.meetings[position]:
                meeting.absent -= 1
                if not meeting.absent:
                    self.ready.update((party, None) for party, _ in meeting.queue.calls)

    def _holding_up(self, number: int, position: int | None) -> list[_Call]:
        """Return the calls that keep a rank from finishing this one, or from going on at all."""
        rank = self.ranks[number]
        if position is None or position >= rank.started:
            if rank.connecting:
                return [(number, rank.started - 1)]
            waits = rank.due.get(rank.started, ())
            awaited = (each for entry in waits for each in rank.pending(entry))
            return [call for each in awaited for call in self._holding_up(number, each)]
        if rank.running[position]:
            return [(number, position)]
        return [(number, each) for each in rank.pending(rank.queues[rank.queue_of(position)][0])]

    def awaited_by(self, call: _Call) -> Iterator[_Call]:
        number, position = call
        rank = self.ranks[number]
        if rank.connecting and position == rank.started - 1:
            yield from self._holding_up(rank.connecting[0], None)
        meeting = rank.meetings[position]
        for (peer, _), positions in meeting.queue.calls.items() if meeting else ():
            assert meeting is not None
            theirs = positions[meeting.number] if meeting.number < len(positions) else None
            if theirs is None or not self.ranks[peer].running[theirs]:
                yield from self._holding_up(peer, theirs)

    def stuck_calls(self) -> Iterator[_Call]:
        for number, rank in sorted(self.ranks.items()):
            yield from self._holding_up(number, None)
            for queue in filter(None, rank.queues.values()):
                yield from ((number, position) for position in rank.pending(queue[0]))


def find_deadlock(
    queues: Iterable[Queue], schedules: Mapping[int, Schedule], *, from_start: bool
) -> list[Deadlock]:
    """Replay the schedules, and return the ranks that wait for each other.

    ``from_start`` says that no communicator has been used before these schedules.
    """
    replay = _Replay(queues, schedules, from_start=from_start)
    replay.run()
    # A call that waits only for a rank that is still at work leads nowhere, and is passed over.
    dead_ends: set[_Call] = set()
    for start in replay.stuck_calls():
        path = {} if start in dead_ends else {start: replay.awaited_by(start)}
        while path:
            call = next(reversed(path))
            after = next((each for each in path[call] if each not in dead_ends), None)
            if after is None:
                dead_ends.add(call)
                del path[call]
            elif after in path:
                circle = list(path)[list(path).index(after) :]
                calls = [(rank, schedules[rank].collectives[at]) for rank, at in circle]
                return [Deadlock(calls, schedules[after[0]].steps is not None)]
            else:
                path[after] = replay.awaited_by(after)
    return []
