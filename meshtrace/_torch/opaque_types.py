"""torch's registry of opaque types, whose names changed in 2.14."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch._library import opaque_object
from torch.distributed.device_mesh import DeviceMesh

OpaqueKind = Literal["reference", "value"]
MemberType = opaque_object.MemberType

_RENAMED = hasattr(opaque_object, "register_custom_class")
_TYP = {"reference": "symbolic", "value": "constant"} if _RENAMED else {}
#: The base class that torch wants reference types to have.
ReferenceBase: type = DeviceMesh.__mro__[1]


def info_of(cls: type) -> opaque_object._OpaqueTypeInfo | None:
    """Return torch's record for a class or its nearest registered base, or None."""
    return opaque_object._resolve_opaque_type_info(cls)


def registered_info(cls: type) -> opaque_object._OpaqueTypeInfo:
    """Return torch's record for a class that is known to be registered."""
    info = info_of(cls)
    assert info is not None, f"{cls.__qualname__} is not an opaque type"
    return info


def kind_of(cls: type) -> OpaqueKind | None:
    """Tell how a class is registered with torch as an opaque type.

    Args:
        cls: Any class. It counts as registered if one of its bases is.

    Returns:
        ``"reference"``, ``"value"``, or None if it is not opaque.

    Example:
        >>> meshtrace.opaque.kind_of(type(mesh)), meshtrace.opaque.kind_of(int)
        ('reference', None)
    """
    info = info_of(cls)
    if info is None:
        return None
    return "value" if info.opaque_typ in ("value", "constant") else "reference"


def value_types() -> list[type]:
    """Return the types outside torch that are registered as values, or derive from one that is."""
    found = [cls for cls in opaque_object._OPAQUE_TYPES if kind_of(cls) == "value"]
    for cls in found:
        found += type.__subclasses__(cls)
    return [cls for cls in found if cls.__module__.partition(".")[0] != "torch"]


@contextmanager
def registered(cls: type, kind: OpaqueKind, **options: object) -> Iterator[None]:
    """Register inside the block, and put back what was there before."""
    before = opaque_object._OPAQUE_TYPES.get(cls)
    register = getattr(
        opaque_object, "register_custom_class" if _RENAMED else "register_opaque_type"
    )
    try:
        register(cls, typ=_TYP.get(kind, kind), **options)
    except RuntimeError as error:
        # torch's last step gives the name to its C++ side, which refuses a name that it knows.
        # The Python side of the registration is complete by then.
        if "already registered" not in str(error):
            raise
    name = registered_info(cls).class_name
    try:
        yield
    finally:
        if before is not None:
            opaque_object._OPAQUE_TYPES[cls] = opaque_object._OPAQUE_TYPES_BY_NAME[name] = before
        else:  # Before 2.16, torch has no function that removes a registration.
            torch._C._unregister_opaque_type(name)  # type: ignore[attr-defined]
            opaque_object._OPAQUE_TYPES.pop(cls, None)
            opaque_object._OPAQUE_TYPES_BY_NAME.pop(name, None)
