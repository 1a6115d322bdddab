"""Registering types with torch, and taking it all back."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Literal, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch import opaque_types, patches
from meshtrace._torch.compiler import reset_code_caches
from meshtrace._torch.dispatch import pytree
from meshtrace._torch.dtensor import DTensorSpec
from meshtrace._torch.opaque_types import (
    MemberType,
    ReferenceBase,
    kind_of,
    registered,
    registered_info,
)
from meshtrace._torch.patching import until_exit
from meshtrace._torch.version import require_supported_torch
from meshtrace.errors import UsageError, require_one_of
from meshtrace.opaque.dynamo_support import (
    bypassing_graph_cache,
    inlining_our_ops,
    specs_stay_traceable,
)
from meshtrace.opaque.export_support import exporting_dtensors
from meshtrace.opaque.meshes import group_names, telling_groups_apart, tracking_meshes
from meshtrace.opaque.reprs import fx_repr, replacing_repr

C = TypeVar("C", bound=type)
#: Names to read from the real object while compiling, or names mapped to "real" or "inline".
Members = Iterable[str] | Mapping[str, Literal["real", "inline"]]

_lock = threading.RLock()
_undo = until_exit()
_installed: set[str] = set()


def _install_once(
    part: str, contexts: Callable[[], Iterable[AbstractContextManager[None]]]
) -> None:
    with _lock:
        if part in _installed:
            return
        require_supported_torch()
        with ExitStack() as stack:
            for context in contexts():
                stack.enter_context(context)
            _undo.enter_context(stack.pop_all())
        _installed.add(part)
        reset_code_caches()  # Code compiled earlier has the old guards.


def install_mesh_identity() -> None:
    """Install only the part that torch.compile needs."""
    _install_once("mesh", lambda: (_guarding_groups(), bypassing_graph_cache()))


def install() -> None:
    """Register DeviceMesh and DTensorSpec, and let torch.export take DTensors. Idempotent.

    Raises:
        UsageError: If DTensorSpec is already a pytree node or an opaque reference type.

    Example:
        >>> meshtrace.opaque.install()
        >>> spec = torch.distributed.tensor.ones(2, device_mesh=mesh)._spec
        >>> meshtrace.opaque.kind_of(type(spec))
        'value'
    """

    def contexts() -> Iterable[AbstractContextManager[None]]:
        _require_spec_can_be_a_value()
        yield patches.FX_REPRS.applied(replacing_repr)
        if kind_of(DTensorSpec) is None and patches.SPEC_VALUE.is_wanted():
            yield registered(DTensorSpec, "value")
            yield specs_stay_traceable()
        yield tracking_meshes()
        yield telling_groups_apart()
        yield exporting_dtensors()
        yield inlining_our_ops()

    _install_once("spec", contexts)
    install_mesh_identity()


def uninstall() -> None:
    """Restore torch, and drop the types registered here. Exported programs need them to run.

    Example:
        >>> meshtrace.opaque.install()
        >>> meshtrace.opaque.uninstall()
    """
    with _lock:
        _undo.close()
        if _installed:
            _installed.clear()
            reset_code_caches()


def _guarding_groups() -> AbstractContextManager[None]:
    if not patches.GROUP_GUARD.is_wanted():
        return nullcontext()
    stock = registered_info(DeviceMesh)
    stock_guard = stock.guard_fn
    assert stock_guard is not None, "torch guards on a mesh's ranks and names"
    return registered(
        DeviceMesh,
        "reference",
        guard_fn=lambda mesh: [*stock_guard(mesh), group_names(mesh)],
        members=stock.members,
        reconstruct_fn=stock.reconstruct_fn,
    )


def _require_spec_can_be_a_value() -> None:
    if DTensorSpec in pytree.SUPPORTED_NODES:
        raise UsageError(
            "DTensorSpec is registered as a pytree node, and a type cannot be both that and "
            "opaque. Remove the call torch.utils._pytree.register_constant(DTensorSpec) (or "
            "register_pytree_node, or register_dataclass): meshtrace makes it unnecessary."
        )
    if kind_of(DTensorSpec) == "reference":
        raise UsageError(
            "DTensorSpec is registered as an opaque reference type, and export needs it as a "
            "value type. Remove the call register_opaque_type(DTensorSpec, typ='reference') (or "
            f"register_custom_class). If torch {torch.__version__} makes that call itself, "
            "upgrade meshtrace, or export under torch 2.16 and load the file here. "
            "meshtrace.compile and meshtrace.load still work."
        )


def _member_types(members: Members) -> dict[str, object]:
    if isinstance(members, str):
        members = [members]
    ways = dict(members) if isinstance(members, Mapping) else dict.fromkeys(members, "real")
    types = {"real": MemberType.USE_REAL, "inline": MemberType.INLINED}
    for way in ways.values():
        if not isinstance(way, MemberType):
            require_one_of("way to trace a member", way, types)
    return {name: types.get(way, way) for name, way in ways.items()}


def _register(cls: type, kind: opaque_types.OpaqueKind, **options: object) -> None:
    if cls in pytree.SUPPORTED_NODES:
        raise UsageError(f"{cls.__qualname__} is a pytree node; remove that registration first")
    if kind_of(cls) not in (None, kind):
        raise UsageError(f"{cls.__qualname__} is already an opaque {kind_of(cls)} type")
    with _lock:
        _undo.enter_context(registered(cls, kind, **options))


def _require_own_class(cls: object) -> None:
    if not isinstance(cls, type) or cls.__module__.partition(".")[0] in ("builtins", "torch"):
        raise UsageError(f"only a class of your own can be registered, and {cls!r} is not one")


def register_reference(
    cls: C, *, guard: Callable[[Any], Sequence[object]] | None = None, members: Members = ()
) -> C:
    """Make instances of a class inputs of compiled graphs, until ``uninstall()``.

    Args:
        cls: A class of your own that derives from ``ReferenceBase``.
        guard: Takes an instance and gives a list. Code recompiles when that list changes.
        members: The names that compiled code may read from the real object, or a mapping of
            names to ``"real"`` or ``"inline"``, which traces into the member.

    Returns:
        The class, so that this works as a decorator.

    Example:
        >>> class Knob(meshtrace.opaque.ReferenceBase):
        ...     level = 2
        >>> _ = meshtrace.opaque.register_reference(Knob, members=["level"])
        >>> torch.compile(lambda x, knob: x * knob.level, backend="eager")(torch.ones(1), Knob())
        tensor([2.])
    """
    _require_own_class(cls)
    if not isinstance(cls, type(ReferenceBase)):
        raise UsageError(
            f"a reference type must derive from meshtrace.opaque.ReferenceBase: "
            f"write `class {cls.__name__}(meshtrace.opaque.ReferenceBase)`"
        )
    guard_fn = None if guard is None else lambda obj: list(guard(obj))
    _register(cls, "reference", guard_fn=guard_fn, members=_member_types(members))
    return cls


def register_value(cls: C, *, members: Members = (), examples: Iterable[object] = ()) -> C:
    """Make instances of a class constants of graphs, until ``uninstall()``.

    Args:
        cls: A class of your own with ``__eq__``, ``__hash__``, and an ``__fx_repr__`` that
            returns ``(source, globals)``.
        members: As for ``register_reference``.
        examples: Instances whose equality, hash and repr are checked now. Every instance that FX
            writes is checked then.

    Returns:
        The class, so that this works as a decorator.

    Raises:
        UsageError: If a method is missing, or an example does not come back equal from its repr.

    Example:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class Scale:
        ...     factor: int
        ...     def __fx_repr__(self):
        ...         return f"Scale({self.factor})", {"Scale": Scale}
        >>> meshtrace.opaque.kind_of(meshtrace.opaque.register_value(Scale, examples=[Scale(2)]))
        'value'
    """
    _require_own_class(cls)
    for method, lacking, why in (
        ("__eq__", cls.__eq__ is object.__eq__, "compiled code is guarded on equality"),
        ("__hash__", cls.__hash__ in (None, object.__hash__), "equal values are one cache key"),
        ("__fx_repr__", not hasattr(cls, "__fx_repr__"), "it gives the graph (source, globals)"),
    ):
        if lacking:
            raise UsageError(f"{cls.__qualname__} needs a {method} of its own: {why}")
    for example in examples:
        _check_round_trip(example, *fx_repr(example))

    def checked(original: Callable[[object], object]) -> Callable[[object], object]:
        def __fx_repr__(self: object) -> object:
            result = original(self)
            if isinstance(result, tuple) and len(result) == 2:
                _check_round_trip(self, *result)
            return result

        return __fx_repr__

    _register(cls, "value", members=_member_types(members))
    _undo.enter_context(patches.FX_REPRS.applied_to(cls, "__fx_repr__", checked))
    return cls


def _check_round_trip(value: object, source: str, names: Mapping[str, object]) -> None:
    what = f"the FX repr of {type(value).__qualname__}, {source!r},"
    for name, held in names.items():
        if name != "torch" and str(getattr(held, "__module__", "")).startswith("torch."):
            raise UsageError(
                f"{what} has the global {name!r}, which FX drops: name it from `torch.`"
            )
    try:
        # This is the class's own code, which every graph that holds the value will run anyway.
        again = eval(source, {"torch": torch, **names})
    except Exception as error:
        raise UsageError(f"{what} does not evaluate: {type(error).__name__}: {error}") from None
    if type(again) is not type(value) or again != value:
        raise UsageError(f"{what} evaluates to {again!r}, which does not equal {value!r}")
    try:
        same_hash = hash(again) == hash(value)
    except TypeError as error:
        raise UsageError(f"{type(value).__qualname__} cannot be hashed: {error}") from None
    if not same_hash:
        raise UsageError(f"{what} evaluates to an equal value with another hash")
