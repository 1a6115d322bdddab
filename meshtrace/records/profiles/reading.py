"""From a profile's events to its steps, its collectives and the times of its ops."""

import bisect
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from meshtrace.errors import FormatError
from meshtrace.ir.collective import Collective, CollectiveKind, Phase, TensorType
from meshtrace.ir.layout import WORLD_AXIS
from meshtrace.ir.profiles import Profile, ProfiledGpu, TimedCall, TimedOp
from meshtrace.ir.trace_json import MAX_STEPS, validate_collective, validate_mesh
from meshtrace.records.dtypes import dtype_named
from meshtrace.records.profiles.files import Arguments, Distributed, Event, read_document

#: By how a call's name starts, without its underscores. A longer name comes before its prefix.
_KINDS: dict[str, CollectiveKind] = {
    "allgather": "all_gather",
    "allreduce": "all_reduce",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    **{kind: kind for kind in ("broadcast", "reduce", "gather", "scatter")},
    **{kind: kind for kind in ("barrier", "send", "recv")},
}
_ON_THE_HOST = ("cpu_op", "user_annotation")
_BACKWARD = "autograd::engine::evaluate_function"


def read_profile(path: Path) -> Profile:
    document = read_document(path)
    world = document.distributed_info or Distributed()
    events = sorted(document.trace_events, key=lambda each: (each.ts, -each.dur))
    on_host = [each for each in events if each.cat in _ON_THE_HOST]
    if not on_host:
        raise FormatError(path, None, "it has no ops; profile with ProfilerActivity.CPU as well")
    steps = _steps(on_host)
    on_host = [each for each in on_host if steps[0][0] <= each.ts < steps[-1][1]]
    kernels: dict[int | None, list[Event]] = defaultdict(list)
    for event in events:
        if event.cat in ("kernel", "gpu_memcpy", "gpu_memset") and event.args.link is not None:
            kernels[event.args.link].append(event)
    try:
        validate_mesh({WORLD_AXIS: world.world_size})
        if not 0 <= world.rank < world.world_size or len(steps) > MAX_STEPS:
            raise ValueError(f"its rank is outside the world, or it has over {MAX_STEPS:,} steps")
        calls = list(_calls(on_host, kernels, steps, world))
    except ValueError as error:
        raise FormatError(path, None, str(error)) from None
    gpus = (
        ProfiledGpu(each.name, each.compute_major + each.compute_minor / 10, each.total_global_mem)
        for each in document.device_properties
    )
    seconds = [(end - start) * 1e-6 for start, end in steps]
    ops = list(_ops(on_host, kernels))
    return Profile(path.name, world.rank, world.world_size, next(gpus, None), seconds, calls, ops)


def _steps(events: Sequence[Event]) -> list[tuple[float, float]]:
    """Return each step's start and end: by the profiler's marks, or else by an optimizer's."""
    starts = [each.ts for each in events if each.cat == "cpu_op"]
    marked = [
        (each.ts, each.end)
        for each in events
        if each.name.startswith("ProfilerStep#")
        and bisect.bisect(starts, each.end) > bisect.bisect_left(starts, each.ts)
    ]
    updates = [each for each in events if each.name.startswith("Optimizer.step#")]
    ends = [each.end for each in updates if each.name == updates[0].name]
    return marked or list(itertools.pairwise(ends)) or [(events[0].ts, max(e.end for e in events))]


def _kind_of(name: str) -> CollectiveKind | None:
    bare = name.replace("_", "").lower()
    return next((kind for start, kind in _KINDS.items() if bare.startswith(start)), None)


def _calls(
    events: Sequence[Event],
    kernels: dict[int | None, list[Event]],
    steps: Sequence[tuple[float, float]],
    world: Distributed,
) -> Iterator[TimedCall]:
    starts = [start for start, _ in steps]
    backward = [each for each in events if each.name.startswith(_BACKWARD)]
    backward_starts = [each.ts for each in backward]
    last_backward = {bisect.bisect(starts, each.ts): each.end for each in backward}
    recorded = [each for each in events if each.name == "record_param_comms"]
    ends: dict[int | str, float] = {}
    for event in recorded or _gloo_calls(events, world):
        given, kind = event.args, _kind_of(event.args.collective)
        if kind is None or event.ts < ends.get(event.tid, -math.inf):
            continue  # It is a wait, or a part of another call.
        ends[event.tid], step = event.end, bisect.bisect(starts, event.ts)
        before = backward[: bisect.bisect(backward_starts, event.ts)][-1:]
        phase: Phase = "backward" if before and event.ts < before[0].end else "forward"
        members, dtype = _members(given, world), dtype_named(given.dtype)
        is_world = len(members) == world.world_size
        call = Collective(
            kind=kind,
            axes=(WORLD_AXIS,) * is_world,
            ranks=None if is_world else members,
            step=step,
            phase="update" if event.ts >= last_backward.get(step, math.inf) else phase,
            inputs=() if kind == "barrier" else (TensorType(dtype, (given.count_in,)),),
            outputs=() if kind == "barrier" else (TensorType(dtype, (given.count_out,)),),
            backend="nccl" if recorded else "gloo",
        )
        validate_collective(call, {WORLD_AXIS: world.world_size})
        times = [each.dur for each in kernels.get(given.link, ()) if _is_nccl(each)]
        yield TimedCall(call, sum(times) * 1e-6 if times else None)


def _members(given: Arguments, world: Distributed) -> tuple[int, ...]:
    """A long list of ranks is cut short, and then its start and its stride tell."""
    if given.group_size in (0, world.world_size):
        return tuple(range(world.world_size))
    written = given.group_ranks
    lists = [each.ranks for each in world.pg_config if each.pg_name == given.group]
    lists.append(list(map(int, re.findall(r"[0-9]{1,9}", str(written)))))
    for ranks in (each for each in lists if len(each) == given.group_size):
        return tuple(ranks)
    if given.first_rank < 0 or given.rank_stride < 1 or given.group_size > world.world_size:
        raise ValueError("it does not tell the ranks of its groups; profile with a newer torch")
    return tuple(given.first_rank + n * given.rank_stride for n in range(given.group_size))


def _gloo_calls(events: Sequence[Event], world: Distributed) -> Iterator[Event]:
    """Yield gloo's calls as NCCL records them. The op tells the kind, and gloo's work the size."""
    ops = [each for each in events if each.name.startswith("c10d::") and _kind_of(each.name[6:])]
    works = [each for each in events if each.name.startswith("gloo:")]
    if ops and (world.pg_count > 1 or len(works) != len(ops)):
        raise ValueError("it does not tell the groups of its calls, as a profile of NCCL's does")
    for op, work in zip(ops, works, strict=False):
        shapes = [each for each in work.args.shapes if _is_a_shape(each)]
        if not work.args.dtypes and "barrier" not in op.name:
            raise ValueError("it does not tell the sizes of its calls; set record_shapes=True")
        count, kind = sum(map(math.prod, shapes)), _kind_of(op.name[6:])
        factor = {"all_gather": world.world_size, "reduce_scatter": 1 / world.world_size}
        sizes = {"count_in": count, "count_out": round(count * factor.get(kind or "", 1))}
        given = Arguments(collective=op.name[6:], dtype="".join(work.args.dtypes[:1]), **sizes)  # type: ignore[arg-type]
        yield msgspec.structs.replace(op, args=given)


def _is_a_shape(value: object) -> bool:
    return isinstance(value, list) and all(type(size) is int and size >= 0 for size in value)


def _is_nccl(kernel: Event) -> bool:
    return kernel.name.startswith(("nccl", "rccl"))


def _ops(events: Sequence[Event], kernels: dict[int | None, list[Event]]) -> Iterator[TimedOp]:
    for event in events:
        if own := [each for each in kernels.pop(event.args.link, ()) if not _is_nccl(each)]:
            longest, given = max(own, key=lambda each: each.dur), event.args
            shapes: list[list[int]] = [each if _is_a_shape(each) else [] for each in given.shapes]
            seconds = sum(each.dur for each in own) * 1e-6
            yield TimedOp(
                event.name, longest.name, seconds, shapes, list(map(dtype_named, given.dtypes))
            )
