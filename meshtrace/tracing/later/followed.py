"""What a rank reports of the steps that it has followed. This loads no torch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from meshtrace.ir import Collective
from meshtrace.ir.traces import Milestone

#: How long a loop is followed, and how much longer its ending may take.
LOOP_SECONDS, ENDING_SECONDS = 60.0, 30.0


@dataclass(frozen=True, kw_only=True)
class Followed:
    #: The calls of each kind of step, and the kind of the set-up and of each step.
    kinds: Sequence[tuple[Collective, ...]] = ()
    steps: Sequence[int] = ()
    mesh: Mapping[str, int]
    mesh_ranks: tuple[int, ...] | None = None
    updates: int
    #: How many of its forwards were replayed.
    replayed: int
    #: Whether the script ran to its end.
    has_ended: bool
    #: The step after which its loop was cut short.
    left_after: int | None = None
    #: How its loops were cut in each step from then on. Equal entries mean the same cut.
    cuts: Sequence[Hashable] = ()
    #: For each cut: its step, and the skipped steps that it has added to the script's counts.
    added_steps: Sequence[tuple[int, int]] = ()
    #: The same for the rounds that it has added to the variable of a ``for`` loop.
    jumps: Sequence[tuple[int, int]] = ()
    #: The line of a loop whose later stages were not run.
    skipped_stages: str | None = None
    met: Sequence[Milestone] = ()
    #: Why it went no further, if that is no fault of the job's.
    obstacle: str | None = None
    #: Whether DDP's ``join()`` lets its ranks take different numbers of steps.
    has_joins: bool = False
    #: Whether something had to run in full that needed what a replay had left out.
    needs_no_replays: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether every step of the real job was followed."""
        return self.has_ended and self.left_after is None
