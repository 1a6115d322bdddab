"""Changing the class and the declared state of a DTensor, under autograd and under export."""

import ast
import functools
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor

from meshtrace._torch.dispatch import OpOverload, export_is_tracing
from meshtrace._torch.dtensor import op_handlers
from meshtrace.errors import UsageError

D = TypeVar("D", bound=DTensor)
State = Mapping[str, Any]

#: The subclasses of DTensorBase, by the name that an exported graph knows them by.
exportable_classes: weakref.WeakValueDictionary[str, type[DTensor]] = weakref.WeakValueDictionary()
#: An op is removed when its library is collected, so the library is kept here.
_libraries: list[torch.library.Library] = []


def state_of(tensor: torch.Tensor) -> dict[str, object]:
    return {name: getattr(tensor, name) for name in getattr(type(tensor), "declared_state", ())}


def wrap_as(tensor: DTensor, cls: type[D], state: State, requires_grad: bool | None = None) -> D:
    """Return the same shard and spec as a ``cls``, unknown to autograd."""
    local = tensor._local_tensor
    wanted = local.requires_grad if requires_grad is None else requires_grad
    # The constructor is avoided because export records DTensor.__init__ in its graph.
    result = torch.Tensor._dtensor__new__(cls, local, tensor._spec, requires_grad=wanted)
    vars(result).update(state)
    return result


def _retype(tensor: torch.Tensor, cls: type[D], state: State) -> D:
    for name in state_of(tensor):
        vars(tensor).pop(name, None)
    tensor.__class__ = cls
    vars(tensor).update(state)
    return tensor  # type: ignore[return-value]


class _Cast(torch.autograd.Function):
    """A change of class that autograd follows.

    Pass ``view`` if the user still holds the source, so that autograd knows the two share data.
    """

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, cls: type[DTensor], state: State, view: bool) -> DTensor:
        ctx.source = type(tensor), state_of(tensor)
        ctx.set_materialize_grads(False)
        if view:
            return _retype(torch.ops.aten.alias(tensor), cls, state)
        return wrap_as(tensor, cls, state)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor | None) -> tuple[DTensor | None, None, None, None]:
        return None if gradient is None else cast_to(gradient, *ctx.source), None, None, None


def cast_to(tensor: DTensor, cls: type[D], state: State, *, view: bool = False) -> D:
    """Change a DTensor's type, differentiably.

    The gradient gets the type and state of ``tensor``.
    """
    if not export_is_tracing():
        view = view and not torch.is_inference_mode_enabled()  # DTensor's views can fail there.
        if view and not (tensor.requires_grad and torch.is_grad_enabled()):
            return _retype(tensor.detach(), cls, state)
        return _Cast.apply(tensor, cls, state, view)
    # Export keeps redistribute and to_local as ops, whose kernels take a subclass.
    if cls is DTensor:
        return tensor  # type: ignore[return-value]
    text = repr(dict(state))
    try:
        literal = ast.literal_eval(text) == state
    except (ValueError, SyntaxError):
        literal = False
    if not literal:
        raise UsageError(
            f"cannot export a {cls.__name__} made in forward with the state {text}: "
            "use strings, numbers, None and tuples of them"
        )
    return export_op()(tensor, cls._export_name, text)  # type: ignore[attr-defined]


def _as_subclass(tensor: DTensor, name: str, state: str) -> DTensor:
    """The kernel of ``export_op``. An empty name stands for DTensor itself."""
    if not name:
        return _Cast.apply(tensor, DTensor, {}, False)
    if name not in exportable_classes:
        raise UsageError(f"this program uses the DTensor subclass {name}; import it first")
    return _Cast.apply(tensor, exportable_classes[name], ast.literal_eval(state), False)


@functools.cache
def export_op() -> OpOverload:
    """Return the op that stands for a cast in an exported graph. It is defined on first use."""
    library = torch.library.Library("meshtrace", "FRAGMENT")
    _libraries.append(library)
    library.define("as_subclass(Tensor tensor, str name, str state) -> Tensor")
    library.impl("as_subclass", _as_subclass, "CompositeImplicitAutograd")
    op = torch.ops.meshtrace.as_subclass.default
    # Under inference_mode the op reaches DTensor whole, which has no rule for it.
    op_handlers()[op] = lambda _, args, kw: _as_subclass(*args, **kw)
    return op
