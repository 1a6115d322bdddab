"""Reading a kernel for the names of collectives, as a last resort where it cannot be run."""

import inspect
import re
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any

from meshtrace._torch.frames import DISTRIBUTED, is_user_file

_COLLECTIVE_NAME = re.compile(
    r"(all_?(gather|reduce)|reduce_scatter|all_?to_?all|batch_isend_irecv|_?c10d)\w*"
    r"|i?send|i?recv|barrier|broadcast|redistribute|full_tensor"
)
#: Tensors have methods of these names too, so they count only for torch.distributed's functions.
_AMBIGUOUS_NAMES = ("gather", "scatter", "reduce")


@cache
def names_a_collective(kernel: Callable[..., object]) -> bool:
    """Whether it, or a function that it names, names one. A no proves nothing."""
    pending: list[Any] = [kernel]
    seen = set()
    while pending:
        value = pending.pop()
        function = inspect.unwrap(getattr(value, "__func__", getattr(value, "func", value)))
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        file, name = function.__code__.co_filename, function.__name__
        if DISTRIBUTED.holds(file) and (
            name in _AMBIGUOUS_NAMES or _COLLECTIVE_NAME.fullmatch(name)
        ):
            return True
        if not is_user_file(file):
            continue
        names = _names_in(function.__code__)
        if any(map(_COLLECTIVE_NAME.fullmatch, names)):
            return True
        values = [
            *inspect.getclosurevars(function).nonlocals.values(),
            *(function.__globals__.get(name) for name in names),
        ]
        pending += (inspect.getattr_static(each, name, None) for each in values for name in names)
        pending += (item for each in values if type(each) is dict for item in each.values())
        pending += values
    return False


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*inner)
