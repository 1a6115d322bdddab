"""The device's kernels. Each runs the CPU's kernel on the same memory.

They are registered with the dispatcher, and are no dispatch mode. So they also run where modes are
off: in Dynamo, while a tensor is printed, on any thread, and when C++ calls them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from meshtrace._torch import registration
from meshtrace._torch.dispatch import (
    DispatchKey,
    OpOverload,
    disable_dynamo,
    generator_of,
    hidden_from_modes,
    written_tensors,
)
from meshtrace._torch.modes import Args, Kwargs, operands
from meshtrace._torch.storages import is_blank
from meshtrace.errors import NotSimulated
from meshtrace.machine.gpu import attention, cuda_only, native, placement
from meshtrace.machine.gpu.draws import draw_from

_CPU = torch.device("cpu")
#: These only lay tensors out. torch's kernels for them, or those of device.cpp, are enough.
_LAYOUT_ONLY = (
    *("set_", "resize_", "resize_as_", "_resize_output_", "is_set_to", "is_same_size"),
    *("is_pinned", "_pin_memory", "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),
    *("lift", "detach_", "sparse_dim", "dense_dim", "is_coalesced", "_nnz", "_dimI", "_dimV"),
    *("_coalesced_", "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors"),
    *("sparse_resize_", "sparse_resize_and_clear_", "sparse_coo_tensor"),
)
#: Made of other ops on a build without CUDA, and one kernel on a GPU.
_FUSED = ("_fused_rms_norm", "silu_backward", "mish_backward")

#: Gets the calls on tensors without values that no mode has seen.
on_blanks: Callable[[OpOverload, Args, Kwargs], object] | None = None


@cache
def only_lays_out(op: OpOverload) -> bool:
    return op.namespace == "aten" and _only_lays_out(op._opname, op._schema)


def _only_lays_out(name: str, schema: torch.FunctionSchema) -> bool:
    return name in _LAYOUT_ONLY or registration.changes_only_a_view(schema)


@contextmanager
def registered() -> Iterator[None]:
    with registration.library("aten") as add:
        for schema in registration.aten_schemas():
            name, short = registration.full_name(schema), schema.name.removeprefix("aten::")
            has = partial(registration.has_kernel, name)
            if _only_lays_out(short, schema):
                if has("CPU"):
                    native.share_cpu_kernel(name)
                if has("SparseCPU"):
                    native.share_cpu_kernel(name, is_sparse=True)
            elif "empty" in short and not has("SparseCPU"):
                continue
            elif short in _FUSED or has("CUDA") or not has("CompositeImplicitAutograd"):
                if "empty" not in short:
                    add(name, "CUDA", partial(_kernel, name))
                if has("SparseCPU"):
                    add(name, "SparseCUDA", partial(_kernel, name))
        add("aten::set_", "CUDA", disable_dynamo(_set_to_nothing))
        add("aten::record_stream", "CUDA", disable_dynamo(lambda tensor, stream: None))
        add("aten::_fused_sdp_choice", "CUDA", disable_dynamo(attention.choose))
        for name, composite in cuda_only.COMPOSITES.items():
            add(f"aten::{name}", "AutogradCUDA", composite)
        yield


def _set_to_nothing(tensor: torch.Tensor) -> torch.Tensor:
    with hidden_from_modes():
        return tensor.set_(tensor.new_empty(0).untyped_storage())


@disable_dynamo
def _kernel(name: str, /, *args: object, **kwargs: object) -> object:
    op = registration.op_named(name)
    with hidden_from_modes():
        if placement.spans_devices(op, args):
            return op._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        tensors = operands(args, kwargs)
        if on_blanks is not None and any(map(is_blank, tensors)):
            return on_blanks(op, args, kwargs)
        return run_on_host(op, args, kwargs)


def can_compute(op: OpOverload) -> bool:
    return op.name() in cuda_only.KERNELS or registration.has_cpu_kernel(op) or runs_as_it_is(op)


def runs_as_it_is(op: OpOverload) -> bool:
    """Return whether a custom op has a kernel that takes the device's tensors, and needs no GPU."""
    if op.namespace == "aten":
        return False
    name = op.name()
    if registration.has_kernel(name, "CUDA"):
        return registration.is_defined_in_python(op)
    return registration.has_computed_kernel(name, "CUDA")


def run_on_host(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    """Run an op of the device with the CPU's kernel, and return its results on the device."""
    device = placement.device_of(op, args, kwargs, operands(args, kwargs))
    kernel: Callable[..., Any] = cuda_only.KERNELS.get(op.name(), op)
    if kernel is op and not registration.has_cpu_kernel(op):
        raise NotSimulated(f"the values of the GPU's own op {op}")
    if (generator := generator_of(op, args, kwargs, device)) is not None:
        if kernel is op and not registration.takes_a_generator(op):
            if registration.has_kernel(op.name(), "CompositeExplicitAutograd"):
                # It fills an empty tensor with an op that does take one.
                return op._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        else:
            kwargs = {**kwargs, "generator": draw_from(generator)}
    if kwargs.get("device") is not None:
        torch.empty(0, device=device)  # It raises if there is no such GPU.
        kwargs = {**kwargs, "device": _CPU}
    views = _Views(device)
    given = views.on_host(args)
    named: Kwargs = {key: views.on_host(each) for key, each in kwargs.items()}
    if generator is not None and kernel is op:
        given, named = registration.with_generator_in_place(op, given, named)
    result = kernel(*given, **named)
    for tensor in written_tensors(op, args, kwargs) if op._schema.is_mutable else ():
        views.write_back(tensor)
    results = views.on_device(result)
    return (results[0], result[1]) if op._opname == "_pack_padded_sequence" else results


class _Views:
    """The views on the host of one call's tensors."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._views: dict[int, torch.Tensor] = {}
        self._originals: dict[int, torch.Tensor] = {}

    def on_host(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._views:
                self._views[id(value)] = view = native.on_host(value)
                self._originals[id(view)] = value
            return self._views[id(value)]
        return list(map(self.on_host, value)) if isinstance(value, list | tuple) else value

    def on_device(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if (original := self._originals.get(id(value))) is not None:
                return original
            is_for_a_gpu = self._device.type == "cuda"
            return native.on_gpu(value, self._device.index) if is_for_a_gpu else value
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.on_device, value))
        return value

    def write_back(self, tensor: torch.Tensor) -> None:
        """Follow a kernel that has given its output another size, or other memory."""
        if (view := self._views[id(tensor)]) is tensor:
            return
        if tensor.is_sparse:
            tensor.data = native.on_gpu(view, tensor.device.index)
        elif (view.shape, view.stride()) != (tensor.shape, tensor.stride()):
            if view.data_ptr() == tensor.data_ptr():
                tensor.as_strided_(view.shape, view.stride())
            else:
                tensor.resize_(view.shape).as_strided_(view.shape, view.stride())
                native.on_host(tensor).copy_(view)
