"""Finds the lines that will stop a pile from growing, and how large it is by then."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from meshtrace.loop_checks.ahead.values import Gauge, gauges_in, number, value_of
from meshtrace.loop_checks.ahead.walk import Spot, spots_ahead
from meshtrace.loop_checks.memory.holders import Holder
from meshtrace.tracing.following.syntax import position_of

_DROPPING = ("pop", "popleft", "popitem", "clear", "remove")
_ADDING = ("append", "appendleft", "extend", "insert", "setdefault", "update")


class Cap(NamedTuple):
    #: The line that drops items. None for one that adds them, and may stop doing so.
    source: str | None
    gauges: Sequence[Gauge]


class Look(NamedTuple):
    """A holder at one moment."""

    name: str
    size: int
    places: int
    maxlen: int | None
    caps: Sequence[Cap]
    #: The bytes of the pile.
    bytes: int

    @classmethod
    def at(cls, holder: Holder, size: int) -> "Look":
        name, value, owners = holder.variable
        spots = spots_ahead(owners)
        caps = [cap for spot in spots for cap in _Changes(value, owners, spot).caps()]
        return cls(name, holder.size, holder.places, getattr(value, "maxlen", None), caps, size)

    @property
    def dropped_at(self) -> str | None:
        return next((each.source for each in self.caps if each.source), None)

    def limit(self, before: "Look") -> int | None:
        """Return the bytes at which the pile stops, if its numbers go on as since ``before``."""
        earlier = {each.place: each for cap in before.caps for each in cap.gauges}
        gain = self.bytes - before.bytes
        places = self.maxlen or (self.places if self.places == before.places else None)
        limits = [] if places is None else [gain * (places - self.size) / (self.size - before.size)]
        for cap in self.caps:
            times = (_times_to_go(earlier.get(each.place), each) for each in cap.gauges)
            if known := [each for each in times if each is not None]:
                limits.append(gain * max(known))
        return self.bytes + int(min(limits)) if limits else None

    def at_first(self) -> "Look":
        """Return how it must have begun, for a run that is too short for two looks."""
        caps = [Cap(None, [each._replace(now=0) for each in cap.gauges]) for cap in self.caps]
        return self._replace(
            size=0, places=self.places * (self.size < self.places), caps=caps, bytes=0
        )


def _times_to_go(before: Gauge | None, gauge: Gauge) -> float | None:
    """Return how often a gauge must rise as it has since ``before``, to reach its goal."""
    if before is None or before.now is None or gauge.now is None or gauge.goal is None:
        return None
    if before.goal != gauge.goal or not before.now < gauge.now <= gauge.goal < float("inf"):
        return None
    return (gauge.goal - gauge.now) / (gauge.now - before.now)


class _Changes:
    """What one spot does to a holder."""

    def __init__(self, holder: Any, owners: Sequence[object], spot: Spot) -> None:
        self._holder, self._owners, self._spot = holder, owners, spot

    def caps(self) -> Iterator[Cap]:
        spot = self._spot
        match spot.node:
            case ast.Call(ast.Attribute(owner, method)):
                if method in _ADDING and self._is_holder(owner):
                    yield Cap(None, self._tests)
                elif method in _DROPPING and self._is_holder(owner, or_owner=method == "clear"):
                    yield Cap(spot.source, spot.gauges)
            case ast.AugAssign(target) if self._is_holder(target):
                yield Cap(None, self._tests)
            case ast.Delete(targets):
                for each in targets:
                    if self._is_holder(each.value if isinstance(each, ast.Subscript) else each):
                        yield Cap(spot.source, (*spot.gauges, *self._slices(each)))
            case ast.Assign(targets, value):
                yield from (cap for each in targets for cap in self._assigned(each, value))
            case ast.AnnAssign(target, _, ast.expr() as value):
                yield from self._assigned(target, value)

    @property
    def _tests(self) -> list[Gauge]:
        """The end of a loop does not stop a line from adding items."""
        return [each for each in self._spot.gauges if each.name]

    def _assigned(self, target: ast.expr, value: ast.expr) -> Iterator[Cap]:
        spot = self._spot
        is_local = isinstance(target, ast.Name) and target.id in spot.code.co_varnames
        is_in_it = isinstance(target, ast.Subscript) and self._is_holder(target.value)
        if isinstance(target, ast.Tuple):
            values = value.elts if isinstance(value, ast.Tuple) else [value] * len(target.elts)
            pairs = zip(target.elts, values, strict=False)
            yield from (cap for pair in pairs for cap in self._assigned(*pair))
        elif is_in_it and not isinstance(key := target.slice, ast.Slice):  # type: ignore[attr-defined]
            yield Cap(None, (*self._tests, *gauges_in(value_of(key, spot.scope))))
        elif is_in_it or (
            self._is_holder(target, or_owner=True) and (spot.is_running or not is_local)
        ):
            parts = list(ast.walk(value))
            is_kept = any(self._is_holder(each, or_owner=True) for each in parts)
            slices = [gauge for each in parts for gauge in self._slices(each)] if is_kept else []
            if slices or not is_kept or any(isinstance(e, ast.comprehension) for e in parts):
                yield Cap(spot.source, (*spot.gauges, *slices))
            else:
                yield Cap(None, self._tests)

    def _is_holder(self, node: ast.AST, *, or_owner: bool = False) -> bool:
        """Under a key that varies, any member of a dict may be meant."""
        value, scope = value_of(node, self._spot.scope), self._spot.scope
        is_any = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Name)
        if is_any and self._owners and value_of(node.value, scope) is self._owners[-1]:  # type: ignore[attr-defined]
            return True
        return any(value is each for each in (self._holder, *(self._owners if or_owner else ())))

    def _slices(self, node: ast.AST) -> Iterator[Gauge]:
        """Yield the holder's size against the bound of a slice, as in ``bank[-4096:]``."""
        if not isinstance(node, ast.Subscript):
            return
        if not any(self._is_holder(each) for each in ast.walk(node.value)):
            return
        holder = self._holder
        sizes = holder.shape if isinstance(holder, torch.Tensor) else (len(holder),)
        keys = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        for size, key in zip(sizes, keys, strict=False):
            if isinstance(key, ast.Slice) and (end := key.lower or key.upper):
                bound = number(value_of(end, self._spot.scope))
                yield Gauge(position_of(node), "size", size, bound and abs(bound))
