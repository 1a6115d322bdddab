"""The edits that turn one schedule into another, by meaning."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

from meshtrace.graph_checks.goldens.align import align
from meshtrace.graph_checks.goldens.buckets import find_buckets
from meshtrace.graph_checks.goldens.waits import moved_waits, wait_points
from meshtrace.ir import Collective
from meshtrace.ir.cost import total_bytes
from meshtrace.ir.modules import module_pattern
from meshtrace.ir.notation import place_of

Verb = Literal[
    "added",
    "removed",
    "resized",
    "moved",
    "changed",
    "reordered",
    "wait moved",
    "bucketed",
    "unbucketed",
]
_Pairs = list[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Change:
    """One edit, made at each of ``places``: a position in the old and in the new schedule.

    A bucket has a place for each of its members.
    """

    verb: Verb
    places: list[tuple[int | None, int | None]]


class _Facts(NamedTuple):
    """What is compared of a call, with numbers in place of values that are slow to hash."""

    signature: int
    place: int
    #: The signature together with the module.
    anchor: int
    role: int
    group: int
    module: str


class _Unmatched(NamedTuple):
    position: int
    #: Counts the matches before it: equal on both sides where one call took another's place.
    gap: int
    facts: _Facts


def _facts_of(*sides: Sequence[Collective]) -> list[list[_Facts]]:
    """Return what is compared of each call.

    A repeat in a golden unfolds to the same objects again, and each is looked at once.
    """
    numbers: dict[Hashable, int] = {}
    known: dict[int, _Facts] = {}

    def number(value: Hashable) -> int:
        return numbers.setdefault(value, len(numbers))

    def facts(call: Collective) -> _Facts:
        signature, module = number(call.signature), module_pattern(call.module)
        others = (place_of(call), (signature, module), (call.phase, call.kind), call.group)
        place, anchor, role, group = map(number, others)
        known[id(call)] = _Facts(signature, place, anchor, role, group, module)
        return known[id(call)]

    return [[known.get(id(call)) or facts(call) for call in side] for side in sides]


def find_changes(old: Sequence[Collective], new: Sequence[Collective]) -> list[Change]:
    """Return the changes.

    There are none exactly if both sides have the same signatures, order and waits.

    A model repeats a few signatures many times, so many alignments are equally short, and most
    blame the wrong line. Module names pick the right one. They are only a hint (they may have
    been renamed, or be comments that someone edited), so the shorter account wins.
    """
    facts = _facts_of(old, new)
    before, after = ([each.signature for each in side] for side in facts)
    if before != after and (scaled := _scaled_in_place(old, new, facts)):
        return scaled
    if before == after:
        alignments = [list(zip(range(len(old)), range(len(new)), strict=True))]
    else:
        anchors = align(*([each.anchor for each in side] for side in facts))
        alignments = [_refine(before, after, anchors)]
        alignments += [plain] if (plain := align(before, after)) != alignments[0] else []
    accounts = (_explain(old, new, facts, pairs) for pairs in alignments)
    return min(accounts, key=lambda changes: (sum(len(c.places) for c in changes), len(changes)))


def common_factor(
    changes: Sequence[Change], old: Sequence[Collective], new: Sequence[Collective]
) -> Fraction | None:
    """Return the factor by which the bytes of every call grew, if several changes are nothing but
    that.
    """
    factors = set()
    for change in changes:
        i, j = change.places[0]
        if change.verb != "resized" or i is None or j is None:
            return None
        sides = zip((old[i].inputs, old[i].outputs), (new[j].inputs, new[j].outputs), strict=True)
        for before, after in ((a, b) for a, b in sides if a or b):
            sizes = total_bytes(before), total_bytes(after)
            if not (sizes[0] and sizes[1]) or {t.dtype for t in before} != {t.dtype for t in after}:
                return None
            factors.add(Fraction(sizes[1], sizes[0]))
    return min(factors) if len(changes) > 1 and len(factors) == 1 and factors != {1} else None


def _scaled_in_place(
    old: Sequence[Collective], new: Sequence[Collective], facts: list[list[_Facts]]
) -> list[Change] | None:
    """A doubled call may equal a later one of before, which would mislead any alignment."""
    if len(old) != len(new):
        return None
    changes: dict[Hashable, Change] = {}
    for index, (before, after) in enumerate(zip(*facts, strict=True)):
        if (before.role, before.group) != (after.role, after.group):
            return None
        if before.signature != after.signature:
            if (key := (before.signature, after.place)) not in changes:
                changes[key] = Change(_verb(old[index], new[index]), [])
            changes[key].places.append((index, index))
    found = list(changes.values())
    is_scaled = common_factor(found, old, new) and wait_points(old) == wait_points(new)
    return found if is_scaled else None


def _refine(before: list[int], after: list[int], anchors: _Pairs) -> _Pairs:
    """Also match what lies between the anchors."""
    pairs: _Pairs = []
    x = y = 0
    for i, j in [*anchors, (len(before), len(after))]:
        if x < i and y < j:
            pairs += [(x + a, y + b) for a, b in align(before[x:i], after[y:j])]
        pairs.append((i, j))
        x, y = i + 1, j + 1
    return pairs[:-1]


def _unmatched(facts: Sequence[_Facts], matched: set[int]) -> list[_Unmatched]:
    missing = [index for index in range(len(facts)) if index not in matched]
    return [_Unmatched(index, index - n, facts[index]) for n, index in enumerate(missing)]


#: Ways to see that a removed and an added call are the same call, strictest first. None is no way.
_SAME_CALL: tuple[Callable[[_Unmatched], Hashable], ...] = (
    lambda item: item.facts.anchor,
    lambda item: item.facts.signature,
    lambda item: (item.facts.role, item.gap, item.facts.group, item.facts.module),
    lambda item: (item.facts.role, item.gap, item.facts.group),
    lambda item: (item.facts.role, item.gap),
    lambda item: (item.facts.role, item.facts.module) if item.facts.module else None,
)


def _verb(old: Collective, new: Collective) -> Verb:
    if old.signature == new.signature:
        return "reordered"
    if old.group != new.group:
        return "moved"
    return "resized" if old.call_attributes == new.call_attributes else "changed"


def _pair_up(
    removed: list[_Unmatched], added: list[_Unmatched]
) -> list[tuple[_Unmatched | None, _Unmatched | None]]:
    edits: list[tuple[_Unmatched | None, _Unmatched | None]] = []
    for key in _SAME_CALL:
        if not (removed and added):
            break
        waiting: dict[Hashable, deque[_Unmatched]] = defaultdict(deque)
        for item in removed:
            waiting[key(item)].append(item)
        waiting.pop(None, None)
        partners = {item.position: q.popleft() for item in added if (q := waiting.get(key(item)))}
        edits += ((partners[item.position], item) for item in added if item.position in partners)
        taken = {item.position for item in partners.values()}
        added = [item for item in added if item.position not in partners]
        removed = [item for item in removed if item.position not in taken]
    return [*edits, *((item, None) for item in removed), *((None, item) for item in added)]


def _explain(
    old: Sequence[Collective], new: Sequence[Collective], facts: list[list[_Facts]], pairs: _Pairs
) -> list[Change]:
    removed, added = (_unmatched(facts[side], {pair[side] for pair in pairs}) for side in (0, 1))
    gone, come = ({item.position for item in side} for side in (removed, added))
    changes: dict[Hashable, Change] = {}
    for members, at in find_buckets(old, new, (gone, come)) if gone and come else ():
        change = changes.setdefault(("bucketed", facts[1][at].place), Change("bucketed", []))
        change.places.extend((member, at) for member in members)
    for members, at in find_buckets(new, old, (come, gone)) if gone and come else ():
        change = changes.setdefault(("unbucketed", facts[0][at].place), Change("unbucketed", []))
        change.places.extend((at, member) for member in members)
    edits = _pair_up(
        [item for item in removed if item.position in gone],
        [item for item in added if item.position in come],
    )
    edits.sort(key=lambda e: (e[1].gap, e[1].position) if e[1] else (e[0] and e[0].gap, -1))
    for before, after in edits:
        i, j = (None if item is None else item.position for item in (before, after))
        same = (
            before and (before.facts.signature if after else before.facts.place),
            after and after.facts.place,
        )
        if same not in changes:
            verb = "added" if i is None else "removed" if j is None else _verb(old[i], new[j])
            changes[same] = Change(verb, [])
        changes[same].places.append((i, j))
    for i, j in moved_waits(old, new, pairs):
        changes.setdefault(facts[1][j].place, Change("wait moved", [])).places.append((i, j))
    return list(changes.values())
