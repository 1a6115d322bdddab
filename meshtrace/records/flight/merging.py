"""Join a folder of dumps into a trace, and say what is wrong with the job and with the dumps."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from meshtrace.errors import UsageError
from meshtrace.ir import Schedule, Trace
from meshtrace.ir.finding import Problem
from meshtrace.records.flight.calls import Calls, Sighting
from meshtrace.records.flight.folders import Folder, read_folder
from meshtrace.records.flight.groups import groups_of, world_size_of
from meshtrace.records.flight.mismatches import Disagreement, find_disagreements
from meshtrace.records.flight.problems import (
    MAX_ROWS,
    CallsDiffer,
    Culprit,
    DumpsLacking,
    DumpsWrapped,
    Hung,
    Wait,
)
from meshtrace.records.flight.waits import Hang, Meeting, Reason, find_hang


def merge_dumps(
    folder: Path, against: Trace | None, progress: Callable[[str], None]
) -> tuple[Trace, tuple[Problem, ...]]:
    """Return the trace of a folder of dumps, and its problems.

    The trace has one schedule: that of the first culprit, or else of the first rank.
    """
    read = read_folder(folder, progress)
    summaries = read.summaries
    world_size = max(world_size_of(summaries), max(read.damaged, default=0) + 1)
    if against is not None:
        is_listed = any(each.groups and not each.is_gloo for each in summaries.values())
        if against.world_size < world_size or (is_listed and against.world_size > world_size):
            raise UsageError(
                f"the trace of {against.program} has {against.world_size:,} ranks, and the dumps "
                f"are of {world_size:,}. Trace the command that the job was started with."
            )
        world_size = against.world_size
    if not any(each.last >= 0 or each.status for each in summaries.values()):
        raise UsageError(
            f"the dumps in {folder} hold no call. The recorder is on only if TORCH_FR_BUFFER_SIZE "
            "is above 0 when the job starts."
        )
    groups = groups_of(summaries, world_size)
    calls = Calls(read.paths, groups, world_size, against)
    disagreements, hang = find_disagreements(summaries, groups), find_hang(summaries, groups)
    problems: list[Hung | CallsDiffer] = [_calls_differ(d, calls) for d in disagreements[:MAX_ROWS]]
    involved = {rank for each in disagreements for rank in each.group.members}
    if hang and not (involved and hang.culprits.keys() <= involved):
        problems.append(_hung(hang, read, calls))
    shown = min(
        (n for each in problems for n in each.culprits if n in summaries), default=min(summaries)
    )
    collectives = tuple(filter(None, map(calls.collective, calls.entries(shown))))
    trace = Trace(
        recorded=True,
        from_dumps=True,
        program=against.program if against else folder.resolve().name,
        mesh={"world": world_size},
        traced_ranks=tuple(summaries),
        schedules=(Schedule((shown,), collectives, finished=not problems),),
    )
    return trace, (*problems, *_flaws(read, world_size, folder))


def _calls_differ(found: Disagreement, calls: Calls) -> CallsDiffer:
    sides = [(list(side), calls.sighting(*min(side.items()))) for side in found.sides[:MAX_ROWS]]
    return CallsDiffer(found.culprits, sides)


def _hung(hang: Hang, read: Folder, calls: Calls) -> Hung:
    def standing(rank: int, awaited: Sequence[int] = ()) -> Sighting:
        """Of a batch, this is a transfer with one of the ``awaited`` ranks."""
        call = hang.standing[rank]
        peers = {at: calls.peer_of(rank, at) for at in call.places}
        seen = calls.sighting(rank, next((at for at in peers if peers[at] in awaited), call.place))
        return replace(seen, step=None) if call.is_presumed else seen

    def culprit(rank: int, reason: Reason) -> Culprit:
        place = read.summaries[rank].last
        last = calls.sighting(rank, place) if place >= 0 else None
        return Culprit(rank, reason, standing(rank) if rank in hang.standing else None, last)

    def wait(meetings: Sequence[Meeting]) -> Wait:
        ranks = sorted(rank for each in meetings for rank in each.calls)
        absent = sorted({rank for each in meetings for rank in each.absent})
        at = standing(ranks[0], next(each.absent for each in meetings if ranks[0] in each.calls))
        return Wait(ranks, absent, at, len({each.group for each in meetings}))

    rows: dict[Hashable, list[Meeting]] = defaultdict(list)
    for distance, layer in enumerate(hang.chain):
        # The call that a culprit should have come to next is told first.
        for meeting in sorted(
            layer, key=lambda m: (len(m.absent), min(c.place for c in m.calls.values()))
        ):
            call = next(iter(meeting.calls.values()))
            # Sibling groups share a description. gloo gives all groups the same one.
            alike = (meeting.group.description, len(meeting.group.members), call.kind, call.peer)
            is_circle = hang.culprits.keys() >= meeting.calls.keys()
            rows[distance, alike, call.number * (call.peer is None), is_circle and meeting].append(
                meeting
            )
    with_dumps = [each for each in hang.culprits.items() if each[0] in read.summaries]
    return Hung(
        culprits=hang.culprits,
        waiting=[rank for rank in hang.standing if rank not in hang.culprits],
        shown=[culprit(*each) for each in with_dumps[:MAX_ROWS]],
        chain=[wait(meetings) for meetings in list(rows.values())[:MAX_ROWS]],
        is_gloo=any(each.is_gloo for each in read.summaries.values()),
        is_nccl2=any(each.is_nccl2 for each in read.summaries.values()),
    )


def _flaws(read: Folder, world_size: int, folder: Path) -> Iterator[Problem]:
    missing = sorted(set(range(world_size)) - read.summaries.keys() - read.damaged.keys())
    if missing or read.damaged:
        yield DumpsLacking(missing, dict(sorted(read.damaged.items())), folder)
    if dropped := {rank: each.dropped for rank, each in read.summaries.items() if each.dropped}:
        yield DumpsWrapped(list(dropped), max(dropped.values()))
