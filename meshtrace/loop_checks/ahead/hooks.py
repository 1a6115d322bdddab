"""The user's methods that a library's loop calls, such as ``on_train_epoch_end``."""

import gc
import re
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType

from meshtrace._torch import frames
from meshtrace.loop_checks.ahead.members import Call, bound

_IN_THE_LOOP = re.compile(r"epoch|batch|step|forward|loss|log|eval|valid|save")
_AFTER_THE_LOOP = re.compile(r"test|predict")


def own_objects() -> list[object]:
    """Return all objects of the user's own classes. It takes a tenth of a second."""
    living = gc.get_objects()
    own = set(filter(_is_own_class, set(map(type, living))))
    return [each for each in living if type(each) in own]


def _is_own_class(kind: type) -> bool:
    home = sys.modules.get(str(kind.__module__))
    return home is not None and frames.is_own_file(vars(home).get("__file__") or "<built in>")


def hooks_of(objects: Iterable[object]) -> Iterator[Call]:
    """Yield the methods that override a library's, and whose names say that they repeat."""
    for value in objects:
        kinds = type(value).__mro__
        inherited = {name for kind in kinds if not _is_own_class(kind) for name in vars(kind)}
        for name, method in (
            each for kind in filter(_is_own_class, kinds) for each in vars(kind).items()
        ):
            repeats = _IN_THE_LOOP.search(name) and not _AFTER_THE_LOOP.search(name)
            is_a_hook = repeats and name in inherited and type(method) is FunctionType
            if is_a_hook and (call := bound(MethodType(method, value))):
                yield call
