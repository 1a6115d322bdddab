"""Whether two epochs that were shuffled alike begin with the same samples."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from meshtrace.loop_checks.data.batches import (
    Fetch,
    Pairs,
    Shuffle,
    have_an_equal_part,
    have_the_same_samples,
)

#: So many steps of each epoch are compared.
FIRST_STEPS = 2


@dataclass
class Start:
    """A shuffle, and the steps that follow it."""

    shuffle: Shuffle
    #: A hash of its generator's state, and the number of items.
    state: int
    size: int
    is_torchs: bool
    #: Whether a loader has made it inside a step, as when gradients accumulate across two epochs.
    is_mid_step: bool
    #: How many forwards had run, and how many modules had been seen at the last update.
    forwards: int
    modules: int
    #: The calls that lead to the loop in which its first step runs.
    stage: Hashable = None
    #: For each step: a hash of the model's first input, if that has true values, and its loaders.
    inputs: list[int | None] = field(default_factory=list)
    loaders: list[set[int]] = field(default_factory=list)
    #: The first fetches of each loader after the shuffle, in the order in which they came.
    fetches: dict[int, list[Fetch]] = field(default_factory=dict)
    #: Whether random numbers were drawn on the way to one of these steps, but the first.
    is_augmented: bool = False
    #: Whether some of those may have been the indices of samples.
    may_draw_samples: bool = False
    #: Whether another shuffle of about as many items has come with it, and had a new state.
    is_mixed_anew: bool = False


def begin_alike(old: Start, new: Start) -> bool:
    """An equal shuffle proves nothing alone, since it may be used on another shard of the data."""
    inputs = list(zip(old.inputs, new.inputs, strict=False))
    is_mid_step = old.is_mid_step or new.is_mid_step
    if len(inputs) < FIRST_STEPS and (is_mid_step or not new.shuffle.is_a_samplers):
        return False
    loaders = set(old.fetches).intersection(new.fetches, *old.loaders, *new.loaders)
    if is_mid_step and next(iter(new.fetches), None) not in loaders:
        return False  # The loader that has shuffled is an evaluation's.
    if have_an_equal_part(([a], [b]) for a, b in inputs):
        return True
    if new.is_mixed_anew:
        return False
    if old.fetches and new.fetches:
        pairs = (list(zip(old.fetches[key], new.fetches[key], strict=False)) for key in loaders)
        return bool(loaders) and all(_is_repeated(each, new) for each in pairs)
    return new.is_torchs and not new.may_draw_samples and (new.is_augmented or None in new.inputs)


def _is_repeated(steps: Pairs, new: Start) -> bool:
    """A data set that has loaded another shard has other samples under the same indices."""
    is_unchanged = all(a.contents == b.contents for a, b in steps)
    has_an_equal_part = have_an_equal_part((a.parts, b.parts) for a, b in steps)
    return have_the_same_samples(steps) and (is_unchanged or has_an_equal_part or new.is_augmented)
