"""Tells a loop over a few stages of training, such as folds or lengths of context, from others."""

import itertools
import os
from typing import Any

import numpy
import torch

from meshtrace.tracing.later.iterators import OVER_A_RANGE, copy_of, parts_of

#: A loop with more items to come goes over epochs or files, which are taken to be alike.
MAX_STAGES = 7
#: No further stage is begun after this many steps of leaving.
STEPS_FOR_STAGES = 24


def goes_over_stages(rest: object, loops_inside: int) -> bool:
    """A ``range`` around a single loop counts epochs.

    Ranks may have different numbers of files or batches left, so those are no stages.
    """
    items = list(itertools.islice(copy_of(rest) or (), MAX_STAGES + 1))
    is_a_range = any(type(each) is OVER_A_RANGE for each in parts_of(rest))
    is_short = 0 < len(items) <= MAX_STAGES
    return is_short and loops_inside > is_a_range and not any(map(_is_data, items))


def _is_data(item: Any) -> bool:
    if type(item) in (tuple, list):
        return any(map(_is_data, item[:MAX_STAGES]))
    is_a_path = type(item) is str and ("/" in item or "." in item)
    return is_a_path or issubclass(type(item), os.PathLike | torch.Tensor | numpy.ndarray)
