"""Finds where an epoch ends among a run's steps. This loads no torch."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from meshtrace.loop_checks.resume.facts import StepFacts
from meshtrace.loop_checks.resume.places import MAX_SHIFT

#: So many steps of the epoch after that of the save are compared.
COMPARED = 3
#: So many more may be taken through the other loaders of an epoch that has several.
_IN_OTHER_LOADERS = 24
_EPOCH = re.compile(r"(.*\.)?(cur_|current_)?epoch(_id|_idx)?")


class Hold(NamedTuple):
    """Why the first run is held: it has saved after this step."""

    step: int
    is_mid_epoch: bool


def most_steps(traced: int) -> int:
    """Return how many steps either run may take after the save.

    Those are the traced ones, those in which a wrong place is sought, those that use up a queue of
    prefetched batches, those of the epoch's other loaders, and the next epoch's.
    """
    return max(traced, COMPARED) + 2 * (MAX_SHIFT + 1) + _IN_OTHER_LOADERS + COMPARED + 1


def loaders_of(steps: Sequence[StepFacts]) -> list[int]:
    """Return the keys of the loaders that all these steps read on in."""
    keys = [key for key in steps[0].fetched if all(key in each.fetched for each in steps)]
    pairs = list(itertools.pairwise(steps))
    return [
        key for key in keys if all(a.fetched[key].place < b.fetched[key].place for a, b in pairs)
    ]


def shared_loops(before: StepFacts, after: StepFacts) -> int:
    """Return how many loops, from the outermost on, have not begun anew between two steps."""
    pairs = zip(before.loops, after.loops, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0].number == pair[1].number, pairs)))


def epoch_loop(steps: Sequence[StepFacts]) -> int | None:
    """Return the depth of the innermost loop that outlasts a step, if it lies inside another."""
    shared = max(itertools.starmap(shared_loops, itertools.pairwise(steps)), default=0)
    return shared - 1 if shared > 1 else None


def is_mid_epoch(steps: Sequence[StepFacts]) -> bool:
    """Return whether the last of these steps belongs to the same epoch as the one before it."""
    if len(steps) < 2:
        return False
    before, after = steps[-2:]
    if outer_loop(before, after) is not None:
        return True
    if before.fetched.keys() & after.fetched.keys():
        return bool(loaders_of([before, after]))
    return epoch_loop(steps) == shared_loops(before, after) - 1


def next_epoch(steps: Sequence[StepFacts], loader: int | None) -> int | None:
    """Return how many steps come before a loader begins anew, or else the innermost loop."""
    depth, place = epoch_loop(steps), None
    for number, step in enumerate(steps):
        if loader is None:
            if number and depth and shared_loops(steps[number - 1], step) <= depth:
                return number
        elif fetch := step.fetched.get(loader):
            # A restart may take the rest of its first epoch from a loader of its own.
            is_new = number and steps[0].fetched if place is None else fetch.place <= place
            if is_new:
                return number
            place = fetch.place
    return None


def _epochs_gained(before: StepFacts, after: StepFacts) -> list[int]:
    names = filter(_EPOCH.fullmatch, before.counters)
    return [after.counters.get(each, -1) - before.counters[each] for each in names]


def keeps_its_epoch(before: StepFacts, after: StepFacts) -> bool | None:
    """Return whether the script's variables for the epoch have stayed, or None if it has none."""
    return not any(gains) if (gains := _epochs_gained(before, after)) else None


def begins_a_stage(before: StepFacts, after: StepFacts) -> bool:
    """Return whether the script has begun to count its epochs anew."""
    return any(each < 0 for each in _epochs_gained(before, after))


def outer_loop(before: StepFacts, after: StepFacts) -> int | None:
    """Return the depth of the loop over epochs, if a step is in another loader of the same epoch.

    Only ``for`` loops may lie between the two, such as one over shards.
    """
    is_kept = keeps_its_epoch(before, after)
    if is_kept is False or not (is_kept or before.has_own_loops):
        return None
    depths = reversed(range(shared_loops(before, after)))
    depth = next((each for each in depths if _is_in_one_round(before, after, each)), None)
    if depth is None or len(after.loops) < depth + 2:
        return None
    return depth if all(each.number for each in after.loops[depth + 1 : -1]) else None


def _is_in_one_round(before: StepFacts, after: StepFacts, depth: int) -> bool:
    shared = shared_loops(before, after)
    if depth < shared and (left := before.loops[depth].left) is not None:
        return left == after.loops[depth].left
    return any(each.number for each in before.loops[depth + 1 : shared])


def next_round(steps: Sequence[StepFacts], start: int, depth: int) -> int | None:
    """Return how many steps come before the round of a loop that follows that of ``start``."""
    later = range(start + 1, len(steps))
    return next((n for n in later if not _is_in_one_round(steps[start], steps[n], depth)), None)
