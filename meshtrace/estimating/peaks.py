"""A rank's live tensors: the most that they take in each part of the run, and which those are."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from meshtrace.estimating.taping.tape import (
    HOST,
    USES,
    Allocate,
    Boundary,
    Free,
    Moment,
    Tape,
    TapeEntry,
)
from meshtrace.ir.estimates import Holder, Peak, Use
from meshtrace.ir.modules import common_module, module_pattern

_MAX_HOLDERS = 12


@dataclass(frozen=True)
class Live:
    #: For each part of the run, in order, and the highest of them.
    peaks: Sequence[Peak]
    peak: Peak
    step_bytes: int
    #: What is live at the highest.
    uses: dict[Use, int]
    holders: tuple[Holder, ...]
    by_module: Counter[str]
    #: Live bytes after each entry of the tape.
    levels: list[int]


def live_in(tape: Tape, saves: Container[int] = (), *, on_host: bool = False) -> Live:
    """``saves`` are the steps after which any rank saves, since others may only gather for it."""
    entries = tape.whole
    made = (each for each in entries if type(each) is Allocate)
    sizes = {each.buffer: each.bytes for each in made if (each.stream == HOST) is on_host}
    levels = list(itertools.accumulate(_change(each, sizes) for each in entries))
    highest: dict[str, int] = {}
    moments: dict[int, Moment] = {}
    moment = Moment("set-up", 0)
    for index, entry in enumerate(entries):
        if type(entry) is Moment:
            is_save = entry.what == "between steps" and entry.step in saves
            moment = Moment("save", entry.step) if is_save else entry
        elif type(entry) is Boundary and moment.what == "set-up":
            moment = Moment("step", 1)
        elif type(entry) is Allocate and sizes.get(entry.buffer):
            moments[entry.buffer] = moment
            if levels[index] > levels[highest.setdefault(moment.what, index)]:
                highest[moment.what] = index
    alive_at = {at: _alive(entries[: at + 1], moments) for at in sorted(highest.values())}
    peaks = {at: _peak(alive, moments, tape) for at, alive in alive_at.items()}
    at = max(peaks, key=levels.__getitem__, default=0)
    alive = alive_at.get(at, [])
    by_module = Counter[str]()
    for each in alive:
        by_module[module_pattern(each.place.module)] += each.bytes
    return Live(
        peaks=list(peaks.values()),
        peak=peaks.get(at, Peak("forward", None, 0, None)),
        step_bytes=levels[highest.get("step", len(tape.entries) - 1)],
        uses={use: sum(each.bytes for each in alive if each.use == use) for use in USES},
        holders=_holders(alive),
        by_module=by_module,
        levels=levels,
    )


def _change(entry: TapeEntry, sizes: dict[int, int]) -> int:
    if type(entry) is Allocate:
        return sizes.get(entry.buffer, 0)
    return -sizes.get(entry.buffer, 0) if type(entry) is Free else 0


def _alive(entries: Sequence[TapeEntry], counted: Container[int]) -> list[Allocate]:
    freed = {each.buffer for each in entries if type(each) is Free}
    made = (each for each in entries if type(each) is Allocate)
    return [each for each in made if each.buffer in counted and each.buffer not in freed]


def _peak(alive: Sequence[Allocate], moments: Mapping[int, Moment], tape: Tape) -> Peak:
    """Its line is the one that has made the most in this part of the run."""
    moment, lines = moments[alive[-1].buffer], Counter[str | None]()
    for each in alive:
        if moments[each.buffer] == moment and each.place.caller:
            lines[each.place.caller] += each.bytes
    phase = alive[-1].place.phase if moment.what == "step" else moment.what
    is_outside = phase in ("set-up", "load") or moment.step > (tape.last_step or moment.step)
    source = max(lines, key=lines.__getitem__, default=None)
    return Peak(phase, None if is_outside else moment.step, sum(e.bytes for e in alive), source)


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
