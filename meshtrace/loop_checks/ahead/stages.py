"""Reads a running loop over a few stages, such as a list of settings, once for each stage."""

import ast
import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import NamedTuple

from torch import nn

from meshtrace._torch import frames
from meshtrace.loop_checks.ahead.aliases import assignments_in
from meshtrace.loop_checks.ahead.members import UNKNOWN
from meshtrace.loop_checks.ahead.sources import running_frames
from meshtrace.loop_checks.ahead.spots import MAX_SPOTS, running_loops
from meshtrace.loop_checks.ahead.values import MAX_ENTRIES, Values
from meshtrace.loop_checks.ahead.walk import Place, Spot, spots_in, unpacked
from meshtrace.tracing.following.syntax import body_of
from meshtrace.tracing.later.iterators import copy_of
from meshtrace.tracing.later.leaving import iterators_in


class Stages(NamedTuple):
    """What the present round of a loop may run, and what each later round may."""

    loop: ast.For
    now: list[Spot]
    later: Iterator[list[Spot]]


def stages_ahead(values: Values) -> Iterator[Stages]:
    """Yield those of each running loop whose next items are known."""
    for frame in running_frames():
        here = Place(values, {}, (frame.f_code,), line=frame.f_lineno)
        loops = running_loops(body_of(frame.f_code) or (), here)
        for loop, rest in zip(loops, iterators_in(frame), strict=False):
            items = list(itertools.islice(copy_of(rest) or (), MAX_ENTRIES))
            if items and isinstance(loop, ast.For):
                later = (_round(frame, loop, values, dict(unpacked(loop.target, e))) for e in items)
                yield Stages(loop, _round(frame, loop, values, {}), later)


def _round(
    frame: FrameType, loop: ast.For, values: Values, given: Mapping[str, object]
) -> list[Spot]:
    """A variable that the body assigns in one place is worked out anew, unless it is a model."""
    variables = dict(frames.variables_of(frame))
    anew = {
        name: UNKNOWN
        for name, (source, *others) in assignments_in(loop.body).items()
        if source
        and not others
        and not (isinstance(source, ast.Call) and issubclass(type(variables.get(name)), nn.Module))
    }
    settled = {*anew, *dict(unpacked(loop.target, UNKNOWN))}
    scope = ChainMap({**anew, **given}, variables, frame.f_globals)
    replaced = {n: (frame.f_globals[n], each) for n, each in given.items() if n in frame.f_globals}
    changing = {name: kind for name, kind in values.changing.items() if name not in settled}
    place = Place(Values(values.step, changing, {}, replaced), scope, (frame.f_code,), depth=1)
    spots = itertools.islice(spots_in(loop.body, place), MAX_SPOTS)
    return [each for each in spots if not each.place.when.is_dead]
