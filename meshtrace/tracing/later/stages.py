"""Tells a loop over a few stages of training, such as folds or lengths of context, from others."""

import itertools

from meshtrace.tracing.later.iterators import OVER_A_RANGE, copy_of, parts_of

#: A loop with more items to come goes over epochs or files, which are taken to be alike.
_MAX_STAGES = 7


def has_stages_left(rest: object) -> bool:
    """Return whether an iterator has a few more items. A ``range`` is taken to count epochs."""
    items = list(itertools.islice(copy_of(rest) or (), _MAX_STAGES + 1))
    return 0 < len(items) <= _MAX_STAGES and not is_over_a_range(rest)


def is_over_a_range(rest: object) -> bool:
    return any(type(each) is OVER_A_RANGE for each in parts_of(rest))
