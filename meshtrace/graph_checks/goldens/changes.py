"""The edits that turn one schedule into another, by meaning."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from meshtrace.graph_checks.goldens.align import align
from meshtrace.ir import Collective
from meshtrace.ir.notation import module_pattern, place_of

Verb = Literal["added", "removed", "resized", "moved", "changed", "reordered"]
_Pairs = list[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Change:
    """One edit, made at each of ``places``: a position in the old and in the new schedule."""

    verb: Verb
    places: list[tuple[int | None, int | None]]


@dataclass(frozen=True, slots=True)
class _Unmatched:
    index: int
    #: Counts the matches before it: equal on both sides where one call took another's place.
    gap: int
    call: Collective


def find_changes(old: Sequence[Collective], new: Sequence[Collective]) -> list[Change]:
    """Empty exactly when the two have equal signatures in the same order.

    A model repeats a few signatures many times, so many alignments are equally short, and most
    blame the wrong line. Module names pick the right one. They are only a hint (they may have
    been renamed, or be comments that someone edited), so the shorter account wins.
    """
    before, after = [call.signature for call in old], [call.signature for call in new]
    if before == after:
        return []
    anchors = align(*([(c.signature, module_pattern(c.module)) for c in s] for s in (old, new)))
    accounts = [
        _explain(old, new, _refine(before, after, anchors)),
        _explain(old, new, align(before, after)),
    ]
    return min(accounts, key=lambda changes: (sum(len(c.places) for c in changes), len(changes)))


def _refine(before: list[Hashable], after: list[Hashable], anchors: _Pairs) -> _Pairs:
    """Also match what lies between the anchors."""
    pairs: _Pairs = []
    x = y = 0
    for i, j in [*anchors, (len(before), len(after))]:
        if x < i and y < j:
            pairs += [(x + a, y + b) for a, b in align(before[x:i], after[y:j])]
        pairs.append((i, j))
        x, y = i + 1, j + 1
    return pairs[:-1]


def _unmatched(calls: Sequence[Collective], matched: set[int]) -> list[_Unmatched]:
    missing = [index for index in range(len(calls)) if index not in matched]
    return [_Unmatched(index, index - n, calls[index]) for n, index in enumerate(missing)]


def _role(item: _Unmatched) -> Hashable:
    return (item.call.phase, item.call.kind)


#: Ways to see that a removed and an added call are the same call, strictest first.
_SAME_CALL: tuple[Callable[[_Unmatched], Hashable], ...] = (
    lambda item: (item.call.signature, module_pattern(item.call.module)),
    lambda item: item.call.signature,
    lambda item: (_role(item), item.gap, item.call.group, module_pattern(item.call.module)),
    lambda item: (_role(item), item.gap, item.call.group),
    lambda item: (_role(item), item.gap),
    lambda item: (_role(item), module_pattern(item.call.module) or object()),
)


def _verb(old: Collective, new: Collective) -> Verb:
    if old.signature == new.signature:
        return "reordered"
    if old.group != new.group:
        return "moved"
    if (old.reduce, old.root, old.peer) != (new.reduce, new.root, new.peer):
        return "changed"
    return "resized"


def _explain(old: Sequence[Collective], new: Sequence[Collective], pairs: _Pairs) -> list[Change]:
    removed = _unmatched(old, {i for i, _ in pairs})
    added = _unmatched(new, {j for _, j in pairs})
    edits: list[tuple[Verb, _Unmatched | None, _Unmatched | None]] = []
    for key in _SAME_CALL:
        waiting: dict[Hashable, deque[_Unmatched]] = defaultdict(deque)
        for item in removed:
            waiting[key(item)].append(item)
        left = []
        for item in added:
            if queue := waiting.get(key(item)):
                partner = queue.popleft()
                edits.append((_verb(partner.call, item.call), partner, item))
            else:
                left.append(item)
        added = left
        removed = sorted((item for q in waiting.values() for item in q), key=lambda i: i.index)
    edits += [("removed", item, None) for item in removed]
    edits += [("added", None, item) for item in added]
    edits.sort(key=lambda e: (e[2].gap, 1, e[2].index) if e[2] else (e[1] and e[1].gap, 0, 0))

    changes: dict[Hashable, Change] = {}
    for verb, before, after in edits:
        calls = [item.call for item in (before, after) if item]
        where = place_of(calls[-1])
        same = (verb, *(call.signature for call in calls), where)
        places = (before.index if before else None, after.index if after else None)
        changes.setdefault(same, Change(verb, [])).places.append(places)
    return list(changes.values())
