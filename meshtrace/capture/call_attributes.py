"""How a call is made, where its op's arguments do not say: read from the stack and the group."""

import threading
from collections.abc import Mapping
from typing import Literal

import torch
import torch.distributed as dist

from meshtrace._torch import comm_ops, frames
from meshtrace._torch.c10d import premul_factor, runs_on_gloo, world
from meshtrace._torch.dispatch import OpOverload
from meshtrace._torch.nccl import nccl_of
from meshtrace.ir.collective import Backend


def backend_of(group: dist.ProcessGroup, tensors: list[torch.Tensor], of_fakes: Backend) -> Backend:
    name = dist.get_backend(group)
    if name == "fake":
        return of_fakes
    on_gpu = any(tensor.is_cuda for tensor in tensors)
    nccl = nccl_of(group)
    is_for_the_cpu = not on_gpu and "cpu:" in dist.get_backend_config(group)
    return "gloo" if nccl is None or is_for_the_cpu or runs_on_gloo(group) else nccl.rules


def asked_for_a_handle(op: OpOverload, arguments: Mapping[str, object]) -> bool:
    """Return whether the caller gets a handle to wait on.

    ``send`` and ``recv`` get one too, but wait for it before they return.
    """
    if op.namespace != "c10d" or not comm_ops.is_asynchronous(op, arguments):
        return False
    return not any(part.runs(f) for f in frames.torchs_callers() for part in frames.BLOCKING_CALLS)


def scale_of(reduce: str | None, arguments: Mapping[str, object]) -> float | None:
    if reduce == "premul_sum":
        caller = frames.caller_of_op()
        return premul_factor(arguments.get("reduce_op"), caller.f_locals.values() if caller else ())
    if reduce != "sum":
        return None
    # Where the backend cannot scale, FSDP divides before and after a plain sum.
    fsdp = next(filter(frames.FSDP_REDUCTION.runs, frames.torchs_callers()), None)
    known = fsdp.f_locals if fsdp else {}
    divisor = (known.get("predivide_factor") or 1) * (known.get("postdivide_factor") or 1)
    return None if divisor == 1 else 1 / divisor


class Batches(threading.local):
    """A batch is told by its block, whether or not this backend really coalesces it."""

    _current: object = None

    def place(self, group: dist.ProcessGroup) -> Literal["starts", "joins"] | None:
        block: object = next(filter(frames.BATCH.runs, frames.torchs_callers()), None)
        if block is None:
            block = world().pg_coalesce_state.get(group)
        earlier, self._current = self._current, block
        return None if block is None else "joins" if block is earlier else "starts"

    def end(self) -> None:
        self._current = None
