"""Ranks that need each other: all run at once, and one's failure ends them all."""

import dataclasses
import math
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from meshtrace.errors import UsageError
from meshtrace.ir.words import format_mesh
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.processes.client import Loader
from meshtrace.tracing.processes.supervision import Rank, give_up, poll
from meshtrace.worker.failures import Failure
from meshtrace.worker.tasks import ForEachSeat, Result, Seat

MAX_RANKS = 64
#: What a rank needs beyond the pages that it shares with the server, before any weights.
RANK_BYTES = 200 << 20
#: How long to wait for ranks that fail at the same moment.
_SETTLE_SECONDS = 0.3


def free_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        with open("/proc/meminfo") as file:
            found = re.search(r"MemAvailable:\s*(\d+) kB", file.read())
        total = int(found[1]) << 10 if found else total
        with open("/sys/fs/cgroup/memory.max") as file:
            return min(total, int(file.read()))
    except (OSError, ValueError):
        return total


def most_ranks() -> int:
    return min(MAX_RANKS, max(2, free_memory() // RANK_BYTES))


def require_room(name: str, mesh: Mapping[str, int]) -> None:
    world_size = math.prod(mesh.values())
    if world_size > (most := most_ranks()):
        smaller = ",".join(f"{axis}={min(size, 2)}" for axis, size in mesh.items())
        raise UsageError(
            f"{name} needs {world_size:,} real processes for the mesh {format_mesh(mesh)}, and "
            f"this machine has room for {most}. Use a smaller mesh, such as --mesh {smaller}."
        )


def run_team(
    loader: Loader[Any],
    task: ForEachSeat[Result],
    mesh: Mapping[str, int],
    *,
    timeout: float,
    progress: Progress,
    network: bool = False,
    should_stop: Callable[[list[Rank[Result]]], bool] = lambda ranks: False,
) -> list[Rank[Result]]:
    """Perform a task on each rank of the mesh, until all end or one fails.

    Only culprits keep their failure; a rank that was merely left waiting has none.
    """
    ranks: list[Rank[Result]] = []
    view = loader.new_team(network=network)  # Real ranks see each other's files at once.
    try:
        seats = (Seat(dict(mesh), number, timeout) for number in range(math.prod(mesh.values())))
        ranks += (Rank(loader, task(seat), view) for seat in seats)
        deadline = time.monotonic() + timeout
        while not all(rank.done for rank in ranks):
            poll(ranks)
            if failures_of(ranks):
                _find_culprits(ranks)
                break
            if should_stop(ranks):
                break
            if time.monotonic() > deadline:
                _time_out(ranks, timeout)
                break
            if running := [rank for rank in ranks if not rank.done]:
                progress(f"{len(running)} gloo ranks at work, one is {running[0].activity.text}")
    finally:
        loader.end_ranks()
    return ranks


def failures_of(ranks: Sequence[Rank[Any]]) -> dict[int, Failure]:
    return {number: rank.failure for number, rank in enumerate(ranks) if rank.failure}


def results_of(ranks: Sequence[Rank[Result]]) -> list[Result]:
    """For a team in which no rank failed or was stopped."""
    return [cast(Result, rank.result) for rank in ranks]


def _find_culprits(ranks: Sequence[Rank[Any]]) -> None:
    """Wait for the others to fail too, and excuse those that only lost a peer."""

    def has_culprit() -> bool:
        return not all(failure.peer_is_gone for failure in failures_of(ranks).values())

    start = time.monotonic()
    while not all(rank.done for rank in ranks):
        if time.monotonic() - start > _SETTLE_SECONDS * (1 if has_culprit() else 10):
            break
        poll(ranks, _SETTLE_SECONDS / 3)
    for rank in ranks if has_culprit() else ():
        if rank.failure and rank.failure.peer_is_gone:
            rank.failure = None


def _time_out(ranks: Sequence[Rank[Any]], timeout: float) -> None:
    """Blame the ranks that are not waiting for a peer; if all are, blame them all."""
    stuck = [rank for rank in ranks if not rank.done]
    finished = tuple(number for number, rank in enumerate(ranks) if rank.done)
    give_up(stuck, timeout)
    all_wait = all(rank.was_waiting for rank in stuck)
    for rank in stuck:
        if all_wait and rank.failure:
            rank.failure = dataclasses.replace(rank.failure, all_waited_for=finished)
        elif rank.was_waiting:
            rank.failure = None
