"""Where each step lies in a rank's schedule, and so which step and phase a call is in."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from meshtrace.ir import Collective


@dataclass
class Step:
    #: Places in the schedule: its first call, and the first one after its last backward.
    start: int
    update: int | None = None
    #: The place of its first forward with gradients, which an evaluation may come before.
    training: int | None = None
    #: Whether a module or a compiled region ran its forward, and not just ops.
    has_modules: bool = True
    backwards: int = 0
    #: How many forwards without gradients came before its first with them.
    forwards: int = 0
    is_done: bool = False


def labelled(calls: Sequence[Collective], steps: Sequence[Step]) -> list[Collective]:
    found = []
    for number, (step, after) in enumerate(itertools.pairwise([Step(0), *steps, Step(len(calls))])):
        for index, call in enumerate(calls[step.start : after.start], step.start):
            is_update = step.update is not None and index >= step.update
            phase = "update" if is_update else call.phase if number else "forward"
            found.append(msgspec.structs.replace(call, step=number, phase=phase))
    return found


def by_kind(
    calls: Sequence[Collective], steps: Sequence[Step]
) -> tuple[list[Sequence[Collective]], list[int]]:
    """Return the calls of each kind of step, with their phases, and each step's kind."""
    kinds: dict[tuple[int | None, tuple[Collective, ...]], int] = {}
    numbers: list[int] = []
    last = None
    for step, after in itertools.pairwise([Step(0), *steps, Step(len(calls))]):
        update = None if step.update is None else step.update - step.start
        own = (update, tuple(calls[step.start : after.start]))
        # Replayed calls are the same objects, which are quicker to compare than to hash.
        numbers.append(numbers[-1] if own == last else kinds.setdefault(own, len(kinds)))
        last = own
    return [_with_phases(*each) for each in kinds], numbers


def _with_phases(update: int | None, calls: Sequence[Collective]) -> list[Collective]:
    later = () if update is None else calls[update:]
    return [*calls[:update], *(msgspec.structs.replace(each, phase="update") for each in later)]
