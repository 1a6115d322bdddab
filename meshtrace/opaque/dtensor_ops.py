"""``from_local``, ``redistribute`` and ``to_local`` as ops, with their spec as an inline constant.

Stock export traces through these three. That bakes in one rank's slices and group names, loses
an embedding's mask, and leaves a graph that is wrong once decomposed. Kept whole, they run
through DTensor itself when the program is called, on whichever rank calls it.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement

from meshtrace._torch import patches
from meshtrace._torch.dispatch import DisableTorchFunction, OpOverload, export_is_tracing
from meshtrace._torch.dtensor import (
    DTensorSpec,
    TensorMeta,
    compute_global_tensor_info,
    op_handlers,
)
from meshtrace._torch.opaque_types import registered_info
from meshtrace._torch.patching import together
from meshtrace.errors import UsageError
from meshtrace.opaque.inference import prepare_refusals, refusing
from meshtrace.opaque.meshes import live_mesh

_library: torch.library.Library | None = None
#: Whether the export under way is for training. Its ops then say so, and keep what the backward
#: needs: the placements and the dtype of the gradient.
for_training = ContextVar("for_training", default=False)
#: Whether a traced backward is running. Export could only guess its gradients' placements.
in_traced_backward = ContextVar("in_traced_backward", default=False)


def _from_local(
    local: torch.Tensor,
    spec: DTensorSpec,
    check: bool = False,
    shape: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
    *,
    training: bool = False,
    grad_spec: DTensorSpec | None = None,
) -> DTensor:
    return DTensor.from_local(
        local,
        spec.mesh,
        spec.placements,
        run_check=check,
        shape=None if shape is None else torch.Size(shape),
        stride=None if shape is None else tuple(stride or ()),
        grad_placements=None if grad_spec is None else grad_spec.placements,
    )


def _base_method(tensor: DTensor, name: str) -> Callable[..., Any]:
    """Return the method without a DTensorBase subclass's override, whose ops are in the graph
    already.
    """
    return getattr(tensor, f"_base_{name}", None) or getattr(tensor, name)


def _redistribute(
    tensor: DTensor,
    spec: DTensorSpec,
    dtype: torch.dtype | None = None,
    *,
    training: bool = False,
    backward_dtype: torch.dtype | None = None,
) -> DTensor:
    return _base_method(tensor, "redistribute")(
        spec.mesh, spec.placements, forward_dtype=dtype, backward_dtype=backward_dtype
    )


def _comparable(placement: Placement) -> object:
    """Return what to compare a placement by, since masked partials of two calls are never equal."""
    return (type(placement), placement.reduce_op) if isinstance(placement, Partial) else placement


def _to_local(
    tensor: DTensor,
    spec: DTensorSpec,
    *,
    training: bool = False,
    grad_spec: DTensorSpec | None = None,
) -> torch.Tensor:
    # With other sizes DTensor may have chosen another plan, and what follows relies on this one.
    if list(map(_comparable, tensor.placements)) != list(map(_comparable, spec.placements)):
        if not torch.compiler.is_compiling() and in_traced_backward.get():
            raise UsageError(
                f"a hook or a backward calls to_local() on a DTensor with {tensor.placements}"
                f", and was exported for {spec.placements}. Redistribute the gradient there first."
            )
        tensor = _redistribute(tensor, spec)
    return _base_method(tensor, "to_local")(
        grad_placements=None if grad_spec is None else grad_spec.placements
    )


_OPS: dict[str, tuple[str, Callable[..., torch.Tensor]]] = {
    "from_local": (
        "Tensor local, {0} spec, bool check=False, SymInt[]? shape=None, SymInt[]? stride=None, "
        "*, bool training=False, {0}? grad_spec=None",
        _from_local,
    ),
    "redistribute": (
        "Tensor tensor, {0} spec, ScalarType? dtype=None, "
        "*, bool training=False, ScalarType? backward_dtype=None",
        _redistribute,
    ),
    "to_local": ("Tensor tensor, {0} spec, *, bool training=False, {0}? grad_spec=None", _to_local),
}


#: What Dynamo traces in the place of each op.
TRACED_KERNELS: dict[OpOverload, Any] = {}
KERNELS = {name: kernel for name, (_, kernel) in _OPS.items()}


def _for_inference(kernel: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def run(*args: object, **kwargs: object) -> torch.Tensor:
        result = kernel(*args, **kwargs)
        return result if kwargs.get("training") or not result.requires_grad else refusing(result)

    return run


def _call_kernel(
    kernel: Callable[..., torch.Tensor],
    op: OpOverload,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> torch.Tensor:
    return kernel(*args, **kwargs)


def _define_ops() -> None:
    """Define our ops.

    The ops are never removed, because an exported graph may still refer to them.
    """
    global _library
    if _library is None:
        prepare_refusals()
        torch.compiler.assume_constant_result(live_mesh)
        _library = torch.library.Library("meshtrace", "DEF")
        for name, (arguments, kernel) in _OPS.items():
            _library.define(
                f"{name}({arguments.format(registered_info(DTensorSpec).class_name)}) -> Tensor"
            )
            op = getattr(torch.ops.meshtrace, name).default
            _library.impl(name, _for_inference(kernel), "CompositeImplicitAutograd")
            # Under inference_mode the op reaches DTensor whole, which has no rule for it.
            op_handlers()[op] = partial(_call_kernel, kernel)
            TRACED_KERNELS[op] = _for_inference(kernel)


def _constant_spec(
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
) -> DTensorSpec:
    """Return a spec to put into a graph.

    Sizes are left out if one is symbolic; the tensor has them when the graph runs.
    """
    static = all(type(size) is int for size in (*shape, *stride))
    meta = TensorMeta(torch.Size(shape), tuple(stride), dtype) if static else None
    return DTensorSpec(mesh, tuple(placements), meta)


def _backward_options(**options: object) -> dict[str, object]:
    given = {name: value for name, value in options.items() if value is not None}
    return {"training": True, **given} if for_training.get() else {}


def _grad_spec(mesh: DeviceMesh, placements: Sequence[Placement] | None) -> DTensorSpec | None:
    return None if placements is None else DTensorSpec(mesh, tuple(placements))


def _record_from_local(
    local: torch.Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    check: bool,
    shape: Sequence[int] | None,
    stride: Sequence[int] | None,
    grad_placements: Sequence[Placement] | None = None,
) -> DTensor:
    given = (list(shape), list(stride or ())) if shape else ()
    with DisableTorchFunction():
        layout = given or compute_global_tensor_info(local, mesh, placements)
    spec = _constant_spec(mesh, placements, layout[0], layout[1], local.dtype)
    options = _backward_options(grad_spec=_grad_spec(mesh, grad_placements))
    return torch.ops.meshtrace.from_local.default(local, spec, check, *given, **options)


def _record_redistribute(
    tensor: DTensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    _: bool,
    dtypes: Mapping[str, Any],
) -> DTensor:
    dtype, source = dtypes["op_dtype"], tensor._spec
    spec = _constant_spec(mesh, placements, source.shape, source.stride, dtype)
    cast = () if dtype == tensor.dtype else (dtype,)
    backward = dtypes["backward_options"]["op_dtype"]
    options = _backward_options(backward_dtype=None if backward == tensor.dtype else backward)
    return torch.ops.meshtrace.redistribute.default(tensor, spec, *cast, **options)


def _record_to_local(
    tensor: DTensor, grad_placements: Sequence[Placement] | None = None
) -> torch.Tensor:
    own = tensor._spec
    spec = _constant_spec(own.mesh, own.placements, own.shape, own.stride, tensor.dtype)
    options = _backward_options(grad_spec=_grad_spec(own.mesh, grad_placements))
    return torch.ops.meshtrace.to_local.default(tensor, spec, **options)


def _keeping_partials(snapshot: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Keep the tracer from detaching a partial DTensor, as it does with each result.

    On torch 2.16 that would reduce a masked partial, whose mask can be used only once.
    """

    def snapshot_fake(value: Any, *args: object, **kwargs: object) -> torch.Tensor:
        can_rebuild = type(value) is DTensor or (
            isinstance(value, DTensor) and hasattr(value, "_like")
        )
        if not can_rebuild or not any(p.is_partial() for p in value.placements):
            return snapshot(value, *args, **kwargs)
        local = snapshot(value._local_tensor, *args, **kwargs)
        plain = torch.Tensor._dtensor__new__(DTensor, local, value._spec, requires_grad=False)
        return plain if type(value) is DTensor else value._like(plain)

    return snapshot_fake


@contextmanager
def recording_dtensor_calls() -> Iterator[None]:
    """Inside the block, DTensor's three autograd functions are called as these ops."""
    _define_ops()
    thread = threading.get_ident()

    def while_exporting(
        record: Callable[..., object], original: Callable[..., object]
    ) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            # DTensor also calls these inside some ops, and there they must run as they are.
            is_exported = threading.get_ident() == thread and export_is_tracing()
            return (record if is_exported else original)(*args, **kwargs)

        return call

    patch = patches.EXPORT_OPS
    with together(
        patch.applied_at("proxy_tensor.snapshot_fake", _keeping_partials),
        patch.applied_at("_FromTorchTensor.apply", partial(while_exporting, _record_from_local)),
        patch.applied_at("Redistribute.apply", partial(while_exporting, _record_redistribute)),
        patch.applied_at("_ToTorchTensor.apply", partial(while_exporting, _record_to_local)),
        # Under no_grad this method skips its autograd function.
        patch.applied_at("DTensor.to_local", partial(while_exporting, _record_to_local)),
    ):
        yield
