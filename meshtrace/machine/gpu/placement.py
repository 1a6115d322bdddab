"""Which device an op runs on, and the mixtures of devices that torch refuses."""

from collections.abc import Sequence

import torch

from meshtrace._torch.comm_ops import bind
from meshtrace._torch.dispatch import (
    OpOverload,
    generator_of,
    is_foreach,
    reads_only_shapes,
    written_tensors,
)
from meshtrace._torch.modes import Args, Kwargs, operands
from meshtrace.machine.gpu import refusals

_CPU = torch.device("cpu")
#: These take tensors from any devices, and work on that of the first.
_COPYING = (
    *("copy_", "copy", "_to_copy", "_foreach_copy_", "_foreach_copy", "resize_as_"),
    *("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter"),
)
#: The arguments that may be on the CPU, by the start of their op's name.
_ON_THE_HOST = {
    ("index_put", "_index_put", "_unsafe_index", "_unsafe_masked_index"): ("indices",),
    ("_ctc_loss",): ("targets", "input_lengths", "target_lengths"),
    ("_pack_padded_sequence",): ("lengths", "batch_sizes"),
    ("_foreach_addc",): ("scalars",),
    ("bernoulli",): ("p",),
}


def is_for_a_gpu(tensors: Sequence[torch.Tensor], kwargs: Kwargs) -> bool:
    named = kwargs.get("device")
    return any(each.is_cuda for each in tensors) or (named is not None and named.type == "cuda")


def device_of(
    op: OpOverload, args: Args, kwargs: Kwargs, tensors: Sequence[torch.Tensor]
) -> torch.device:
    """Return the device of an op's results. If a GPU would refuse the call, raise as it does."""
    if (device := kwargs.get("device")) is not None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
    elif len(devices := {each.device for each in tensors}) > 1:
        device = _among_several(op, args, kwargs, tensors)
    else:
        device = devices.pop() if devices else _CPU
    if device.type == "cuda":
        if kwargs.get("pin_memory"):
            raise RuntimeError("Only dense CPU tensors can be pinned")
        refusals.check(op, args, tensors)
    if (generator := generator_of(op, args, kwargs, device)) and (
        generator.device.type != device.type
    ):
        raise RuntimeError(
            f"Expected a '{device.type}' device type for generator but found "
            f"'{generator.device.type}'"
        )
    return device


def spans_devices(op: OpOverload, args: Args) -> bool:
    """Return whether a foreach op's places are on different devices. torch runs each by itself."""
    if not is_foreach(op):
        return False
    first = next(arg for arg in args if isinstance(arg, list | tuple))
    return len({each.device for each in first}) > 1


def _among_several(
    op: OpOverload, args: Args, kwargs: Kwargs, tensors: Sequence[torch.Tensor]
) -> torch.device:
    name, first = op._opname, tensors[0].device
    if name in _COPYING or reads_only_shapes(op):
        return first
    device = next(each.device for each in tensors if not each.is_cpu)
    if op.namespace != "aten":
        return device
    free = next((own for names, own in _ON_THE_HOST.items() if name.startswith(names)), ())
    if name == "index" or "indices" in free:
        if first == _CPU and any(each is not None and each.is_cuda for each in args[1]):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        free = ("indices",)
    written, named = list(map(id, written_tensors(op, args, kwargs))), bind(op, args, kwargs)
    for argument, value in named.items():
        for tensor in operands([value], {}):
            is_a_number = not tensor.dim() and id(tensor) not in written
            if tensor.device != device and not (
                tensor.is_cpu and (is_a_number or argument in free)
            ):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {device} and {tensor.device}! (`{argument}` of {name} is on "
                    f"{tensor.device})"
                )
    return device
