"""Replay schedules that match, to find ranks that wait for each other in a circle.

A rank starts its calls in order, and stops at a wait until that call is done. A call is done once
it is running on every party; a send too waits for its recv, as it does for all but tiny messages.

On gloo a call runs as soon as it is started. On NCCL it joins its communicator's queue, and runs
when all before it are done; a batch is one entry of that queue. A call that has to make its
communicator first blocks its rank until all members have come. The sources are in
docs/reference/checks.md.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from meshtrace.graph_checks.hangs.matching import Queue, has_own_communicator
from meshtrace.graph_checks.hangs.problems import Deadlock, NeverJoined
from meshtrace.ir import Schedule

#: A rank, and the position of a call in its schedule.
_Call = tuple[int, int]
#: Under these rules, a group's first call makes its communicator.
_MADE_ON_FIRST_USE = ("nccl", "nccl-shared")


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
        #: The ranks that have yet to come to the last communicator that it has begun to make.
        self.awaited: set[int] = set()
        #: The entry that makes it.
        self.connecting = range(0)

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
        #: For each communicator that is being made, the traced ranks that have not come.
        self.absent: dict[Hashable, set[int]] = {}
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
        if rank.awaited:
            return True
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
        if self.from_start and rank.queue_of(entry.start) not in rank.queues:
            self._connect(number, entry)
        queue = rank.queues[rank.queue_of(entry.start)]
        queue.append(entry)
        if len(queue) == 1:
            self._set_running(rank, entry)
        self._drain(rank, queue)

    def _connect(self, number: int, entry: range) -> None:
        """Make a rank wait for the others, if its first entry on a communicator has to make it."""
        rank = self.ranks[number]
        call, meeting = rank.calls[entry.start], rank.meetings[entry.start]
        if meeting is None:
            return
        members, pair = meeting.queue.group, None
        if has_own_communicator(call) and call.peer is not None:
            members = pair = tuple(sorted({number, members[call.peer]}))
        elif call.backend not in _MADE_ON_FIRST_USE or not rank.has_set_up:
            return
        if (key := (meeting.queue.communicator, pair)) not in self.absent:
            self.absent[key] = self.ranks.keys() & members
        rank.awaited, rank.connecting = self.absent[key], entry
        rank.awaited.discard(number)
        if not rank.awaited:
            self.ready.update((each, None) for each in members if each in self.ranks)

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
            if rank.awaited:
                return [(number, rank.connecting.start)]
            waits = rank.due.get(rank.started, ())
            awaited = (each for entry in waits for each in rank.pending(entry))
            return [call for each in awaited for call in self._holding_up(number, each)]
        if rank.running[position]:
            return [(number, position)]
        return [(number, each) for each in rank.pending(rank.queues[rank.queue_of(position)][0])]

    def awaited_by(self, call: _Call) -> Iterator[_Call]:
        number, position = call
        rank = self.ranks[number]
        for peer in sorted(rank.awaited) if position in rank.connecting else ():
            yield from self._holding_up(peer, None)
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
) -> Sequence[Deadlock | NeverJoined]:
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
                ranks = [(replay.ranks[rank], at) for rank, at in circle]
                is_first = any(rank.awaited and at in rank.connecting for rank, at in ranks)
                return [Deadlock(calls, schedules[after[0]].steps is not None, is_first)]
            else:
                path[after] = replay.awaited_by(after)
    return _never_joined(replay, schedules)


def _never_joined(replay: _Replay, schedules: Mapping[int, Schedule]) -> list[NeverJoined]:
    """Return a first call that waits for members which have made all their calls."""
    ended = {
        number
        for number, rank in replay.ranks.items()
        if schedules[number].finished and rank.started == len(rank.calls) and not rank.awaited
    }
    for number, rank in sorted(replay.ranks.items()):
        if absent := sorted(rank.awaited & ended):
            return [NeverJoined(number, rank.calls[rank.connecting.start], absent, rank.has_set_up)]
    return []
