"""What the supervisor needs of a team, and how many ranks this machine has room for."""

from abc import ABC, abstractmethod
from pathlib import Path

import psutil

from meshtrace.errors import UsageError
from meshtrace.tracing.failures.failure import Failure
from meshtrace.tracing.plans import Plan
from meshtrace.tracing.processes.loaders import Loader
from meshtrace.tracing.processes.ranks import RankProcess
from meshtrace.tracing.results import RankResult, Run

#: What a rank needs beyond the pages that it shares with the server, before any weights.
RANK_BYTES = 200 << 20


def free_memory() -> int:
    """Return the bytes that are available, within the limit of a container."""
    available: int = psutil.virtual_memory().available
    try:
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return available


class Team(ABC):
    def __init__(self, loader: Loader, plan: Plan, timeout: float) -> None:
        self.loader, self.plan, self.timeout = loader, plan, timeout
        self.ranks: dict[int, RankProcess] = {}
        #: Why no rank could be started, if so.
        self.refusal: UsageError | None = None

    @property
    def running(self) -> dict[int, RankProcess]:
        ranks = self.ranks.items()
        return {n: r for n, r in ranks if not (r.done or r.is_paused) and r.is_alive}

    @property
    def results(self) -> dict[int, RankResult]:
        return {n: rank.result for n, rank in sorted(self.ranks.items()) if rank.result}

    @property
    def failures(self) -> dict[int, Failure]:
        """The failures in the traced steps."""
        return {n: r.failure for n, r in sorted(self.ranks.items()) if r.failure and not r.result}

    @property
    def busy(self) -> int:
        """How many cores its ranks keep busy."""
        return len(self.running)

    @property
    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def start(self, idle_cores: int, *, is_first: bool) -> int:
        """Start the ranks that are due, and return how many. No team is ahead of the first."""

    @abstractmethod
    def update(self) -> None:
        """Act on what the ranks have sent."""

    @abstractmethod
    def _run(self) -> Run: ...

    def status(self) -> str:
        number, rank = next(iter(self.running.items()))
        done = len(self.ranks) - len(self.running)
        count = f"; {done} of {len(self.ranks)} ranks are done" if done else ""
        return f"{self.plan.name}: rank {number} is {rank.activity.text}{count}"

    def outcome(self) -> Run | UsageError:
        """Return the run, or an error if a failure is no fault of the user's job."""
        for number, failure in sorted(self.failures.items(), key=lambda e: e[1].kind != "lacks"):
            if error := failure.as_our_error(self.plan.name, f"rank {number}"):
                return error
        return self.refusal or self._run()

    def close(self) -> None:
        for rank in self.ranks.values():
            rank.child.kill()
        for rank in self.ranks.values():
            rank.child.close()
