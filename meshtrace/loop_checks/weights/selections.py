"""Finds the lists and dicts of layers from which later steps may pick others than now."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from meshtrace.loop_checks.ahead.conditions import Count, Rising, Varying
from meshtrace.loop_checks.ahead.walk import Spot

_MOST_LAYERS = 1024


def selected_later(spots: Sequence[Spot]) -> Iterator[torch.Tensor]:
    """Yield their weights, as for ``heads[task]`` or ``self.blocks[:self.depth]``."""
    attributes = [(e.node, e) for e in spots if isinstance(e.node, ast.Attribute)]
    late_counts = {
        node.attr
        for node, spot in attributes
        if isinstance(node.ctx, ast.Store)
        and spot.waits
        and issubclass(type(spot.place.value_of(node)), Count)
    }
    readers = {spot.place.codes[0] for node, spot in attributes if node.attr in late_counts}
    for node, place in spots:
        reads_one = place.codes[0] in readers
        match node:
            case ast.Subscript(layers, key) if not isinstance(key, ast.Constant):
                if reads_one or type(place.value_of(key)) in (Count, Rising, Varying):
                    yield from _weights_in(place.value_of(layers))
            case ast.For(_, items) if reads_one:
                yield from (
                    w for each in ast.walk(items) for w in _weights_in(place.value_of(each))
                )


def _weights_in(layers: Any) -> Iterator[torch.Tensor]:
    if type(layers) in (list, tuple, dict) and len(layers) <= _MOST_LAYERS:
        for each in layers.values() if type(layers) is dict else layers:
            if issubclass(type(each), nn.Module):
                yield from each.parameters()
            elif issubclass(type(each), torch.Tensor):
                yield each
    elif issubclass(type(layers), nn.Module) and hasattr(type(layers), "__getitem__"):
        yield from layers.parameters()
