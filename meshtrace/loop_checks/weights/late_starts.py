"""Finds the weights whose training the script starts only after the followed steps."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from meshtrace._torch.optimizers import weights_of
from meshtrace.capture.variables import own_objects
from meshtrace.loop_checks.ahead.conditions import SCALARS, Condition
from meshtrace.loop_checks.ahead.members import UNKNOWN
from meshtrace.loop_checks.ahead.sources import is_read_class
from meshtrace.loop_checks.ahead.spots import spots_ahead
from meshtrace.loop_checks.ahead.stages import stages_ahead
from meshtrace.loop_checks.ahead.walk import Spot, turns_gradients_off
from meshtrace.loop_checks.weights.check import Why
from meshtrace.loop_checks.weights.selections import selected_later

#: What a weight lacks, and its id, or a part of its name, or None for all weights.
_Lack = tuple[Why, int | str | None]
_REPORTING = re.compile(r"print|info|log_?dict|add_scalars?|item|tolist|numpy|cpu")


def starting_later(idle: Mapping[str, tuple[torch.Tensor, Why]], step: int) -> set[str]:
    """Return the idle weights that will get what they lack at a later step or epoch."""
    mended, spots = set[_Lack](), spots_ahead(own_objects(is_read_class), step)
    # A flag that is set at a later step may open any test whose outcome is not known.
    sets_a_flag = any(each.waits and _sets_a_flag(each.node) for each in spots)
    for _, now, later in stages_ahead(spots[0].place.values) if spots else ():
        started, flags, holding_back = set(_starts_in(now)), set(_flags_in(now)), _brakes_in(now)
        for stage in later:
            # What this stage runs too has not helped.
            mended.update(each[0] for each in _starts_in(stage) if each not in started)
            sets_a_flag |= not flags.issuperset(_flags_in(stage))
            if not holding_back.keys() <= _brakes_in(stage).keys():
                mended.add(("no gradient", None))
    for spot in spots:
        when = spot.place.when
        if spot.waits or (sets_a_flag and when.holds is None and not when.gauges):
            mended.update(_started_by(spot))
    for when in _brakes_in(spots).values():
        if when.holds is not False and not all(each.is_periodic for each in when.gauges):
            mended.add(("no gradient", None))
    mended.update(("no gradient", id(each)) for each in selected_later(spots))
    return {
        name
        for name, (weight, why) in idle.items()
        if any((why, each) in mended for each in (None, id(weight), *name.split(".")))
    }


def _sets_a_flag(node: ast.AST) -> bool:
    value = node.value if isinstance(node, ast.Assign) else None
    return isinstance(value, ast.Constant) and bool(value.value)


def _flags_in(spots: Sequence[Spot]) -> Iterator[tuple[ast.AST, object]]:
    """Yield each assignment of a known number, text or truth value, with that value."""
    for node, place in spots:
        match node:
            case ast.Assign([ast.Name(name)]) if name not in place.values.changing:
                continue  # The tests of it are read with its value.
            case ast.Assign(_, source) if type(value := place.value_of(source)) in SCALARS:
                yield node, value
            case ast.Assign() if type(value) is Condition:
                yield node, value.holds


def _starts_in(spots: Sequence[Spot]) -> Iterator[tuple[_Lack, ast.AST, tuple[object, ...]]]:
    """Yield each lack that a spot ends. A new optimizer comes with the source of its weights."""
    for node, place in spots:
        for lack in _started_by(Spot(node, place)):
            given = node.args[:1] if lack[1] is None and isinstance(node, ast.Call) else ()
            names = (e for each in given for e in ast.walk(each) if isinstance(e, ast.Name))
            values = (place.value_of(each) for each in names if each.id in place.scope)
            yield lack, node, tuple(object() if each is UNKNOWN else id(each) for each in values)


def _started_by(spot: Spot) -> Iterator[_Lack]:
    """Yield each lack that a spot ends."""
    node, value_of = spot.node, spot.place.value_of
    if not isinstance(node, ast.Call | ast.BinOp):
        return
    parts = [value_of(each) for each in ast.iter_child_nodes(node)]
    method = node.func if isinstance(node, ast.Call) else None
    receiver = value_of(method.value) if isinstance(method, ast.Attribute) else None
    if spot.place.has_gradients:
        used = () if _only_reports(node) else _of_kind([*parts, receiver], torch.Tensor)
        yield from (("no gradient", id(each)) for each in used)
        if receiver is UNKNOWN and isinstance(method, ast.Attribute):
            yield "no gradient", method.attr  # A hook is given a model that is not known.
        # A module of the user's own is judged by what its forward does.
        if isinstance(node, ast.Call) and not spot.place.values.call_of(node, spot.place.scope):
            called = _of_kind(parts[:1], nn.Module)
            yield from (("no gradient", id(w)) for each in called for w in each.parameters())
    match node:
        case ast.Call(ast.Attribute(_, "step")):
            stepped = _of_kind([receiver, *parts], Optimizer)
            yield from (("no step", id(w)) for each in stepped for w in weights_of(each))
        case ast.Call(ast.Attribute(_, "add_param_group")):
            yield "no optimizer", None
        case ast.Call() if any(issubclass(each, Optimizer) for each in _of_kind(parts[:1], type)):
            yield "no optimizer", None


def _brakes_in(spots: Sequence[Spot]) -> dict[ast.AST, Condition]:
    """Return the code that holds gradients back, and when it runs. A log does not count."""
    logged = {part for each in spots if _only_reports(each.node) for part in ast.walk(each.node)}
    own = (each for each in spots if _holds_gradients_back(each.node) and each.node not in logged)
    return {each.node: each.place.when for each in own}


def _only_reports(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)):
            return bool(_REPORTING.fullmatch(name))
    return isinstance(node, ast.JoinedStr)


def _holds_gradients_back(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(_, "detach" | "zero_grad")) | ast.Assign(
            [ast.Attribute(_, "grad")]
        ):
            return True
        case ast.With():
            return turns_gradients_off(node)
    return False


def _of_kind(values: list[Any], kind: type) -> list[Any]:
    return [each for each in values if issubclass(type(each), kind)]
