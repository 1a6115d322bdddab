"""The script of a job: whatever its launcher has handed over, until it has taken its steps."""

from meshtrace.tracing.rank import Rank
from meshtrace.workloads.launchers.handover import handed_over_main
from meshtrace.workloads.script_errors import explained
from meshtrace.workloads.warm_imports import point_copies_at_patches


def run(rank: Rank) -> None:
    rank.process.say("setting up")
    with rank.watched(), rank.recording(), explained():
        point_copies_at_patches()
        try:
            with rank.process.ending_children():
                _kept.append(handed_over_main()())
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise


#: The script's globals. Freeing a DDP model whose group was destroyed can hang.
_kept: list[object] = []
