"""Tells from their code whether a sampler goes by the epoch, and a data set by its index."""

import dis
import itertools
import re
from functools import cache
from types import CodeType

from torch.utils.data import SequentialSampler, Subset

_DRAWING = re.compile(r"shuffle|perm|rand|choice|sample$|multinomial")


def _code_of(value: object, method: str) -> CodeType | None:
    return getattr(getattr(type(value), method, None), "__code__", None)


def goes_by_the_epoch(sampler: object) -> bool:
    code = _code_of(sampler, "set_epoch")
    only_sets_it = code is not None and not any(map(_DRAWING.search, code.co_names))
    return only_sets_it or isinstance(sampler, SequentialSampler)


def is_indexed(dataset: object) -> bool:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return _uses_its_index(_code_of(dataset, "__getitem__"))


@cache
def _uses_its_index(code: CodeType | None) -> bool:
    """A data set may ignore the index, or overwrite it, and draw each sample at random."""
    if code is None or code.co_argcount < 2:
        return True
    name = code.co_varnames[1]
    uses = (each for each in dis.get_instructions(code) if each.opname != "MAKE_CELL")
    own = (e for e in uses if e.argval == name or (type(e.argval) is tuple and name in e.argval))
    return any("LOAD" in each.opname for each in itertools.islice(own, 1))
