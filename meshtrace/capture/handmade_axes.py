"""Axes for the groups that a job makes by hand, from their descriptions and their layouts."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

#: A regular group's size, and the distance between its ranks.
Shape = tuple[int, int]
_WORDS = {
    "tensor": "tp",
    "pipeline": "pp",
    "pipe": "pp",
    "data": "dp",
    "context": "cp",
    "expert": "ep",
    "sequence": "sp",
}
#: Where groups of one stride compete for an axis, the earlier name wins.
_ORDER = ("tp", "cp", "pp", "dp", "sp", "ep")
_OF_EXPERTS: dict[tuple[str, ...], str] = {("ep", "dp"): "edp", ("ep", "tp"): "etp"}


class Made(NamedTuple):
    ranks: tuple[int, ...]
    name: str | None


class Axes(NamedTuple):
    #: The mesh, whose slices most groups are.
    sizes: dict[str, int]
    #: The names of the other regular groups, and the shapes of all.
    others: dict[Shape, str]


def name_in(description: str | None, line: str) -> str | None:
    """Return an axis's name from a group's ``group_desc``, or from the variable that gets it.

    >>> name_in("TENSOR_MODEL_PARALLEL_GROUP", ""), name_in(None, "self.dp_group = new_group(a)")
    ('tp', 'dp')
    """
    target = re.match(r"\s*([\w.]+)[^=(\n]*=", line)
    kept = target and re.search(rf"([\w.]+) = {re.escape(target[1])}$", line, re.MULTILINE)
    for text in (description or "", *(each[1] for each in (target, kept) if each)):
        words = re.findall(r"[a-z0-9]+", text.lower())
        known = tuple(dict.fromkeys(w for each in words if (w := _WORDS.get(each, each)) in _ORDER))
        if known:
            return known[0] if len(known) == 1 else _OF_EXPERTS.get(known, "_".join(known))
        if words and description:
            return "_".join(word for word in words if word not in ("group", "pg")) or None
    return None


def shape_of(ranks: Sequence[int], world: int) -> Shape | None:
    """Return a group's shape, if shifted copies of it fill the world."""
    size, stride = len(ranks), ranks[1] - ranks[0] if len(ranks) > 1 else 1
    if stride <= 0 or world % (size * stride) or ranks[0] // stride % size:
        return None
    return (size, stride) if list(ranks) == list(range(ranks[0], ranks[-1] + 1, stride)) else None


def axes_for(made: Iterable[Made], world: int) -> Axes | None:
    """Return the axes of a job's groups, or None if they say nothing of its layout.

    A group without a name counts only if the script has made all its copies.
    """
    copies: dict[Shape, set[int]] = defaultdict(set)
    names: dict[Shape, list[str]] = defaultdict(list)
    for ranks, name in made:
        if shape := shape_of(ranks, world):
            copies[shape].add(ranks[0])
            names[shape] += [name] if name else []
    best = {
        shape: min(names[shape], key=_precedence, default=None)
        for shape, firsts in copies.items()
        if names[shape] or len(firsts) * shape[0] == world
    }
    if best.get((world, 1)) not in _ORDER:
        best.pop((world, 1), None)
    if not best or world == 1:
        return None
    sizes = _mesh_of({shape: name for shape, name in best.items() if shape[0] > 1}, world)
    others: dict[Shape, str] = {}
    for (size, stride), name in sorted(best.items()):
        is_free = name and name not in (*sizes, *others.values()) and size > 1
        others[size, stride] = name if name and is_free else f"group{size}x{stride}"
    return Axes(sizes, others | ({(1, 1): "self"} if (1, 1) in others else {}))


def _precedence(name: str | None) -> int:
    return _ORDER.index(name) if name in _ORDER else len(_ORDER) + (name is None)


def _mesh_of(groups: dict[Shape, str | None], world: int) -> dict[str, int]:
    """Return the mesh whose axes are these groups, from the innermost outwards."""
    axes: list[tuple[str | None, int]] = []
    stride = 1
    while groups and stride < world:
        fitting = [(name, size) for (size, own), name in groups.items() if own == stride]
        next_stride = min(
            (own for _, own in groups if own > stride and not own % stride), default=world
        )
        name, size = min(
            fitting,
            key=lambda each: (each[0] not in _ORDER, each[1], _precedence(each[0])),
            default=(None, next_stride // stride),
        )
        axes.insert(0, (None if name in dict(axes) else name, size))
        stride *= size
    return {name or f"dim{index}": size for index, (name, size) in enumerate(axes)}
