"""Why a collective is there, read from the Python stack at the moment that it is issued.

That works alike for an eager call and while AOTAutograd traces one, when the cause goes on the
node under a key of our own. ``fx.traceback.annotate`` would not do: AOT copies a forward node's
annotations over the backward's, which gives a plausible wrong cause.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import msgspec
from torch import fx
from torch.distributed.tensor import Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from meshtrace._compat.patching import patch
from meshtrace.ir import Cause
from meshtrace.tracing.capture.comm_ops import communicates
from meshtrace.tracing.user_code import is_user_file, package_of

NODE_KEY = "meshtrace_cause"
_LIBRARIES = {
    "torch.distributed.fsdp": "FSDP",
    "torch.distributed._composable.replicate": "DDP",
    "torch.nn.parallel": "DDP",
    "torch.distributed.pipelining": "pipelining",
    "torch.distributed.tensor.parallel.loss": "loss_parallel",
    "torch.distributed.tensor.experimental._context_parallel": "context_parallel",
    "torch.distributed.tensor._random": "DTensor's random numbers",
    "torch.distributed.checkpoint": "checkpoint",
    "torch.distributed.optim": "distributed optimizer",
    "torch.nn.modules._functions": "SyncBatchNorm",
}
_EXPLICIT = ("redistribute", "full_tensor", "from_local", "distribute_tensor")
_GRADIENT = {
    "_redistribute_backward": "redistribute",
    "_FromTorchTensor.backward": "from_local",
    "DTensor.__coerce_same_metadata_as_tangent__": "a compiled region",
    "DTensor.__coerce_tangent_metadata__": "a compiled region",
}
#: Where the stack stops being about this call.
_BOUNDARIES = ("_engine_run_backward", "run_node")


def format_placement(placement: Placement) -> str:
    name = type(placement).__name__.lstrip("_")
    if name == "StridedShard":
        return f"{name}({placement.dim}, {placement.split_factor})"
    if name == "Partial":
        return name if placement.reduce_op == "sum" else f"{name}({placement.reduce_op})"
    return f"Shard({placement.dim})" if placement.is_shard() else name


def _change(before: DTensorSpec, after: DTensorSpec) -> str:
    axes = before.mesh.mesh_dim_names or [f"dim{index}" for index in range(before.mesh.ndim)]
    steps = [
        f"{axis}: {format_placement(old)} -> {format_placement(new)}"
        for axis, old, new in zip(axes, before.placements, after.placements, strict=True)
        if old != new
    ]
    return ", ".join(steps) or "another order of shards"


def _stack() -> Iterator[FrameType]:
    """From the innermost frame up to the user's, which comes last, or to a boundary."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        if is_user_file(frame.f_code.co_filename) or frame.f_code.co_name in _BOUNDARIES:
            return
        frame = frame.f_back


def _forcing_op(frames: list[FrameType]) -> Any:
    """The op whose DTensor dispatch is under way, if any."""
    inside = (
        f for f in frames if f.f_globals.get("__name__", "").startswith("torch.distributed.tensor")
    )
    return next((f.f_locals["op_call"] for f in inside if "op_call" in f.f_code.co_varnames), None)


def _argument(op: Any, frame: FrameType) -> str:
    index, structure = frame.f_locals["i"], frame.f_locals["op_info"].args_tree_spec
    if structure is None:
        return str(op._schema.arguments[index].name)
    for formal, part in zip(op._schema.arguments, structure.children(), strict=False):
        if index < part.num_leaves:
            return str(formal.name if part.is_leaf() else f"{formal.name}[{index}]")
        index -= part.num_leaves
    return "an argument"


def cause_here() -> Cause | None:
    frames = list(_stack())
    cause = _cause(frames)
    if cause and any(frame.f_code.co_name == "shard_dim_alltoall" for frame in frames):
        on_cpu = any("all_gather" in frame.f_code.co_name for frame in frames)
        return msgspec.structs.replace(cause, cpu_fallback=on_cpu)
    return cause


def _cause(frames: list[FrameType]) -> Cause | None:
    named = {frame.f_code.co_qualname: frame for frame in reversed(frames)}
    modules = [frame.f_globals.get("__name__", "") for frame in frames]
    step = named.get("redistribute_local_tensor")
    change = step and _change(step.f_locals["current_spec"], step.f_locals["target_spec"])
    op = _forcing_op(frames)

    if (asking := named.get("OpDispatcher.redistribute_local_args")) and op:
        return Cause("implicit", str(op), change, argument=_argument(op, asking))
    for module in reversed(modules):
        if by := next((name for key, name in _LIBRARIES.items() if module.startswith(key)), None):
            return Cause("direct", op and str(op), change, by=by)
    if op is not None:  # argmax, equal and convolution have handlers that communicate themselves.
        return Cause("implicit", str(op), change)
    if of := next((what for name, what in _GRADIENT.items() if name in named), None):
        return Cause("gradient", of, change)
    calls = [
        frame.f_code.co_name
        for frame, module in zip(frames, modules, strict=True)
        if module == "torch.distributed.tensor._api" and frame.f_code.co_name in _EXPLICIT
    ]
    if calls or step:
        return Cause("explicit", calls[-1] if calls else "redistribute", change)
    if frames[-1].f_code.co_name == "run_node" and NODE_KEY in _node_in(frames[-1]).meta:
        return _node_in(frames[-1]).meta[NODE_KEY]  # a graph that is traced a second time
    if any(
        "eval_with_key" in f.f_code.co_filename or "torchinductor" in f.f_code.co_filename
        for f in frames
    ):
        return None  # Generated code has lost the reason.
    if frames[-1].f_code.co_name == "_engine_run_backward":
        # With no Python between it and the engine, C++ made the call, and we cannot tell whose.
        is_formula = any(module.startswith("torch.distributed.") for module in modules)
        return Cause("direct", "the backward of a collective", by="user") if is_formula else None
    return Cause("direct", by=package_of(frames[-1].f_code.co_filename) or "user")


def _node_in(frame: FrameType) -> fx.Node:
    return frame.f_locals[frame.f_code.co_varnames[1]]


def redistributed_tensor() -> tuple[Any, str] | None:
    """The local tensor and the step of the redistribution that is under way."""
    for frame in _stack():
        if frame.f_code.co_qualname == "redistribute_local_tensor":
            known = frame.f_locals
            return known["local_tensor"], str(known["transform_info"].src_dst_placements)
    return None


def tagging_nodes() -> AbstractContextManager[None]:
    def wrap(original: Callable[..., fx.Node]) -> Callable[..., fx.Node]:
        def create_node(tracer: Any, kind: str, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
            node = original(tracer, kind, target, *args, **kwargs)
            if (
                kind == "call_function"
                and getattr(target, "_schema", None)
                and communicates(target)
            ):
                node.meta[NODE_KEY] = cause_here()
            return node

        return create_node

    return patch("node-causes", fx.proxy.TracerBase, "create_node", wrap)
