"""The script of the third process, which holds the ranks' records against the reference's."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch

from meshtrace.tracing.processes.packing import Packed
from meshtrace.tracing.rank import Rank
from meshtrace.verifying.compare import Expected, compare, shows_nothing
from meshtrace.verifying.gradients import is_same
from meshtrace.verifying.noise import with_drift, with_movement
from meshtrace.verifying.pairing import pair_by_name, pair_by_start
from meshtrace.verifying.quantities import Comparison, Quantity, Tolerance
from meshtrace.verifying.records import Record, Whole, whole_of
from meshtrace.verifying.scratch import pair_scratch

_Side = Sequence[Packed[object]]


def compare_records(
    rank: Rank, *, ranks: _Side, reference: _Side, shaken: Sequence[_Side], tolerance: Tolerance
) -> Comparison:
    """Compare the two sides. ``shaken`` are further runs of the reference, with other rounding."""
    rank.process.say("comparing")
    records, references = _unpacked(ranks), _unpacked(reference)
    if shapes := next(filter(None, (record.out_of_reach for record in records)), None):
        return Comparison(out_of_reach=shapes, source=records[0].source)
    whole = whole_of(references)
    expected = _expected(whole)
    state = (each.value for each in whole.starts.values() if each.kind != "scratch")
    inputs = [*state, torch.tensor(references[0].largest_input)]
    for others in map(_unpacked, shaken):
        epsilon = max(record.epsilon for record in others)
        expected = with_movement(expected, _expected(whole_of(others)), inputs, epsilon)

    if records[0].steps is None:
        scratch = pair_scratch(records, whole, expected, tolerance)
        pairing = pair_by_name(records, whole, expected, scratch)
        stages = [list(dict.fromkeys([*pairing.held, *pairing.differences]))]
    else:
        pairing = pair_by_start(records, whole)
        if pairing.unpaired:
            return Comparison(unpaired=pairing.unpaired)
        expected = with_drift(expected, tolerance)
        pairing.add(pair_scratch(records, whole, expected, tolerance))
        steps = min(max(each.steps or 0 for each in side) for side in (records, references))
        # What is wrong spoils all that comes after it, so only the first wrong stage is told.
        due = (quantity for quantity in expected if quantity.step <= steps)
        stages = [list(alike) for _, alike in itertools.groupby(due, _stage)]

    is_mixed = any(record.is_mixed for record in records)
    told = Comparison(
        gaps=pairing.gaps, has_backward=pairing.has_backward, source=records[0].source
    )
    for stage in stages:
        wrong = {q: dict(pairing.differences[q]) for q in stage if q in pairing.differences}
        for quantity in stage:
            for number, got in pairing.held.get(quantity, {}).items():
                if found := compare(got, expected[quantity], tolerance, mixed=is_mixed):
                    wrong.setdefault(quantity, {})[number] = found
        # Over several steps, a weight is NaN only after a gradient was.
        telling = (q for q in stage if q not in wrong and (q.kind == "gradient" or not q.step))
        not_finite = tuple(q for q in telling if q.kind != "scratch" and shows_nothing(expected[q]))
        if wrong or not_finite:
            return replace(
                told,
                step=stage[0].step if records[0].steps else 1,
                wrong=wrong,
                not_finite=not_finite,
                batch_norm=next(filter(None, (record.batch_norm for record in records)), None),
            )
    kinds = {quantity.kind for side in (*records, *references) for quantity in side.values}
    needs_none = records[0].steps is None or records[0].is_updated_by_hand
    return replace(told, has_gradients=needs_none or "gradient" in kinds)


def _unpacked(side: _Side) -> list[Record]:
    return [cast(Record, each.unpack()) for each in side]


def _stage(quantity: Quantity) -> tuple[int, bool]:
    return quantity.step, quantity.kind != "gradient"


def _expected(whole: Whole) -> dict[Quantity, Expected]:
    """Return the reference's values. Those of several steps come in the order of their stages."""
    has_steps = all(quantity.step for quantity in whole.values)
    expected = {}
    for quantity in sorted(whole.values, key=_stage) if has_steps else whole.values:
        value, start = whole.values[quantity], whole.starts.get(quantity.name)
        is_state = start and quantity.kind == start.kind != "scratch"
        has_changed = start and is_state and not is_same(start.value, value)
        if value is not NotImplemented:
            expected[quantity] = Expected(value, start.value if start and has_changed else None)
    return expected
