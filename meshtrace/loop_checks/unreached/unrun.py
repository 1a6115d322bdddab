"""Finds all code in a loop's source that the followed steps may not have run."""

import ast
import os
import re
from collections.abc import Iterator, Sequence

from meshtrace.capture.events import StepsSkipped
from meshtrace.loop_checks.ahead.conditions import truth_of
from meshtrace.loop_checks.ahead.guarded import name_of
from meshtrace.loop_checks.ahead.walk import Place, Spot

_WRITES = re.compile(
    r"save|dump|write|open|mkdir|makedirs|copy(file|tree|2)?$|move|rename|replace|link|checkpoint"
    r"|export|touch|^to_(csv|json|parquet)"
)
_SAVES_A_FOLDER = re.compile(r"(async_)?save(_(model|pretrained|checkpoint|state))?")


def unrun_in(spots: Sequence[Spot]) -> StepsSkipped:
    """It needs the spots that this rank never runs too, since a peer may write a file there."""
    tests = {id(test): test for each in spots for test in each.place.tests}
    in_doubt = {key for key, test in tests.items() if not _has_gone_both_ways(*test)}
    unrun = [each for each in spots if not in_doubt.isdisjoint(map(id, each.place.tests))]
    calls = [
        (node, place)
        for node, place in unrun
        if isinstance(node, ast.Call) and not place.values.call_of(node, place.scope)
    ]
    return StepsSkipped(
        {each.place.codes[0] for each in spots},
        {(each.place.codes[0].co_filename, each.node.lineno) for each in unrun},
        any(_WRITES.search(name_of(node.func) or "") for node, _ in calls),
        {folder for each in calls for folder in _folders_made_by(*each)},
    )


def _has_gone_both_ways(test: ast.AST, place: Place) -> bool:
    """Return whether a test has given every result that it ever will."""
    if isinstance(test, ast.BoolOp):
        counted = [e for e in test.values if not truth_of(place.value_of(e)).is_fixed]
        return len(counted) < 2 and all(_has_gone_both_ways(each, place) for each in counted)
    _, gauges, is_fixed = truth_of(place.value_of(test))
    is_past = len(gauges) == 1 and gauges[0].goal is not None and gauges[0].now > gauges[0].goal
    return is_fixed or is_past


def _folders_made_by(call: ast.Call, place: Place) -> Iterator[str | None]:
    name = name_of(call.func) or ""
    if name in ("makedirs", "mkdir"):
        is_a_method = isinstance(call.func, ast.Attribute) and not call.args
        given = call.func.value if is_a_method else next(iter(call.args), None)  # type: ignore[attr-defined]
        path = place.value_of(given)
        yield os.fspath(path) if type(path) is str or isinstance(path, os.PathLike) else None
    elif _SAVES_A_FOLDER.fullmatch(name) and ast.unparse(call.func) != "torch.save":
        yield None
