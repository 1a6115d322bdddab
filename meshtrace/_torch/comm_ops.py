"""Every communication op in torch's registry, and how to read a call to one.

Arguments are found by their schema names, because their positions differ between versions.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
import torch.distributed as dist

from meshtrace._torch.c10d import group_of_ranks, resolve_process_group
from meshtrace._torch.dispatch import OpOverload, tree_leaves
from meshtrace.ir.collective import CollectiveKind

NAMESPACES = (
    "_c10d_functional",
    "_c10d_functional_autograd",
    "c10d_functional",
    "c10d",
    "_dtensor",
    "symm_mem",
    "fsdp",
    "device_mesh",
)
Size = int | torch.SymInt
Role = CollectiveKind | Literal["batch", "wait", "local", "one-sided", "unknown"]

_FUNCTIONAL: dict[Role, str] = {
    "all_gather": "all_gather_into_tensor all_gather_into_tensor_out "
    "all_gather_into_tensor_coalesced",
    "all_reduce": "all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_",
    "reduce_scatter": "reduce_scatter_tensor reduce_scatter_tensor_out "
    "reduce_scatter_tensor_coalesced",
    "all_to_all": "all_to_all_single",
    "broadcast": "broadcast broadcast_",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "send": "isend",
    "recv": "irecv",
    "batch": "batch_p2p_ops",
    "wait": "wait_tensor wait_tensors",
    "local": "_wrap_tensor_autograd",
}
_OPS: dict[str, dict[Role, str]] = {
    "_c10d_functional": _FUNCTIONAL,
    "_c10d_functional_autograd": _FUNCTIONAL,
    "c10d_functional": _FUNCTIONAL,
    "c10d": {
        "all_gather": "allgather_ _allgather_base_ allgather_coalesced_ "
        "allgather_into_tensor_coalesced_",
        "all_reduce": "allreduce_ allreduce_coalesced_",
        "reduce_scatter": "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_",
        "all_to_all": "alltoall_ alltoall_base_",
        "broadcast": "broadcast_",
        "reduce": "reduce_",
        "gather": "gather_ gather_into_tensor_",
        "scatter": "scatter_",
        "barrier": "barrier monitored_barrier_",
        "send": "send",
        "recv": "recv_ recv_any_source_",
        "local": "check_for_nan",
    },
    "_dtensor": {"all_to_all": "shard_dim_alltoall", "local": "mesh_get_process_group"},
    "symm_mem": {
        "all_gather": "_low_contention_all_gather _low_contention_all_gather_ce_multicast "
        "_low_contention_all_gather_ce_multicast_out multimem_all_gather_out "
        "fused_all_gather_matmul fused_all_gather_scaled_matmul",
        "all_reduce": "multimem_all_reduce_ multimem_one_shot_all_reduce "
        "multimem_one_shot_all_reduce_out one_shot_all_reduce one_shot_all_reduce_out "
        "one_shot_all_reduce_copy one_shot_all_reduce_copy_out two_shot_all_reduce_ "
        "two_shot_all_reduce_out",
        "reduce_scatter": "_low_contention_reduce_scatter reduce_scatter_out "
        "nccl_reduce_scatter_offset fused_matmul_reduce_scatter fused_scaled_matmul_reduce_scatter",
        "all_to_all": "nvshmem_all_to_all all_to_all_vdev all_to_all_vdev_2d "
        "all_to_all_vdev_2d_offset nccl_all_to_all_nd",
        "broadcast": "nvshmem_broadcast",
        "reduce": "multimem_one_shot_reduce_out tile_reduce multi_root_tile_reduce",
        # These touch a peer's memory with no call on the peer, which a schedule cannot express.
        "one-sided": "_barrier get_remote_tensors memcpy_to_multicast_ nccl_get nccl_get_out "
        "nccl_put nccl_put_signal nccl_put_with_signal nccl_wait_for_signal nccl_wait_signal "
        "nvshmem_get nvshmem_get_out nvshmem_put nvshmem_put_with_signal nvshmem_wait_for_signal",
        "local": "_async_input_mm _rendezvous memset32_ stream_write_value32_",
    },
    "fsdp": {
        "local": "all_gather_copy_in chunk_cat chunk_cat_mixed_dtype copy_ split_with_sizes_copy "
        "_all_gather_copy_out_ record_grad_output_stream",
    },
    "device_mesh": {
        "local": "_get_flattened_submesh _get_submesh _runtime_compute_coordinate_on_dim"
    },
}
ROLES: dict[str, Role] = {
    f"{namespace}::{name}": role
    for namespace, roles in _OPS.items()
    for role, names in roles.items()
    for name in names.split()
}

#: The ops that take a list with a tensor for each rank, where the others take one large tensor.
WITH_A_TENSOR_FOR_EACH_RANK = tuple(
    f"c10d::{name}_"
    for name in ("allgather", "allgather_coalesced", "reduce_scatter", "gather", "scatter")
)
_INPUTS = ("input", "inputs", "input_tensor", "input_tensors", "input_list", "self", "shard")
_MORE_INPUTS = ("tensor", "tensors", "A", "symm_buffer", "in_tile", "in_tiles")
_OUTPUTS = ("output", "outputs", "output_tensor", "output_tensors", "output_lists", "out")
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_GROUP_ARGUMENT = re.compile(r"(process_)?group_name|process_group|c10d\.ProcessGroup")


@cache
def role_of(op: object) -> Role | None:
    """Return an op's role in communication, or None if it has none."""
    if not isinstance(op, OpOverload):
        return None
    if op._schema.name in ROLES:
        return ROLES[op._schema.name]
    if op.namespace in NAMESPACES or _GROUP_ARGUMENT.search(str(op._schema)):
        return "unknown"
    return None


def communicates(op: object) -> bool:
    return role_of(op) not in (None, "local", "wait")


def is_asynchronous(op: OpOverload, bound: Mapping[str, Any]) -> bool:
    if op.namespace == "c10d":
        return bool(op._schema.returns) and bool(bound.get("async_op", True))
    return "c10d_functional" in op.namespace


@dataclass(frozen=True, slots=True)
class Shaped:
    """A tensor's dtype and sizes, which may be symbolic."""

    dtype: torch.dtype
    shape: tuple[Size, ...]

    def resized(self, dim: int, size: Size) -> "Shaped":
        shape = list(self.shape or (1,))
        shape[dim] = size
        return Shaped(self.dtype, tuple(shape))

    def scaled(self, dim: int, times: int = 1, over: int = 1) -> "Shaped":
        return self.resized(dim, (self.shape or (1,))[dim] * times // over)


@dataclass(frozen=True, slots=True)
class Message:
    """One collective or one end of a transfer. A batch of sends and receives has several."""

    kind: CollectiveKind
    inputs: Sequence[Shaped] = ()
    outputs: Sequence[Shaped] = ()
    reduce: str | None = None
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    splits: tuple[Sequence[Size], Sequence[Size]] | None = None


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    formals = op._schema.arguments
    defaults = {arg.name: arg.default_value for arg in formals if arg.has_default_value()}
    return {**defaults, **dict(zip((arg.name for arg in formals), args, strict=False)), **kwargs}


def _first(bound: Mapping[str, Any], *names: str) -> Any:
    return next((bound[name] for name in names if name in bound), None)


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def input_tensors(bound: Mapping[str, Any]) -> list[torch.Tensor]:
    return tensors_in(_first(bound, *_INPUTS, *_MORE_INPUTS))


def output_tensors(bound: Mapping[str, Any]) -> list[torch.Tensor]:
    return tensors_in(_first(bound, *_OUTPUTS))


def group_of(bound: Mapping[str, Any]) -> dist.ProcessGroup:
    group = _first(bound, "group_name", "process_group")
    if group is None:
        return group_of_ranks(bound["ranks"], bound["tag"])
    if isinstance(group, str):
        return resolve_process_group(group)
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def gloo_calls(op: OpOverload, bound: Mapping[str, Any]) -> int:
    """Return how many calls gloo counts for an op. It runs some ops as several."""
    if op._schema.name == "c10d::monitored_barrier_":
        return 2
    return len(input_tensors(bound)) if role_of(op) in ("reduce_scatter", "batch") else 1


def _reduction(kind: CollectiveKind, bound: Mapping[str, Any]) -> str | None:
    if "reduce" not in kind:
        return None
    op = _first(bound, "reduce_op", "reduceOp", "red_op")
    if op is None or isinstance(op, str):
        return (op or "sum").lower()
    return _REDUCTIONS[int(op.op() if callable(op.op) else op.op)]


def _shapes(tensors: Sequence[torch.Tensor]) -> list[Shaped]:
    return [Shaped(tensor.dtype, tuple(tensor.shape)) for tensor in tensors]


def _transfer(
    kind: CollectiveKind, tensors: Sequence[Shaped], peer: int | None, tag: int
) -> Message:
    if kind == "send":
        return Message(kind, inputs=tensors, peer=peer, tag=tag)
    return Message(kind, outputs=tensors, peer=peer, tag=tag)


def messages(op: OpOverload, bound: Mapping[str, Any], members: int) -> Iterator[Message]:
    """Read a call from its arguments alone, so that one that never returns is on record too."""
    kind: Any = role_of(op)
    inputs = _shapes(input_tensors(bound))
    if kind == "batch":
        ends = zip(bound["op_list"], inputs, bound["peer_list"], bound["tag_list"], strict=True)
        for name, tensor, peer, tag in ends:
            yield _transfer("send" if name == "isend" else "recv", [tensor], peer, tag)
    elif kind in ("send", "recv"):
        yield _transfer(kind, inputs, _first(bound, "dst", "src"), bound["tag"])
    elif kind == "barrier":
        yield Message(kind)
    else:
        if ("scatter_dim" in bound and "B" in bound) or "orig_scatter_dim" in bound:
            inputs = [inputs[0].resized(-1, bound["B"].shape[-1])]  # The product is what is sent.
        outputs = _shapes(output_tensors(bound)) or [
            _result(kind, t, bound, members) for t in inputs
        ]
        # Only the root holds the whole list; the others get it too, so that all ranks agree.
        if op._schema.name == "c10d::gather_":
            outputs = inputs * members
        elif op._schema.name == "c10d::gather_into_tensor_":
            outputs = [inputs[0].scaled(0, members)]
        elif op._schema.name == "c10d::scatter_":
            inputs = outputs * members
        splits = None
        if bound.get("input_split_sizes") or bound.get("output_split_sizes"):
            splits = (
                bound["input_split_sizes"] or [inputs[0].shape[0] // members] * members,
                bound["output_split_sizes"] or [outputs[0].shape[0] // members] * members,
            )
        root = _first(bound, "root_rank", "root", "src", "dst")
        yield Message(kind, inputs, outputs, _reduction(kind, bound), root, splits=splits)


def _result(kind: CollectiveKind, tensor: Shaped, bound: Mapping[str, Any], members: int) -> Shaped:
    if "shard_dim" in bound:
        gathered = tensor.scaled(bound["gather_dim"], members)
        return gathered.scaled(bound["shard_dim"], over=members)
    if kind in ("all_gather", "gather"):
        return tensor.scaled(bound.get("gather_dim", 0), members)
    if kind in ("reduce_scatter", "scatter"):
        return tensor.scaled(_first(bound, "scatter_dim", "orig_scatter_dim") or 0, over=members)
    if bound.get("output_split_sizes"):
        return tensor.resized(0, sum(bound["output_split_sizes"]))
    return tensor
