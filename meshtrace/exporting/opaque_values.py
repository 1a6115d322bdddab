"""A user's opaque value in a saved graph: the name of its type, and its constructor's arguments."""

import enum
from dataclasses import dataclass
from typing import Any

import torch

from meshtrace._torch.opaque_types import kind_of, value_types
from meshtrace.errors import UsageError
from meshtrace.opaque.reprs import fx_repr


@dataclass
class Construction:
    cls: type
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] | None = None

    def __call__(self, *args: object, **kwargs: object) -> "Construction":
        return Construction(self.cls, args, kwargs)


def name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def construction_of(value: object) -> Construction:
    """Return the call that the value's FX repr makes.

    It is evaluated with its classes held back.
    """
    cls = type(value)
    if isinstance(value, enum.Enum):
        return Construction(cls, (value.value,), {})
    source, names = fx_repr(value)
    held_back = {
        name: Construction(each)
        for name, each in names.items()
        if isinstance(each, type) and kind_of(each) == "value"
    }
    try:
        # This is the class's own code, which the graph that holds the value runs anyway.
        call = eval(source, {"torch": torch, **names, **held_back})
    except (AttributeError, TypeError):
        call = None
    if not isinstance(call, Construction) or call.cls is not cls or call.kwargs is None:
        raise UsageError(
            f"cannot save the constant {source}: a file can name only a type, so the FX repr must "
            f"call the class itself, as in {cls.__name__}(...)"
        )
    return call


def construct(name: str, args: list[object], kwargs: dict[str, Any]) -> object:
    """Make an opaque value from its saved call.

    Only a type that this process has registered is ever called, and nothing is imported.
    """
    cls = next((each for each in reversed(value_types()) if name_of(each) == name), None)
    if cls is None:
        raise LookupError(f"the opaque value type {name!r}; call opaque.register_value on it first")
    return cls(*args, **kwargs)
