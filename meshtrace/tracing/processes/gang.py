"""Ranks that need each other: all run at once, and one's failure ends them all."""

import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from meshtrace.errors import UsageError
from meshtrace.ir.finding import blames_a_peer
from meshtrace.ir.notation import format_mesh, format_ranks
from meshtrace.tracing.processes.client import Job, Progress
from meshtrace.tracing.processes.supervision import Failure, Rank, poll

DEFAULT_TIMEOUT = 60.0
MAX_RANKS = 64
#: What a rank needs beyond the pages that it shares with the server, before any weights.
RANK_BYTES = 200 << 20
#: How long to wait for ranks that fail at the same moment.
_SETTLE = 0.3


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


def require_room(name: str, mesh: Mapping[str, int], world_size: int) -> None:
    most = min(MAX_RANKS, max(2, free_memory() // RANK_BYTES))
    if world_size > most:
        smaller = ",".join(f"{axis}={min(size, 2)}" for axis, size in mesh.items())
        raise UsageError(
            f"{name} needs {world_size:,} real processes for the mesh {format_mesh(mesh)}, and "
            f"this machine has room for {most}. Use a smaller mesh, such as --mesh {smaller}."
        )


def run_gang(
    job: Job,
    task: str,
    args: tuple[Any, ...],
    *,
    world_size: int,
    timeout: float,
    progress: Progress,
    should_stop: Callable[[list[Rank]], bool] = lambda ranks: False,
) -> list[Rank]:
    """Run ``task(report, rank, timeout, *args)`` on each rank, until all end or one fails.

    Only culprits keep a Failure as their outcome; a rank that was merely left waiting has None.
    """
    ranks: list[Rank] = []
    try:
        ranks += (Rank(job, task, number, timeout, *args) for number in range(world_size))
        deadline = time.monotonic() + timeout
        while not all(rank.done for rank in ranks):
            poll(ranks)
            if _failed(ranks):
                _settle(ranks)
                break
            if should_stop(ranks):
                break
            if time.monotonic() > deadline:
                _time_out(ranks, timeout)
                break
            running = [rank for rank in ranks if not rank.done]
            if running:
                progress(f"{len(running)} gloo ranks at work, one is {running[0].activity}")
    finally:
        job.end_ranks()
    return ranks


def _failed(ranks: list[Rank]) -> list[Rank]:
    return [rank for rank in ranks if isinstance(rank.outcome, Failure)]


def _is_victim(rank: Rank) -> bool:
    return blames_a_peer(rank.outcome.text)


def _settle(ranks: list[Rank]) -> None:
    start = time.monotonic()
    while not all(rank.done for rank in ranks):
        only_victims = all(map(_is_victim, _failed(ranks)))
        if time.monotonic() - start > (10 * _SETTLE if only_victims else _SETTLE):
            break
        poll(ranks, _SETTLE / 3)
    if not all(map(_is_victim, _failed(ranks))):
        for rank in filter(_is_victim, _failed(ranks)):
            rank.outcome = None


def _time_out(ranks: list[Rank], timeout: float) -> None:
    """Blame the ranks that are not waiting for a peer; if all are, blame them all."""
    stuck = [rank for rank in ranks if not rank.done]
    finished = [number for number, rank in enumerate(ranks) if rank.done]
    for rank in stuck:
        rank.child.ask_for_stack()
    for rank in stuck:
        rank.give_up(timeout, asked=True)
    if all(rank.waiting for rank in stuck):
        note = "It waits for a peer, as does every rank that is still running"
        if finished:
            note += f"; these ended without joining it: {format_ranks(finished)}"
        for rank in stuck:
            rank.outcome = Failure(
                "rank-timeout", f"{rank.outcome.text}\n  {note}.", rank.outcome.source
            )
    else:
        for rank in stuck:
            if rank.waiting:
                rank.outcome = None
