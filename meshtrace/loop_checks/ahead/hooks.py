"""The user's methods that are called from code which cannot be read, such as a library's loop."""

import re
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType, MethodType

from meshtrace.loop_checks.ahead.members import Call, bound
from meshtrace.loop_checks.ahead.sources import is_read_class

_IN_THE_LOOP = re.compile(r"epoch|batch|step|forward|loss|log|eval|valid|save")
_AFTER_THE_LOOP = re.compile(r"test|predict")


def hooks_of(objects: Iterable[object], names: Collection[str]) -> Iterator[Call]:
    """Yield the methods that have one of these names, and those that look like hooks of a loop.

    A hook overrides a library's method, or its name starts with ``on_``.
    """
    for value in objects:
        own = list(filter(is_read_class, kinds := type(value).__mro__))
        inherited = {name for kind in kinds if not is_read_class(kind) for name in vars(kind)}
        for name, method in (each for kind in own for each in vars(kind).items()):
            repeats = _IN_THE_LOOP.search(name) and not _AFTER_THE_LOOP.search(name)
            is_a_hook = repeats and (name in inherited or name.startswith("on_"))
            is_due = (is_a_hook or name in names) and type(method) is FunctionType
            if is_due and (call := bound(MethodType(method, value))):
                yield call
