"""Calls that gloo would run and NCCL refuses. The rules are those of torch's two NCCL backends."""

import torch
import torch.distributed as dist

from meshtrace._torch import comm_ops
from meshtrace._torch.dispatch import is_dense, suggest_memory_format
from meshtrace._torch.nccl import Nccl, nccl_of
from meshtrace.capture.events import CallStarted

_NO_SUCH_TYPE = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_ONLY_MOVED = (
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
    torch.float4_e2m1fn_x2,
)
_BITWISE = ("band", "bor", "bxor")
#: ProcessGroupNCCL2 hands NCCL the tensors in the lists of these, without a copy.
_LISTS_AS_THEY_ARE = ("all_to_all", "gather", "scatter")


def refusal_of(event: CallStarted) -> str | None:
    """Return why NCCL would refuse a call, or None. A call on another backend gets None too."""
    nccl, given, call = nccl_of(event.group), event.arguments, event.collectives[0]
    sides = (comm_ops.input_tensors(given), comm_ops.output_tensors(given))
    tensors = [each for side in sides for each in side if not each.is_meta]
    if nccl is None or not tensors or call.kind == "barrier":
        return None
    if any(each.is_cpu for each in tensors):
        if "cpu:" in dist.get_backend_config(event.group):
            return None
        return (
            "has a tensor on the CPU, and NCCL takes only those on a GPU\n"
            '  Move it with .cuda(), or give the group the backend "cpu:gloo,cuda:nccl".'
        )
    if fault := _bad_gpu(tensors[0], nccl) or _bad_type(tensors[0].dtype, call.reduce, nccl):
        return fault
    if event.op.namespace != "c10d":  # The functional collectives make their own copies.
        return None
    has_lists = nccl.is_nccl2 and call.kind in _LISTS_AS_THEY_ARE
    passed = (each for side in sides if has_lists or len(side) == 1 for each in side)
    takes_dense = call.kind in ("send", "recv") and not nccl.is_nccl2
    return next(filter(None, (_bad_layout(each, takes_dense=takes_dense) for each in passed)), None)


def _bad_gpu(tensor: torch.Tensor, nccl: Nccl) -> str | None:
    if nccl.device is None or tensor.device == nccl.device:
        return None
    return (
        f"has a tensor on {tensor.device}, and its NCCL group is bound to {nccl.device}\n"
        "  Call torch.cuda.set_device first, and give init_process_group that GPU as device_id."
    )


def _bad_type(dtype: torch.dtype, reduce: str | None, nccl: Nccl) -> str | None:
    if dtype in _NO_SUCH_TYPE or (nccl.is_nccl2 and dtype is torch.float8_e8m0fnu):
        return f"has a tensor of {dtype}, which NCCL lacks. Cast it, or send its view as bytes."
    if reduce in _BITWISE:
        return "is a bitwise reduction, which NCCL lacks. For flags of 0 and 1, use MAX or MIN."
    is_refused = (
        (reduce is not None and dtype in _ONLY_MOVED)
        or (reduce == "avg" and dtype is torch.bool)
        or (reduce == "premul_sum" and not (dtype.is_floating_point or dtype.is_complex))
    )
    return f"reduces {dtype} with {reduce}, which NCCL cannot do" if is_refused else None


def _bad_layout(tensor: torch.Tensor, *, takes_dense: bool) -> str | None:
    """A tensor must be contiguous, but a transfer of ProcessGroupNCCL takes any without gaps."""
    if tensor.layout is not torch.strided:
        return "has a sparse tensor, which NCCL cannot take. Use to_dense(), or a gloo group."
    if tensor.is_contiguous() or (takes_dense and is_dense(tensor)):
        return None
    if tensor.is_contiguous(memory_format=suggest_memory_format(tensor)):
        return None
    return (
        f"has a tensor of shape {list(tensor.shape)} and strides {list(tensor.stride())}, and NCCL "
        "takes only contiguous ones\n  Pass x.contiguous(), and copy any result back into x."
    )
