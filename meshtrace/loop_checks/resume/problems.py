"""``wrong-resume``."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.traces import Checkpoint
from meshtrace.loop_checks.resume.facts import Label

Fault = Literal[
    "not saved",
    "not loaded",
    "as new",
    "one rank",
    "a share",
    "other state",
    "stale",
    "replaced",
    "value",
    "rate",
    "first rate",
    "scheduler",
    "scheduler in doubt",
    "batch",
    "order",
    "first order",
    "drawn batch",
    "starts over",
    "skips again",
    "skips rounds",
    "next epoch",
    "counter",
    "generator",
    "a peer's generator",
]
#: A fault, with what its headline needs.
Found = tuple[Fault, *tuple[object, ...]]
_STARTS_OVER = "the data starts over: step {0:,} gets the batch of step 1 after the restart"
_LOST_PLACE = (
    "{0} has made {1:,} steps after the restart, and {2:,} without one, so later learning rates"
)
_HEADLINES: dict[Fault, str] = {
    "not saved": "{what} is not saved",
    "not loaded": "{what} is saved, but not loaded",
    "as new": "{what} starts from its first value again after the restart",
    "one rank": "{what} is saved from rank {0} alone, although ranks differ in it",
    "a share": "{what} is not saved: the checkpoint has only rank {0}'s share of the optimizer",
    "other state": "{what} is loaded from the saved {0}",
    "stale": "{what} is saved as it was after step {0:,}",
    "replaced": "{what} is no longer updated after the restart",
    "value": "{what} has another value after the restart{0}",
    "rate": "the learning rate of step {0:,} is {1:g} after the restart, and {2:g} without one",
    "first rate": "the learning rate starts over: it is {0:g} again, as in step {1}",
    "scheduler": f"{_LOST_PLACE} will differ",
    "scheduler in doubt": f"{_LOST_PLACE} may differ",
    "batch": "step {0:,} gets another batch after the restart",
    "order": "step {0:,} gets another batch after the restart, as its epoch has another order",
    "drawn batch": "step {0:,} gets another batch after the restart",
    "starts over": _STARTS_OVER,
    "first order": _STARTS_OVER,
    "skips again": "after the restart, the next {0} skips its first {1} too",
    "skips rounds": "after the restart, the loop over shards or epochs skips its first {0} again",
    "next epoch": "after the restart, the next {0} begins with the wrong batches",
    "counter": "the step count is not restored: {0} is {1:,} after the restart, and {2:,} "
    "without one",
    "generator": "the random state is not restored: {0} goes on from elsewhere after the restart",
    "a peer's generator": "the random state is that of another rank: {0} goes on as on rank {1}",
}
_WARNINGS = ("generator", "a peer's generator", "scheduler in doubt", "drawn batch")
_POSITION = "Save the epoch and the loader's position, and go on from there after the load."
_ORDER = (
    "Restore the epoch and seed the shuffle by it, or save the sampler's generator. Under "
    "Accelerate, pass use_seedable_sampler=True."
)
_SCHEDULER = (
    "Save the scheduler's state_dict after its step(), and load it again. Make the scheduler "
    "before the load."
)
_REMEDIES: dict[Fault, str] = {
    "not saved": "Add its state_dict to the checkpoint, and load it again.",
    "not loaded": "Load it with load_state_dict or copy_, after anything else that sets it.",
    "as new": "If it is saved as numbers, load those into it with copy_. Otherwise save it too.",
    "one rank": "Gather it before the save, or let each rank save its own, under another key or in "
    "another file.",
    "a share": "Gather the state before the save, or let each rank save and load its own.",
    "other state": "Check which state_dict is loaded into it, and that nothing "
    "overwrites it afterwards.",
    "stale": "The checkpoint holds a copy from an earlier step. Take the state_dict at the save.",
    "replaced": "The load puts a new tensor in its place, and the optimizer keeps the old one. "
    "Load into the old tensor: use copy_, and no assign=True. Or load before the optimizer "
    "and DDP are made.",
    "value": "Save it with the rest, and load it again.",
    "rate": _SCHEDULER,
    "first rate": "Save the scheduler or the count of steps that sets the rate, and load it again.",
    "scheduler": _SCHEDULER,
    "scheduler in doubt": f"This is only a warning, since this run may not notice. {_SCHEDULER}",
    "batch": f"{_POSITION} Or save only at the end of an epoch. A shuffle's seed must follow from "
    "the epoch, and a stream's shuffle buffer must be saved too.",
    "order": _ORDER,
    "first order": _ORDER,
    "drawn batch": "This is only a warning, since random numbers may be the cause. If they choose "
    "the samples, use a generator whose seed follows from the epoch. If they only augment them, "
    "nothing needs to change.",
    "starts over": _POSITION,
    "skips again": "Skip batches only once: test for the place of the save, or reset the number of "
    "batches to skip after its first use.",
    "skips rounds": "Start that loop at the saved index only once, and at 0 from then on.",
    "next epoch": "Skip batches only in the epoch of the save, and let the next one start at its "
    "first. A shuffle's seed must follow from the epoch.",
    "counter": "Save it, and start the loop at the step after it.",
    "generator": "This is only a warning: the job goes on with other random numbers. To repeat "
    "them, save that state too.",
    "a peer's generator": "This is only a warning: the ranks now draw the same numbers. Let each "
    "save and load its own state, or seed it by the rank and the step.",
}
_FRESH_OPTIMIZER = (
    "The load does not read it. dcp.load fills only the entries that it is given, and a new "
    "optimizer has none: use get_optimizer_state_dict and set_optimizer_state_dict."
)


@dataclass(frozen=True, slots=True)
class WrongResume(Problem):
    fault: Fault
    checkpoint: Checkpoint
    #: The figures and names that its headline takes.
    details: Sequence[object]
    #: How many ranks of the restart were traced.
    traced: int
    labels: dict[Label, None] = field(default_factory=dict)
    ranks: set[int] = field(default_factory=set)
    #: Whether the load has not even read it.
    was_skipped: bool = False

    code = "wrong-resume"

    def finding(self) -> Finding:
        checkpoint, first = self.checkpoint, next(iter(self.labels), None)
        headline = _HEADLINES[self.fault].format(*self.details, what=first)
        if self.fault == "not loaded" and len(self.ranks) < self.traced:
            headline += f" on rank {min(self.ranks)}"
        if len(self.labels) > 1:
            headline += f" (and {len(self.labels) - 1:,} more)"
        is_fresh = self.fault == "not loaded" and self.was_skipped and first and first.key
        lines = [
            headline,
            f"  The job {checkpoint}.",
            f"  {_FRESH_OPTIMIZER if is_fresh else _REMEDIES[self.fault]}",
        ]
        is_the_saves = self.fault in ("not saved", "one rank", "a share", "stale")
        finding = Finding.of(
            self.code,
            "\n".join(lines),
            # Only a rank that saves looks at its schedulers.
            ranks=() if self.fault in ("scheduler", "scheduler in doubt") else self.ranks,
            source=checkpoint.saved_at if is_the_saves else checkpoint.loaded_at,
        )
        return msgspec.structs.replace(
            finding,
            severity="warning" if self.fault in _WARNINGS else "error",
            module=first.name.rpartition(".")[0]
            if first and first.kind in ("weight", "buffer")
            else None,
        )
