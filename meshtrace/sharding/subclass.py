"""A base for DTensor subclasses that keep their type and state. See docs/reference/library.md."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from meshtrace._torch import patches
from meshtrace._torch.compiler import Guard, GuardBuilder, VariableBuilder, install_guard
from meshtrace._torch.dispatch import OpOverload, export_is_tracing, return_and_correct_aliasing
from meshtrace._torch.patching import until_exit
from meshtrace.errors import UsageError
from meshtrace.sharding.casts import (
    State,
    cast_to,
    export_op,
    exportable_classes,
    state_of,
    wrap_as,
)
from meshtrace.sharding.dispatching import run_with

__all__ = ["DTensorBase"]

T = TypeVar("T", bound="DTensorBase")
#: Holds the guard patch, which must last as long as the classes that need it.
_permanent_patches = until_exit()


@functools.cache
def _install_state_guard() -> None:
    """Have Dynamo guard a subclass's state.

    Dynamo guards a DTensor's type and spec only, and a graph has the state baked in.
    """

    def wrap(original: Callable[..., object]) -> Callable[..., object]:
        def wrap_tensor(self: VariableBuilder, value: torch.Tensor) -> object:
            if isinstance(value, DTensorBase) and value.declared_state:
                install_guard(self.source.make_guard(_add_state_guard))
            return original(self, value)

        return wrap_tensor

    _permanent_patches.enter_context(patches.SUBCLASS_STATE.applied(wrap))


def _add_state_guard(builder: GuardBuilder, guard: Guard) -> None:
    expected = state_of(builder.get(guard))
    builder.get_guard_manager(guard).add_lambda_guard(
        lambda tensor: state_of(tensor) == expected,
        [f"the declared state of {guard.name} == {expected!r}"],
        guard.user_stack,
    )


class _FlattenContext(tuple[Any, ...]):
    """DTensor's flatten context, with the state as an attribute: Dynamo requires four items."""

    state: State

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, other) is True and self.state == getattr(other, "state", {})

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def _map_dtensors(fn: Callable[[DTensor], DTensor], value: Any) -> Any:
    if isinstance(value, DTensor):
        return fn(value)
    if type(value) in (list, tuple):
        return type(value)([_map_dtensors(fn, item) for item in value])
    return value


@functools.cache
def _out_of_place(func: OpOverload) -> OpOverload | None:
    """Return ``squeeze`` for ``squeeze_``, or None unless the op is the in-place form of a view."""
    if torch.Tag.inplace_view not in func.tags:
        return None
    packet = getattr(torch.ops.aten, func.overloadpacket.__name__.removesuffix("_"), None)
    view = getattr(packet, func._overloadname, None)
    return view if view is not None and view.is_view else None


class DTensorBase(DTensor):
    """Subclass this in place of DTensor, and results and gradients are of your class.

    Attributes:
        declared_state: The names of the attributes that go with results and gradients. Each has
            a default on the class, and hashable values that are not tensors.

    Example:
        >>> from torch.distributed.tensor import Replicate, Shard
        >>> class Tagged(meshtrace.sharding.DTensorBase):
        ...     declared_state = ("tag",)
        ...     tag = None
        >>> x = Tagged.from_local(torch.ones(2), mesh["tp"], [Shard(0)], tag="a")
        >>> (x + 1).tag, x.redistribute(placements=[Replicate()]).tag
        ('a', 'a')
        >>> x.to_local().shape, x.full_tensor().shape
        (torch.Size([2]), torch.Size([4]))
        >>> Tagged.from_dtensor(x.to_dtensor(), tag="b").tag
        'b'
        >>> Tagged.merge_state(torch.ops.aten.neg.default, [x])
        {'tag': 'a'}
    """

    declared_state: ClassVar[tuple[str, ...]] = ()
    _export_name: ClassVar[str]
    _cast_in_graph: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(cls.declared_state, str):
            raise UsageError(f"declared_state is a tuple of names: ({cls.declared_state!r},)")
        declared = (vars(base).get("declared_state", ()) for base in reversed(cls.__mro__))
        cls.declared_state = tuple(dict.fromkeys(name for names in declared for name in names))
        for name in cls.declared_state:
            if hasattr(DTensorBase, name):
                raise UsageError(f"{cls.__name__} cannot declare {name!r}: DTensor uses that name")
            if not hasattr(cls, name):
                raise UsageError(f"{cls.__name__} declares {name!r}, so give it a class default")
        if cls.declared_state:
            _install_state_guard()
        cls._export_name = f"{cls.__module__}.{cls.__qualname__}"
        while cls._export_name in exportable_classes:
            cls._export_name += "'"
        exportable_classes[cls._export_name] = cls

        # Dynamo cannot pass a class to a graph node, so each class has a function of its own.
        def as_subclass(tensor: DTensor, view: bool, /, **given: object) -> DTensor:
            return cast_to(tensor, cls, cls._complete_state(tensor, given), view=view)

        cls._cast_in_graph = staticmethod(torch.compiler.allow_in_graph(as_subclass))

    @classmethod
    def _complete_state(cls, source: DTensor, given: State) -> State:
        for name, value in given.items():
            if name not in cls.declared_state:
                raise UsageError(
                    f"{cls.__name__} has no state {name!r}; it declares {cls.declared_state}"
                )
            if isinstance(value, torch.Tensor) or type(value).__hash__ is None:
                raise UsageError(
                    f"the state {name!r} must be hashable and no tensor, "
                    f"and is a {type(value).__name__}"
                )
        known = {**state_of(source), **given}
        return {name: known.get(name, getattr(cls, name)) for name in cls.declared_state}

    @classmethod
    def from_dtensor(cls: type[T], tensor: DTensor, /, **state: object) -> T:
        """Make a tensor of this class that shares a DTensor's shard.

        Args:
            tensor: Any DTensor. Gradients flow back to it.
            **state: Values for the declared state. The rest is the tensor's own, or else the
                class's defaults.
        """
        return cls._from_dtensor(tensor, state, view=True)

    @classmethod
    def _from_dtensor(cls: type[T], tensor: DTensor, state: State, *, view: bool) -> T:
        if cls is DTensorBase:
            raise UsageError("DTensorBase is a base: call this on a subclass of it")
        if not isinstance(tensor, DTensor):
            raise UsageError(
                f"from_dtensor takes a DTensor, not a {type(tensor).__name__}; see from_local"
            )
        return cls._cast_in_graph(tensor, view, **state)

    @classmethod
    def from_local(
        cls: type[T],
        local_tensor: torch.Tensor,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        **options: Any,
    ) -> T:
        """``DTensor.from_local``, giving a tensor of this class.

        Args:
            local_tensor: This rank's shard.
            device_mesh: The mesh; by default the current one.
            placements: One for each mesh axis; by default all are Replicate.
            **options: Values for the declared state, and the keywords of ``DTensor.from_local``.
        """
        state = {name: options.pop(name) for name in cls.declared_state if name in options}
        plain = DTensor.from_local(local_tensor, device_mesh, placements, **options)
        return cls._from_dtensor(plain, state, view=False)

    def to_dtensor(self) -> DTensor:
        """This tensor as a plain DTensor. It shares its shard, and gradients flow back."""
        if export_is_tracing():
            return export_op()(self, "", "{}")
        return cast_to(self, DTensor, {}, view=True)

    def redistribute(self: T, *args: Any, **kwargs: Any) -> T:
        """``DTensor.redistribute``, keeping the class and the state.

        Args:
            *args: Passed on.
            **kwargs: Passed on.
        """
        moved = DTensor.redistribute(cast_to(self, DTensor, {}), *args, **kwargs)
        if isinstance(moved, type(self)):
            return moved
        return cast_to(moved, type(self), state_of(self))

    def to_local(self, **kwargs: Any) -> torch.Tensor:
        """``DTensor.to_local``, whose gradient comes back with the class and the state.

        Args:
            **kwargs: Passed on.
        """
        plain = cast_to(self, DTensor, {})
        if getattr(self, "_is_param", False):
            plain._is_param = True
        return DTensor.to_local(plain, **kwargs)

    # The ops of an exported program call these names, to get past a subclass's overrides.
    _base_redistribute, _base_to_local = redistribute, to_local

    def full_tensor(self, **kwargs: Any) -> torch.Tensor:
        """Gather the whole tensor through this class's ``redistribute``.

        Args:
            **kwargs: Passed on to ``DTensor.to_local``, such as ``grad_placements``.
        """
        whole = self.redistribute(placements=[Replicate()] * self.device_mesh.ndim)
        return DTensor.to_local(cast_to(whole, DTensor, {}), **kwargs)

    @classmethod
    def merge_state(cls, func: OpOverload, operands: Sequence["DTensorBase"]) -> State:
        """Decide the state of an op's results. Override it to combine the operands' states.

        Args:
            func: The op.
            operands: Its arguments that are DTensorBase tensors, in order.

        Returns:
            Names to values; by default the state of the first operand of this class.
        """
        return state_of(next((t for t in operands if isinstance(t, cls)), operands[0]))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        originals: dict[int, DTensor] = {}
        plains: dict[int, DTensor] = {}
        operands: list[DTensorBase] = []

        def unwrap(tensor: DTensor) -> DTensor:
            if id(tensor) not in plains:
                plain = tensor
                if isinstance(tensor, DTensorBase):
                    if not issubclass(cls, type(tensor)):
                        raise UsageError(
                            f"{func} got a {cls.__name__} and a {type(tensor).__name__}; "
                            "convert one with from_dtensor or to_dtensor"
                        )
                    plain = wrap_as(tensor, DTensor, {})
                plains[id(tensor)], originals[id(plain)] = plain, tensor
            if isinstance(tensor, DTensorBase):
                operands.append(tensor)
            return plains[id(tensor)]

        args, kwargs = tuple(args), kwargs or {}
        plain_args = _map_dtensors(unwrap, args)
        plain_kwargs = {name: _map_dtensors(unwrap, value) for name, value in kwargs.items()}

        # DTensor's own squeeze_ can leave a stale spec, and reshapes a shard that others share.
        if (view := _out_of_place(func)) is not None:
            viewed = run_with(cls._op_dispatcher, view, plain_args, plain_kwargs)
            args[0]._local_tensor, args[0]._spec = viewed._local_tensor, viewed._spec
            return return_and_correct_aliasing(func, args, kwargs, args[0])

        result = run_with(cls._op_dispatcher, func, plain_args, plain_kwargs)
        mutable = func._schema.is_mutable
        if mutable:
            for plain in plains.values():
                original = originals[id(plain)]
                original._local_tensor, original._spec = plain._local_tensor, plain._spec

        def rewrap(value: Any, sources: Sequence[DTensorBase]) -> Any:
            def rewrap_one(tensor: DTensor) -> DTensor:
                if mutable and id(tensor) in originals:
                    return originals[id(tensor)]
                if type(tensor) is not DTensor or not sources:
                    return tensor
                return wrap_as(tensor, cls, cls.merge_state(func, sources))

            return _map_dtensors(rewrap_one, value)

        if isinstance(result, list | tuple) and func.__name__.startswith("_foreach_"):
            columns = [a if isinstance(a, list | tuple) else [a] * len(result) for a in args]
            return [
                rewrap(item, [t for t in row if isinstance(t, DTensorBase)])
                for item, *row in zip(result, *columns, strict=True)
            ]
        if func.namespace == "meshtrace" and func.__name__.startswith("as_subclass"):
            return result
        result = rewrap(result, operands)
        return return_and_correct_aliasing(func, args, kwargs, result) if func.is_view else result

    def _like(self: T, plain: DTensor) -> T:
        """meshtrace.opaque calls this where it rebuilds a DTensor from its shard."""
        return wrap_as(plain, type(self), state_of(self))

    def __tensor_flatten__(self) -> tuple[list[str], _FlattenContext]:
        names, items = super().__tensor_flatten__()
        context = _FlattenContext(items)
        context.state = state_of(self)
        return names, context

    @classmethod
    def __tensor_unflatten__(
        cls: type[T],
        inner_tensors: Mapping[str, object],
        flatten_spec: _FlattenContext,
        outer_size: Sequence[int],
        outer_stride: Sequence[int],
    ) -> T:
        plain = DTensor.__tensor_unflatten__(inner_tensors, flatten_spec, outer_size, outer_stride)
        return wrap_as(plain, cls, flatten_spec.state, plain.requires_grad)

    def __coerce_same_metadata_as_tangent__(
        self, flatten_spec: tuple[Any, ...], expected_type: type | None = None
    ) -> DTensor | None:
        cls = expected_type or type(self)
        if cls is not DTensor and not issubclass(cls, DTensorBase):
            return None
        moved = self.redistribute(self.device_mesh, flatten_spec[0])
        return cast_to(moved, cls, getattr(flatten_spec, "state", {}))

    def _stable_hash_for_caching(self) -> str:
        key = (super()._stable_hash_for_caching(), self._export_name, state_of(self))
        return hashlib.sha256(repr(key).encode()).hexdigest()

    def __repr__(self) -> str:  # type: ignore[override]
        fields = super().__repr__().removeprefix("DTensor(").removesuffix(")")
        state = "".join(f", {name}={value!r}" for name, value in state_of(self).items())
        return f"{type(self).__name__}({fields}{state})"
