"""Which of a rank's values stands for each of the reference's."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from meshtrace.verifying.compare import Expected
from meshtrace.verifying.gradients import is_same
from meshtrace.verifying.parts import Part, reduced
from meshtrace.verifying.pieces import Placed, place_pieces
from meshtrace.verifying.quantities import Difference, Gap, Quantity, Unpaired
from meshtrace.verifying.records import Record, Start, Whole

T = TypeVar("T")
_STATE = ("weight", "buffer")


@dataclass
class Pairing:
    #: For each of the reference's quantities: what each rank that has it holds.
    held: dict[Quantity, dict[int, object]] = field(default_factory=lambda: defaultdict(dict))
    #: What only one side has.
    differences: dict[Quantity, dict[int, Difference]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    #: Weights that keep the two sides from being compared at all.
    unpaired: list[Unpaired] = field(default_factory=list)
    #: Whether a backward from other output gradients would tell more.
    has_backward: bool = False
    gaps: list[Gap] = field(default_factory=list)
    #: Whether a tensor that is not among those ``held`` has been found right.
    has_compared: bool = False

    def add(self, other: "Pairing | Placed") -> None:
        self.held.update(other.held)
        self.gaps += other.gaps


def pair_by_name(
    records: Sequence[Record],
    whole: Whole,
    reference: Mapping[Quantity, Expected],
    scratch: Pairing,
) -> Pairing:
    """Pair the values of a declared step by their names, and add the ``scratch``."""
    pairing, absent = Pairing(), defaultdict[Quantity, list[int]](list)
    cut = [[name for name in record.starts if _is_cut(name, record, whole)] for record in records]
    placed = _of_masters(records, cut, whole)
    is_set_aside = _set_aside(whole, placed)
    for rank, record in enumerate(records):
        freed = [q for q in reference if q.name in record.freed and q.kind in _STATE]
        pairing.gaps += (Gap("freed", q.name) for q in freed if reference[q].before is not None)
        ours = {
            quantity: value
            for quantity, value in record.values.items()
            if not (quantity.name in cut[rank] or is_set_aside(quantity))
        }
        theirs = {q: e.value for q, e in reference.items() if not (q in freed or is_set_aside(q))}
        pairs = _namesakes(ours, theirs)
        for quantity, value in theirs.items():
            if not _matters(quantity, reference[quantity], record, pairs.get(quantity)):
                continue
            if quantity in pairs:
                pairing.held[quantity][rank] = ours[pairs[quantity]]
            elif value is not None:
                absent[quantity].append(rank)
        paired = set(pairs.values())
        for quantity, value in ours.items():
            if quantity not in paired and isinstance(value, Part) and quantity.kind not in _STATE:
                pairing.differences[quantity][rank] = Difference(
                    "present", "no tensor of this name"
                )
            is_gradient = quantity.kind == "gradient" and value is not None
            pairing.has_backward |= record.has_backward and is_gradient

    # A pipeline's stage rightly lacks what another stage has.
    for quantity in (each for each in absent if each not in pairing.held):
        pairing.differences[quantity] = dict.fromkeys(absent[quantity], Difference(None, "a value"))
    pairing.add(scratch)
    due = [q for q in placed if q.step or q.kind == "weight"]
    pairing.add(place_pieces(records, cut, whole, due))
    if not (pairing.differences or scratch.has_compared) and all(
        reference[quantity].value is None and all(got is None for got in by_rank.values())
        for quantity, by_rank in pairing.held.items()
    ):
        nothing = Difference("empty", "nothing either, so nothing was compared")
        pairing.differences[Quantity("output", "output")] = dict.fromkeys(
            range(len(records)), nothing
        )
    return pairing


def _is_cut(name: str, record: Record, whole: Whole) -> bool:
    """Return whether a tensor is an optimizer's own, and the reference has no such one."""
    start, theirs = record.starts[name], whole.starts.get(name)
    if start.module is not None or (theirs and theirs.value.shape == start.value.shape):
        return False
    is_renamed = any(_start_equal(start, each) for each in whole.starts.values())
    return not (is_renamed and Quantity("gradient", name) in record.values)


def _of_masters(
    records: Sequence[Record], cut: Sequence[Sequence[str]], whole: Whole
) -> list[Quantity]:
    """Return the reference's quantities that the ranks can have only in pieces."""
    ours = {
        quantity.name
        for record, names in zip(records, cut, strict=True)
        for quantity in record.values
        if quantity.step and quantity.name not in names
    }
    taken = (q for q in whole.values if q.step and q.name not in ours and q.name in whole.starts)
    names = {q.name for q in taken if any(cut) or q.kind == "master gradient"}
    return [
        quantity
        for quantity in whole.values
        if quantity.name in names and (quantity.step or whole.starts[quantity.name].module is None)
    ]


def _set_aside(whole: Whole, placed: Sequence[Quantity]) -> Callable[[Quantity], bool]:
    """Return a test for the quantities that are not paired by name.

    Where an optimizer takes the gradients of masters, those that the step leaves on the model's
    own weights need not be reduced.
    """
    taken = {q.name for q, value in whole.values.items() if q.step and value is not None}
    masters = [name for name in taken if name in whole.starts and whole.starts[name].module is None]
    copied = {q.name for q in placed if q.step} | {
        name
        for name, start in whole.starts.items()
        if start.kind == "weight" and name not in taken
        if any(_holds(whole.starts[master].value, start.value) for master in masters)
    }
    leftovers = {Quantity("gradient", name) for name in copied}
    return lambda q: q.kind == "scratch" or q in placed or q in leftovers


def _holds(master: torch.Tensor, weight: torch.Tensor) -> bool:
    """Return whether a weight is a stretch of a master, rounded to the weight's dtype."""
    stretch, line = (
        each.to(weight.dtype).flatten().contiguous().view(torch.uint8).numpy().tobytes()
        for each in (weight, master)
    )
    return stretch in line


def _namesakes(
    ours: Mapping[Quantity, object], theirs: Mapping[Quantity, object]
) -> dict[Quantity, Quantity]:
    """Return ours for each of theirs. Those of a kind left over on both sides pair by order."""
    pairs = {quantity: quantity for quantity in theirs if quantity in ours}
    left: dict[object, tuple[list[Quantity], list[Quantity]]] = defaultdict(lambda: ([], []))
    for side, quantities in enumerate((theirs, ours)):
        for each in quantities:
            if each not in pairs and each.kind != "output":
                left[each.kind, each.step][side].append(each)
    for both in left.values():
        pairs |= dict(zip(*both, strict=True)) if len(both[0]) == len(both[1]) else {}
    # A pipeline's stage returns nothing. A missing gradient, though, is a wrong one.
    return {
        their: our
        for their, our in pairs.items()
        if ours[our] is not None or theirs[their] is None or our.kind != "output"
    }


def _matters(theirs: Quantity, expected: Expected, record: Record, ours: Quantity | None) -> bool:
    """Return whether a quantity is to be compared.

    State that neither side has changed is only an input, whose effect shows in the rest.
    """
    if theirs.kind not in _STATE or expected.before is not None:
        return True
    start = record.starts.get(ours.name) if ours else None
    return bool(ours and start and not is_same(start.value.values, record.values[ours].values))


def pair_by_start(records: Sequence[Record], whole: Whole) -> Pairing:
    """Pair the tensors of a training loop by what they hold when training starts.

    Names alone would not do: a stage of a pipeline numbers its layers from 0, and a reference may
    wrap its model otherwise.
    """
    pairs = _without_lookalikes(
        [_alike_at_the_start(r.starts, whole.starts) for r in records], whole
    )
    holders: dict[str, dict[int, str]] = defaultdict(dict)
    pairing, cut = Pairing(), list[list[str]]()
    for rank, record in enumerate(records):
        for name, theirs in pairs[rank].items():
            holders[theirs][rank] = name
        left = {name: each.kind for name, each in record.starts.items() if name not in pairs[rank]}
        cut.append([name for name in left if left[name] == "weight"])
        buffers = (name for name in left if left[name] == "buffer" and _changes(name, record))
        pairing.gaps += (Gap("own buffer", name) for name in buffers)

    for quantity in whole.values:
        # A rank whose optimizer leaves a weight to another rank has no gradient of it to show.
        own = {n: quantity._replace(name=name) for n, name in holders[quantity.name].items()}
        parts = {n: records[n].values[q] for n, q in own.items() if q in records[n].values}
        present = {n: part for n, part in parts.items() if part is not None}
        pairing.held[quantity] = {n: reduced(present, n) if n in present else None for n in parts}

    # An optimizer's own copies need no equal, since they show in the weights that they update.
    has_modules = any(each.module is not None for each in _weights(whole.starts).values())
    freed = {name for record in records for name in record.freed}
    needed = [
        name
        for name, start in _weights(whole.starts).items()
        if not (holders[name] or name in freed or (has_modules and start.module is None))
    ]
    lacking = [quantity for quantity in whole.values if not pairing.held[quantity]]
    names = {*needed, *(q.name for q in lacking if q.kind == "gradient")}
    placed = place_pieces(records, cut, whole, [q for q in lacking if q.name in names])
    pairing.add(placed)
    ours = {
        name: record.starts[name]
        for record, own_cut in zip(records, cut, strict=True)
        for name in own_cut
        if not (has_modules and record.starts[name].module is None)
    }
    pairing.unpaired = _unpaired(ours, needed, placed.strangers, whole)
    return pairing


def _weights(starts: Mapping[str, Start[T]]) -> dict[str, Start[T]]:
    return {name: start for name, start in starts.items() if start.kind == "weight"}


def _without_lookalikes(pairs: list[dict[str, str]], whole: Whole) -> list[dict[str, str]]:
    """Drop the pairs of an optimizer's constant copies, unless all ranks have them.

    A copy is named by its number alone, which stands for another weight where ranks share them out.
    """

    def is_sure(ours: str, theirs: str) -> bool:
        start, is_common = whole.starts[theirs], all(each.get(ours) == theirs for each in pairs)
        values = start.value.flatten()
        return start.module is not None or is_common or bool((values != values[:1]).any())

    return [dict(pair for pair in each.items() if is_sure(*pair)) for each in pairs]


def _unpaired(
    ours: Mapping[str, Start[Part]], theirs: Sequence[str], strangers: Sequence[str], whole: Whole
) -> list[Unpaired]:
    """Return the weights that are left on either side, unless ours are the pieces of theirs."""
    shapes = {name: tuple(start.value.shape) for name, start in whole.starts.items()}
    found = {
        name: Unpaired(name, (tuple(s.value.shape), shapes.get(name))) for name, s in ours.items()
    }
    starts_otherwise = any(each.shapes[0] == each.shapes[1] for each in found.values())
    if ours and theirs and not starts_otherwise and not set(theirs) & set(strangers):
        return []
    return [*found.values(), *(Unpaired(n, (None, shapes[n])) for n in theirs if n not in found)]


def _changes(name: str, record: Record) -> bool:
    later = (value for quantity, value in record.values.items() if quantity.name == name)
    return not all(is_same(record.starts[name].value.values, each.values) for each in later)


def _alike_at_the_start(
    ours: Mapping[str, Start[Part]], theirs: Mapping[str, Start[torch.Tensor]]
) -> dict[str, str]:
    weights = [name for name, each in ours.items() if each.kind == "weight"]
    pairs = {name: name for name in weights if _start_equal(ours[name], theirs.get(name))}
    if any(name not in pairs and ours[name].module is not None for name in weights):
        pairs = _by_content([(name, ours[name]) for name in weights], theirs)
    modules = {ours[name].module: theirs[other].module for name, other in pairs.items()}
    for name, start in ours.items():
        if start.kind == "buffer":
            module = modules.get(start.module, start.module)
            other = f"{module}.{name.rpartition('.')[2]}".lstrip(".")
            # One that starts otherwise is a rank's own by design, as are its positions in a text.
            pairs |= {name: other} if _start_equal(start, theirs.get(other)) else {}
    return pairs


def _start_equal(ours: Start[Part], theirs: Start[torch.Tensor] | None) -> bool:
    if theirs is None or ours.kind != theirs.kind:
        return False
    part, whole = ours.value, theirs.value
    if (part.shape, part.values.dtype) != (whole.shape, whole.dtype):
        return False
    return torch.equal(part.values, part.cut_from(whole))


def _by_content(
    ours: list[tuple[str, Start[Part]]], theirs: Mapping[str, Start[torch.Tensor]]
) -> dict[str, str]:
    """Pair weights that start equal.

    A weight of zeros is like many, so it keeps its distance from the nearest unique one.
    """
    names = list(theirs)
    alike = [
        [place for place, name in enumerate(names) if _start_equal(start, theirs[name])]
        for _, start in ours
    ]
    sure = {place: found[0] for place, found in enumerate(alike) if len(found) == 1} or {0: 0}
    pairs = {}
    for place, found in enumerate(alike):
        anchor = min(sure, key=lambda each: abs(each - place))
        if found:
            due = sure[anchor] + place - anchor
            pairs[ours[place][0]] = names[min(found, key=lambda each: abs(each - due))]
    return pairs
