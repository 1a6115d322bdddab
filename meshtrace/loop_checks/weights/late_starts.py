"""Finds the weights whose training the script starts only after the followed steps."""

import ast
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from meshtrace._torch.optimizers import weights_of
from meshtrace.capture.variables import COUNTER
from meshtrace.loop_checks.ahead.values import Gauge, value_of
from meshtrace.loop_checks.ahead.walk import Spot, spots_ahead


def starting_later(
    idle: Mapping[str, torch.Tensor],
    *,
    unheld: Collection[str],
    modules: Iterable[nn.Module],
    step: int,
) -> set[str]:
    """Return the idle weights that are used behind a test which waits for a later step.

    Those that are ``unheld`` by any optimizer also count if one is made or extended there.
    """
    ids, found = {id(each): name for name, each in idle.items()}, set[str]()
    around = [each for each in modules if not ids.keys().isdisjoint(map(id, each.parameters()))]
    for spot in spots_ahead(around):
        if isinstance(spot.node, ast.expr) and any(_waits(each, step) for each in spot.gauges):
            found.update(unheld if _adds_an_optimizer(spot) else ())
            used = [
                each for each in _weights_in(value_of(spot.node, spot.scope)) if each.requires_grad
            ]
            if all(id(each) in ids for each in used):
                found.update(ids[id(each)] for each in used)
    return found


def _waits(gauge: Gauge, step: int) -> bool:
    """Return whether a test holds a count of steps or epochs against a number still to come."""
    if not (COUNTER.search(gauge.name) or (gauge.name and gauge.now in (step - 1, step))):
        return False
    now = gauge.now if gauge.now is not None else 0 if "epoch" in gauge.name.lower() else step
    return gauge.goal is None or now <= gauge.goal


def _adds_an_optimizer(spot: Spot) -> bool:
    if not isinstance(spot.node, ast.Call):
        return False
    function = value_of(spot.node.func, spot.scope)
    is_a_class = issubclass(type(function), type) and issubclass(function, Optimizer)
    return is_a_class or getattr(spot.node.func, "attr", None) == "add_param_group"


def _weights_in(value: object) -> Iterator[torch.Tensor]:
    if issubclass(type(value), nn.Module):
        yield from value.parameters()  # type: ignore[attr-defined]
    elif issubclass(type(value), Optimizer):
        yield from weights_of(value)  # type: ignore[arg-type]
    elif issubclass(type(value), nn.Parameter):
        yield value  # type: ignore[misc]
