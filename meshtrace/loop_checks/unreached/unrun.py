"""Finds all code in a loop's source that the followed steps may not have run."""

import ast
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from meshtrace.capture.events import StepsSkipped
from meshtrace.loop_checks.ahead.conditions import truth_of
from meshtrace.loop_checks.ahead.guarded import assigned_by, name_of, statements_in
from meshtrace.loop_checks.ahead.walk import Place, Spot
from meshtrace.tracing.following.syntax import body_of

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
    statements = [e for e in unrun if isinstance(e.node, ast.stmt) and type(e.node) is not ast.If]
    return StepsSkipped(
        {each.place.codes[0] for each in spots},
        set(map(_line_of, statements)),
        {_line_of(each) for each in statements if not each.place.when.is_dead},
        any(_WRITES.search(name_of(each.node) or "") for each in unrun),
        {folder for each in calls for folder in _folders_made_by(*each)},
    )


def _line_of(spot: Spot) -> tuple[str, int]:
    return spot.place.codes[0].co_filename, spot.node.lineno


def _has_gone_both_ways(test: ast.AST, place: Place) -> bool:
    """Return whether a test has given every result that it ever will."""
    if isinstance(test, ast.BoolOp):
        counted = [e for e in test.values if not truth_of(place.value_of(e)).is_fixed]
        return len(counted) < 2 and all(_has_gone_both_ways(each, place) for each in counted)
    _, gauges, is_fixed = truth_of(place.value_of(test))
    is_past = len(gauges) == 1 and gauges[0].goal is not None and gauges[0].now > gauges[0].goal
    return is_fixed or is_past


def _folders_made_by(call: ast.Call, place: Place) -> Iterator[str | None]:
    match call:
        case ast.Call(function, [path, *_]) if name_of(function) in ("makedirs", "mkdir"):
            yield _start_of(path, place)
        case ast.Call(ast.Attribute(path, "mkdir")):
            yield _start_of(path, place)
        case ast.Call(function) if _SAVES_A_FOLDER.fullmatch(name_of(function) or ""):
            if ast.unparse(function) != "torch.save":
                yield None


def _start_of(path: ast.expr, place: Place) -> str | None:
    """Return how a path begins, or None if that cannot be looked up."""
    if type(value := place.value_of(path)) is str or issubclass(type(value), PurePath):
        return str(value)
    match path:
        case ast.Name(name):
            given = (
                assigned_by(each.node) for each in statements_in(body_of(place.codes[0]) or ())
            )
            values = [each[name] for each in given if name in each]
            if len(values) == 1 and values[0] and values[0].lineno < path.lineno:
                return _start_of(values[0], place)
        case ast.Call(function, [first, *_]) if name_of(function) in ("join", "Path"):
            return _start_of(first, place)
        case (
            ast.BinOp(first, ast.Div() | ast.Add())
            | ast.JoinedStr([first, *_])
            | ast.FormattedValue(first)
        ):
            return _start_of(first, place)
    return None
