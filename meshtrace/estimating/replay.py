"""Playing the traced ranks' tapes side by side, with a clock for each stream.

A call starts when the last of its traced members has come to it, and when the call before it on
its communicator is over. A rank that was not traced is taken to be ready. The host has a clock
too, and nothing starts before the host has launched it.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from meshtrace.estimating.durations import Durations
from meshtrace.estimating.taping.tape import (
    HOST,
    MAIN_STREAM,
    Await,
    Boundary,
    Kernel,
    Record,
    Start,
    Sync,
    Tape,
    Wait,
)
from meshtrace.ir import Collective
from meshtrace.ir.layout import Layout

#: CUDA lets the host run so many launches ahead, and it takes so long to hear that a GPU is done.
_MAX_AHEAD, _SYNC_SECONDS = 1024, 10e-6


@dataclass(eq=False)
class Meeting:
    """One call, as all its traced members make it."""

    seconds: float
    missing: int
    previous: "Meeting | None"
    #: When the last member came.
    ready: float = 0.0
    end: float | None = None


class Clock(NamedTuple):
    time: float = 0.0
    #: The call that has last held the stream up.
    cause: tuple[Collective, Meeting] | None = None


class Stall(NamedTuple):
    seconds: float
    call: Collective | None
    #: How much of it passed before the other end of a transfer had come.
    bubble: float


@dataclass
class Played:
    """What a rank did in its steady step."""

    start: float = 0.0
    end: float = 0.0
    #: Each kernel with its start and its end.
    kernels: list[tuple[Kernel, float, float]] = field(default_factory=list)
    calls: list[tuple[Collective, Meeting]] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)
    #: The index of the step's first entry, and the compute stream's time after each.
    first: int = 0
    times: list[float] = field(default_factory=list)
    #: How long the compute stream has waited for the host.
    idle: float = 0.0
    #: The seconds that each earlier step has taken.
    earlier: tuple[float, ...] = ()
    #: Whether it exchanges data with a single rank that was not traced.
    lacks_a_peer: bool = False


def replay(tapes: Mapping[int, Tape], layout: Layout, durations: Durations) -> dict[int, Played]:
    meetings = _Meetings(set(tapes), layout, durations)
    players = {rank: _Player(rank, meetings, durations) for rank in tapes}
    running = {rank: players[rank].play(tape) for rank, tape in tapes.items()}
    awaited: dict[int, Meeting] = {}
    while running:
        free = [rank for rank in running if rank not in awaited or awaited[rank].end is not None]
        if not free:  # Ranks whose tapes end at different calls, or whose order only NCCL allows.
            meetings.force(min(awaited.values(), key=lambda meeting: meeting.ready))
        for rank in free:
            awaited.pop(rank, None)
            if (meeting := next(running[rank], None)) is None:
                del running[rank]
            else:
                awaited[rank] = meeting
    for player in players.values():
        for _, meeting in player.played.calls:
            meetings.force(meeting)
    return {rank: player.played for rank, player in players.items()}


class _Meetings:
    def __init__(self, traced: set[int], layout: Layout, durations: Durations) -> None:
        self._traced, self._layout, self._durations = traced, layout, durations
        self._queues: dict[Hashable, list[Meeting]] = defaultdict(list)
        self._made: Counter[tuple[Hashable, int]] = Counter()
        self._next: dict[Meeting, Meeting] = {}
        self._traced_in: dict[Hashable, int] = {}

    def join(self, rank: int, call: Collective, time: float) -> tuple[Meeting, bool]:
        """Also whether the other end of a transfer is not traced."""
        members = self._layout.members(call, rank)
        key: Hashable = (call.group, call.channel, members[0])
        if call.peer is not None:
            peer = members[call.peer]
            members = (rank, peer) if call.kind == "send" else (peer, rank)
            key = (key, members)
        elif call.kind == "recv":
            members, key = (rank,), (key, rank)
        if key not in self._traced_in:
            self._traced_in[key] = len(self._traced.intersection(members))
        queue, number = self._queues[key], self._made[key, rank]
        self._made[key, rank] += 1
        seconds = self._durations.of_call(call, members, self._layout.mesh)
        if number == len(queue):
            queue.append(Meeting(seconds, self._traced_in[key], queue[-1] if queue else None))
            if number:
                self._next[queue[-2]] = queue[-1]
        meeting = queue[number]
        if meeting.end is None:
            meeting.seconds, meeting.ready = max(meeting.seconds, seconds), max(meeting.ready, time)
            meeting.missing -= 1
            self._settle(meeting)
        return meeting, call.peer is not None and self._traced_in[key] == 1

    def _settle(self, meeting: Meeting | None) -> None:
        while meeting and meeting.end is None and meeting.missing <= 0:
            free = meeting.previous.end if meeting.previous else 0.0
            if free is None:
                return
            meeting.end = max(meeting.ready, free) + meeting.seconds
            meeting = self._next.get(meeting)

    def force(self, meeting: Meeting) -> None:
        """Let it go ahead with the members that have come."""
        first = meeting
        first.missing = 0
        while first.previous and first.previous.end is None:
            first = first.previous
            first.missing = 0
        self._settle(first)


class _Player:
    def __init__(self, rank: int, meetings: _Meetings, durations: Durations) -> None:
        self._rank, self._meetings, self._durations = rank, meetings, durations
        self._clocks: dict[int, Clock] = defaultdict(Clock)
        self._events: dict[int, Clock] = {}
        self._host = 0.0
        #: When each of the latest kernels ends.
        self._launched = deque([0.0] * _MAX_AHEAD, _MAX_AHEAD)
        #: Until about then, collectives take SMs and bandwidth from the kernels.
        self._busy_until = 0.0
        self.played = Played()

    def play(self, tape: Tape) -> Iterator[Meeting]:
        """Play the rank's tape, and yield each call whose end it must know before it can go on."""
        clocks, first, last = self._clocks, tape.boundaries[0], len(tape.entries) - 1
        calls: dict[int, tuple[Collective, Meeting]] = {}
        for index, entry in enumerate(tape.entries):
            if type(entry) is Kernel:
                self._run(entry)
            elif type(entry) is Start:
                calls[entry.number] = self._start(entry)
            elif type(entry) is Wait and (made := calls.pop(entry.number, None)):
                while made[1].end is None:
                    yield made[1]
                self._hold(entry.stream, Clock(made[1].end, made))
            elif type(entry) is Record:
                self._events[entry.event] = clocks[entry.stream]
            elif type(entry) is Await and entry.event in self._events:
                self._hold(entry.stream, self._events[entry.event])
            elif type(entry) is Sync:
                self._synchronise(entry)
            elif type(entry) is Boundary:
                before, now = self.played, self._reached(MAIN_STREAM)
                before.end = now
                if index < last:
                    earlier = (*before.earlier, now - before.start) if index > first else ()
                    self.played = Played(start=now, earlier=earlier, first=index)
            self.played.times.append(clocks[MAIN_STREAM].time)

    def _reached(self, stream: int, until: float = math.inf) -> float:
        """Return when the stream can start what the host launches now."""
        now, cause = self._clocks[stream]
        if (host := min(self._host, until)) <= now:
            return now
        self._clocks[stream] = Clock(host, cause)
        if stream == MAIN_STREAM:
            self.played.idle += host - now
        return host

    def _run(self, kernel: Kernel) -> None:
        durations, stream = self._durations, kernel.stream
        self._host = max(self._host + kernel.launch * durations.host, self._launched[0])
        if stream == HOST:
            self._host += durations.on_host(kernel.work)
            return
        start = self._reached(stream)
        end = start + durations.of_kernel(kernel.work)
        if self._busy_until > start and kernel.work.kind != "host copy":
            end += durations.overlap * (min(end, self._busy_until) - start)
        self._clocks[stream] = Clock(
            end, None if stream == MAIN_STREAM else self._clocks[stream][1]
        )
        self._launched.append(end)
        self.played.kernels.append((kernel, start, end))

    def _start(self, start: Start) -> tuple[Collective, Meeting]:
        self._host += start.launch * self._durations.host
        now = self._reached(start.stream)
        meeting, lacks_a_peer = self._meetings.join(self._rank, start.call, now)
        if start.call.peer is None:
            self._busy_until = max(self._busy_until, now) + meeting.seconds
        self.played.calls.append((start.call, meeting))
        self.played.lacks_a_peer |= lacks_a_peer
        return self.played.calls[-1]

    def _synchronise(self, sync: Sync) -> None:
        self._host += sync.launch * self._durations.host
        if sync.event is not None:
            until = self._events.get(sync.event, Clock())
        elif sync.stream is not None:
            until = self._clocks[sync.stream]
        else:
            until = max(self._clocks.values(), key=lambda each: each.time)
        if until.time > self._host:
            self._hold(MAIN_STREAM, until)
            self._host = until.time + _SYNC_SECONDS

    def _hold(self, stream: int, until: Clock) -> None:
        if (now := self._reached(stream, until.time)) >= until.time:
            return
        self._clocks[stream] = until
        if stream == MAIN_STREAM:
            call, meeting = until.cause or (None, None)
            is_transfer = call is not None and call.peer is not None
            bubble = max(meeting.ready - now, 0) if meeting and is_transfer else 0
            self.played.stalls.append(Stall(until.time - now, call, bubble))
