"""Why a collective is there, read from the Python stack at the moment that it is issued.

That works alike for an eager call and while AOTAutograd traces one, when the cause goes on the
node under a key of our own. ``fx.traceback.annotate`` would not do: AOT copies a forward node's
annotations over the backward's, which gives a plausible wrong cause.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import FrameType

import msgspec
from torch import fx
from torch.distributed.tensor import Partial, Placement, Shard

from meshtrace._torch import frames, patches
from meshtrace._torch.comm_ops import communicates, role_of
from meshtrace._torch.dispatch import OpOverload
from meshtrace._torch.dtensor import DTensorSpec, StridedShard
from meshtrace._torch.frames import CodeOwner, Part, file_of, owner_of
from meshtrace.ir import Cause

NODE_KEY = "meshtrace_cause"


def format_placement(placement: Placement) -> str:
    if isinstance(placement, StridedShard):
        return f"StridedShard({placement.dim}, {placement.split_factor})"
    if isinstance(placement, Shard):
        return f"Shard({placement.dim})"
    if type(placement) is Partial and placement.reduce_op != "sum":
        return f"Partial({placement.reduce_op})"
    return type(placement).__name__.lstrip("_")


def _change(before: DTensorSpec, after: DTensorSpec) -> str:
    axes = before.mesh.mesh_dim_names or [f"dim{index}" for index in range(before.mesh.ndim)]
    steps = [
        f"{axis}: {format_placement(old)} -> {format_placement(new)}"
        for axis, old, new in zip(axes, before.placements, after.placements, strict=True)
        if old != new
    ]
    return ", ".join(steps) or "another order of shards"


def _runs_a_node(frame: FrameType) -> bool:
    return any(part.runs(frame) for part in frames.RUN_NODE)


def _stack() -> Iterator[FrameType]:
    """Yield the frames that are about this call: up to the user's, a graph's node or autograd's."""
    for frame in frames.outwards():
        owner = owner_of(file_of(frame))
        if owner is not CodeOwner.MESHTRACE:
            yield frame
        if owner is CodeOwner.USER or frames.RUN_BACKWARD.runs(frame) or _runs_a_node(frame):
            return


def _innermost(stack: Sequence[FrameType], part: Part) -> FrameType | None:
    return next(filter(part.runs, stack), None)


def _forcing_op(stack: Sequence[FrameType]) -> OpOverload | None:
    """Return the op whose DTensor dispatch is under way, if any."""
    inside = filter(frames.DTENSOR.runs, stack)
    return next((f.f_locals["op_call"] for f in inside if "op_call" in f.f_code.co_varnames), None)


def _argument(op: OpOverload, frame: FrameType) -> str:
    """Return the name of the argument that ``redistribute_local_args`` has got to."""
    index, structure = frame.f_locals["i"], frame.f_locals["op_info"].args_tree_spec
    if structure is None:
        return str(op._schema.arguments[index].name)
    for formal, part in zip(op._schema.arguments, structure.children(), strict=False):
        if index < part.num_leaves:
            return str(formal.name if part.is_leaf() else f"{formal.name}[{index}]")
        index -= part.num_leaves
    return "an argument"


def cause_here(collective: OpOverload) -> Cause | None:
    stack = list(_stack())
    cause = _cause(stack)
    if cause and role_of(collective) == "all_gather" and _innermost(stack, frames.SHARD_TO_SHARD):
        return msgspec.structs.replace(cause, cpu_fallback=True)
    return cause


def _cause(stack: Sequence[FrameType]) -> Cause | None:
    step = _innermost(stack, frames.REDISTRIBUTE_SHARD)
    change = _change(step.f_locals["current_spec"], step.f_locals["target_spec"]) if step else None
    op = _forcing_op(stack)
    op_name = None if op is None else str(op)

    # The total norm of sharded gradients has to be reduced, so nobody is surprised by that.
    if _innermost(stack, frames.CLIPPING):
        return Cause("direct", op_name, change, by="gradient clipping")
    if op is not None and (asking := _innermost(stack, frames.REDISTRIBUTE_ARGUMENTS)):
        return Cause("implicit", op_name, change, argument=_argument(op, asking))
    for frame in reversed(stack):
        if library := frames.library_of(file_of(frame)):
            return Cause("direct", op_name, change, by=library)
    if op is not None:  # argmax, equal and convolution have handlers that communicate themselves.
        return Cause("implicit", op_name, change)
    for part, forward in frames.GRADIENT_MOVES.items():
        if _innermost(stack, part):
            return Cause("gradient", forward, change)
    calls = [f.f_code.co_name for f in stack if any(p.runs(f) for p in frames.EXPLICIT_CALLS)]
    if calls or step:
        return Cause("explicit", calls[-1] if calls else "redistribute", change)
    return _direct_cause(stack)


def _direct_cause(stack: Sequence[FrameType]) -> Cause | None:
    outermost = stack[-1]
    if _runs_a_node(outermost):
        node = outermost.f_locals[outermost.f_code.co_varnames[1]]
        if NODE_KEY in node.meta:
            return node.meta[NODE_KEY]  # The graph is being traced a second time.
    if any(owner_of(file_of(frame)) is CodeOwner.GENERATED for frame in stack):
        return None  # Generated code has lost the reason.
    if frames.RUN_BACKWARD.runs(outermost):
        # With no Python between it and the engine, C++ made the call, and we cannot tell whose.
        is_formula = _innermost(stack, frames.DISTRIBUTED) is not None
        return Cause("direct", "the backward of a collective", by="user") if is_formula else None
    return Cause("direct", by=frames.package_of(file_of(outermost)) or "user")


def redistribution_step() -> str | None:
    """Return the step along one axis that the redistribution under way has got to."""
    frame = _innermost(list(_stack()), frames.REDISTRIBUTE_SHARD)
    return None if frame is None else str(frame.f_locals["transform_info"].src_dst_placements)


def tagging_nodes() -> AbstractContextManager[None]:
    def wrap(original: Callable[..., fx.Node]) -> Callable[..., fx.Node]:
        def create_node(
            tracer: fx.Tracer, kind: str, target: object, *args: object, **kwargs: object
        ) -> fx.Node:
            node = original(tracer, kind, target, *args, **kwargs)
            if isinstance(target, OpOverload) and communicates(target):
                node.meta[NODE_KEY] = cause_here(target)
            return node

        return create_node

    return patches.NODE_CAUSES.applied(wrap)
