"""Finds where an epoch ends among a run's steps. This loads no torch."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from meshtrace.loop_checks.resume.facts import StepFacts
from meshtrace.loop_checks.resume.places import MAX_SHIFT

#: So many steps of the epoch after that of the save are compared.
COMPARED = 3


class Hold(NamedTuple):
    """Why the first run is held: it has saved after this step."""

    step: int
    is_mid_epoch: bool


def most_steps(traced: int) -> int:
    """Return how many steps either run may take after the save.

    Those are the traced ones, those in which a wrong place is sought, those that use up a queue of
    prefetched batches, and the next epoch's.
    """
    return max(traced, COMPARED) + 2 * (MAX_SHIFT + 1) + COMPARED + 1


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
    if before.fetched.keys() & after.fetched.keys():
        return bool(loaders_of([before, after]))
    return epoch_loop(steps) == shared_loops(before, after) - 1


def next_epoch(steps: Sequence[StepFacts], loader: int | None) -> int | None:
    """Return how many steps come before a new epoch. Without a loader, the loops tell that."""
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
