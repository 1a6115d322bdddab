"""Calls that gloo would run and NCCL refuses. The rules are those of torch's two NCCL backends."""

import re

import torch
import torch.distributed as dist

from meshtrace._torch import comm_ops
from meshtrace._torch.dispatch import is_dense, suggest_memory_format
from meshtrace.capture.events import CallStarted

_NO_SUCH_TYPE = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_ONLY_MOVED = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu)
_BITWISE = ("band", "bor", "bxor")


def refusal_of(event: CallStarted) -> str | None:
    """Return why NCCL would refuse a call, or None. A call on another backend gets None too."""
    config, given = dist.get_backend_config(event.group), event.arguments
    sides = (comm_ops.input_tensors(given), comm_ops.output_tensors(given))
    tensors = [each for side in sides for each in side if not each.is_meta]
    if "cuda:nccl" not in config or not tensors or event.collectives[0].kind == "barrier":
        return None
    if any(each.is_cpu for each in tensors):
        if not re.fullmatch("cuda:nccl[^,]*", config):
            return None
        return (
            "has a tensor on the CPU, and NCCL takes only those on a GPU\n"
            '  Move it with .cuda(), or give the group the backend "cpu:gloo,cuda:nccl".'
        )
    if fault := _bad_type(tensors[0].dtype, event.collectives[0].reduce):
        return fault
    # The functional collectives make their own copies, and so does a call for a list of tensors.
    alone = [side[0] for side in sides if len(side) == 1 and event.op.namespace == "c10d"]
    is_transfer = event.collectives[0].kind in ("send", "recv")
    return next(filter(None, (_bad_layout(each, is_transfer=is_transfer) for each in alone)), None)


def _bad_type(dtype: torch.dtype, reduce: str | None) -> str | None:
    if dtype in _NO_SUCH_TYPE:
        return f"has a tensor of {dtype}, which NCCL lacks. Cast it, or send its view as bytes."
    if reduce in _BITWISE:
        return "is a bitwise reduction, which NCCL lacks. For flags of 0 and 1, use MAX or MIN."
    is_refused = (
        (reduce is not None and dtype in _ONLY_MOVED)
        or (reduce == "avg" and dtype is torch.bool)
        or (reduce == "premul_sum" and not (dtype.is_floating_point or dtype.is_complex))
    )
    return f"reduces {dtype} with {reduce}, which NCCL cannot do" if is_refused else None


def _bad_layout(tensor: torch.Tensor, *, is_transfer: bool) -> str | None:
    """A collective needs a contiguous tensor. A transfer takes any that has no gaps."""
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return None
    if is_transfer and is_dense(tensor):
        return None
    if tensor.is_contiguous(memory_format=suggest_memory_format(tensor)):
        return None
    return (
        f"has a tensor of shape {list(tensor.shape)} and strides {list(tensor.stride())}, and NCCL "
        "takes only contiguous ones\n  Pass x.contiguous(), and copy any result back into x."
    )
