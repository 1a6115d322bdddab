"""How many items a loop's iterator has left."""

import gc
import operator
from types import GeneratorType

from meshtrace._torch import frames
from meshtrace._torch.loaders import LoaderIterator, batches_left

OVER_A_RANGE = type(iter(range(0)))
_WITH_A_LENGTH: tuple[type, ...] = (OVER_A_RANGE, type(iter([])), type(iter(())))
#: These packages' generators pass on the items of one other iterator.
_PASSING_ON = ("tqdm", "accelerate")


def items_left(rest: object) -> int | None:
    if type(rest) in _WITH_A_LENGTH:
        return operator.length_hint(rest)
    if issubclass(type(rest), LoaderIterator):
        return batches_left(rest)  # type: ignore[arg-type]
    package = type(rest) is GeneratorType and frames.package_of(rest.gi_code.co_filename)
    if type(rest) is enumerate or package in _PASSING_ON:
        return next((n for n in map(items_left, gc.get_referents(rest)) if n is not None), None)
    return None
