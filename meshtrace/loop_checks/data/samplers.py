"""Tells from their code whether a sampler goes by the epoch, and a data set by index or rank."""

import dis
import itertools
import re
from functools import cache
from types import CodeType, FunctionType

from torch.utils.data import SequentialSampler, Subset

_DRAWING = re.compile(r"shuffle|perm|rand|choice|sample$|multinomial")
_SHARING = re.compile(
    r"(?i)rank|shard(?!s$)|node|process_(index|id|group)|num_processes|environ|getenv"
)
_PROCESS = re.compile(r"getpid|current_process|get_ident|get_native_id")


def _code_of(value: object, method: str) -> CodeType | None:
    return getattr(getattr(type(value), method, None), "__code__", None)


def goes_by_the_epoch(sampler: object) -> bool:
    code = _code_of(sampler, "set_epoch")
    only_sets_it = code is not None and not any(map(_DRAWING.search, code.co_names))
    return only_sets_it or isinstance(sampler, SequentialSampler)


def asks_for_its_rank(stream: type) -> bool:
    return _uses_a_name(stream, _SHARING)


def asks_for_its_process(stream: type) -> bool:
    """Real workers differ in that, and the simulated ones do not."""
    return _uses_a_name(stream, _PROCESS)


@cache
def _uses_a_name(stream: type, pattern: re.Pattern[str]) -> bool:
    methods = (each for kind in stream.__mro__ for each in vars(kind).values())
    codes = [each.__code__ for each in methods if type(each) is FunctionType]
    for code in codes:
        codes += (each for each in code.co_consts if type(each) is CodeType)
    return any(pattern.search(name) for code in codes for name in code.co_names + code.co_freevars)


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
    # From Python 3.13 on, one instruction may store a first name and load a second.
    return any(
        "LOAD" in each.opname and not (each.opname.startswith("STORE") and each.argval[0] == name)
        for each in itertools.islice(own, 1)
    )
