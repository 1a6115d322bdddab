"""The live tensors of a steady step: what they take over time, and which make the peak."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from meshtrace.estimating.taping.tape import USES, Allocate, Free, Kernel, Tape
from meshtrace.ir.collective import Phase
from meshtrace.ir.estimates import Holder, Use
from meshtrace.ir.modules import common_module

_MAX_HOLDERS = 12


@dataclass(frozen=True)
class Peak:
    bytes: int
    phase: Phase
    uses: dict[Use, int]
    holders: tuple[Holder, ...]
    #: Live bytes after each entry of the tape.
    levels: list[int]


def peak_of(tape: Tape) -> Peak:
    sizes = {entry.buffer: entry.bytes for entry in tape.entries if type(entry) is Allocate}
    changes = (
        each.bytes if type(each) is Allocate else -sizes[each.buffer] if type(each) is Free else 0
        for each in tape.entries
    )
    levels = list(itertools.accumulate(changes))
    at = max(range(tape.boundaries[-2], len(levels)), key=levels.__getitem__)
    so_far = tape.entries[: at + 1]
    freed = {entry.buffer for entry in so_far if type(entry) is Free}
    alive = [entry for entry in so_far if type(entry) is Allocate and entry.buffer not in freed]
    phases = (entry.place.phase for entry in tape.entries[at:] if type(entry) is Kernel)
    uses = {use: sum(each.bytes for each in alive if each.use == use) for use in USES}
    return Peak(levels[at], next(phases, "forward"), uses, _holders(alive), levels)


def _holders(alive: list[Allocate]) -> tuple[Holder, ...]:
    """Return the lines whose tensors are live at the peak.

    Layers that differ only in their numbers count as one.
    """
    alike: dict[object, list[Allocate]] = defaultdict(list)
    for each in alive:
        names = (each.place.module or "").split(".")
        pattern = tuple("*" if name.isdecimal() else name for name in names)
        alike[each.use, pattern, each.place.source].append(each)
    holders = (
        Holder(
            sum(each.bytes for each in same),
            same[0].use,
            common_module(each.place.module for each in same) or None,
            same[0].place.source,
        )
        for same in alike.values()
    )
    largest = sorted((each for each in holders if each.bytes), key=lambda each: -each.bytes)
    return tuple(largest[:_MAX_HOLDERS])
