"""Private names of process groups and of the functional collectives."""

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch._C._distributed_c10d import FakeProcessGroup, FakeWork, _create_work_from_future  # type: ignore[attr-defined]
from torch.distributed import distributed_c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["AsyncCollectiveTensor", "FakeProcessGroup", "FakeWork"]

_functional = torch.ops._c10d_functional
ALL_GATHER = _functional.all_gather_into_tensor.default
REDUCE_SCATTER = _functional.reduce_scatter_tensor.default
#: Turns a pending result into an AsyncCollectiveTensor.
WRAP_PENDING = _functional._wrap_tensor_autograd.default
#: The methods of ProcessGroup that start a call, and give its Work.
GROUP_METHODS = frozenset(
    name
    for name in vars(dist.ProcessGroup)
    if re.search("reduce|gather|scatter|all_?to_?all|broadcast|barrier|send|recv", name)
)
#: For a group from ``split_group``: its parent, and how many splits of that came before.
SPLIT_FROM: dict[dist.ProcessGroup, tuple[dist.ProcessGroup, int]] = {}
_SPLITS: Counter[dist.ProcessGroup] = Counter()
#: ``Future.then`` from before any patch, for a callback that is no wait of the script's.
unwatched_then = torch._C.Future.then
_DEVICE_TYPES = vars(dist.ProcessGroup)["_device_types"].fget
_INIT_SIGNATURE = inspect.signature(dist.init_process_group)


def gloo_call_counts() -> dict[dist.ProcessGroup, int]:
    """Return how many calls each group's gloo backend has counted so far."""
    counts = {}
    for group in list(world().pg_group_ranks):
        if isinstance(group, dist.ProcessGroup):
            backend = _backend_for(group, "cpu")
            if isinstance(backend, dist.ProcessGroupGloo):
                counts[group] = backend._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def premul_factor(reduce_op: object, callers_values: Iterable[object]) -> float | None:
    """Return the factor of a premul_sum.

    Up to torch 2.13 the op's own argument hides it, and only the caller still has it.
    """
    if isinstance(reduce_op, torch.ScriptObject) and hasattr(dist.ReduceOp, "unbox"):
        reduce_op = dist.ReduceOp.unbox(reduce_op)
    for value in (reduce_op, *callers_values):
        is_options = type(value).__module__ == dist.ReduceOp.__module__
        op = getattr(value, "reduceOp", value) if is_options else value
        if isinstance(op, dist.ReduceOp) and op == dist.ReduceOp.PREMUL_SUM:
            factor = op.__getstate__()[1]  # type: ignore[index]
            factor = getattr(factor, "constant", factor)
            with _disable_current_modes():
                return None if factor is None else float(factor)
    return None


def world() -> distributed_c10d._World:
    """Return torch's record of the process groups that exist."""
    return distributed_c10d._world


def resolve_process_group(name: str) -> dist.ProcessGroup:
    return distributed_c10d._resolve_process_group(distributed_c10d.GroupName(name))


def group_of_ranks(ranks: list[int], tag: str) -> dist.ProcessGroup:
    group = funcol._resolve_group(ranks, tag)
    return resolve_process_group(group) if isinstance(group, str) else group


def axis_group_name(mesh: DeviceMesh, axis: int) -> str:
    return funcol._resolve_group_name((mesh, axis))


def register_fake_backend() -> None:
    """Register torch's fake backend.

    That is not done on import, to keep it out of a recorded job.
    """
    import torch.testing._internal.distributed.fake_pg  # noqa: F401


def fake_group_options() -> object:
    """Return the options for a fake group.

    A fake group that is made without any has None, where torch expects a time-out.
    """
    return FakeProcessGroup.Options()  # type: ignore[call-arg]


def bind_init_arguments(args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    return _INIT_SIGNATURE.bind(*args, **kwargs).arguments


def rename_backend(group: dist.ProcessGroup, name: str) -> None:
    """Make ``get_backend`` and ``get_backend_config`` answer as for a group on this backend."""
    world().pg_map[group] = (name, world().pg_map[group][1])
    config = {"gloo": "cpu:gloo,cuda:gloo"}.get(name, name)
    if name.startswith("nccl"):
        config = f"cuda:{name}"
    if name != "fake":
        world().pg_backend_config[group] = config


def runs_on_gloo(group: dist.ProcessGroup) -> bool:
    """Return whether gloo carries the tensors of the group's GPUs, whatever it was asked for."""
    return isinstance(_backend_for(group, "cuda"), dist.ProcessGroupGloo)


def _backend_for(group: dist.ProcessGroup, device: str) -> object:
    has_one = torch.device(device) in _DEVICE_TYPES(group)
    return group._get_backend(torch.device(device)) if has_one else None


def _backends_of(group: dist.ProcessGroup) -> list[object]:
    return list(map(group._get_backend, _DEVICE_TYPES(group)))


def default_store() -> dist.Store | None:
    """Return the store that this rank shares with its peers, if it has real ones."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    backends = _backends_of(distributed_c10d._get_default_group())
    is_fake = any(isinstance(each, FakeProcessGroup) for each in backends)
    return None if is_fake else distributed_c10d._get_default_store()


def group_of_backend(backend: object) -> dist.ProcessGroup | None:
    groups = (each for each in list(world().pg_group_ranks) if isinstance(each, dist.ProcessGroup))
    return next((g for g in groups if any(each is backend for each in _backends_of(g))), None)


def devices_asked_for(group: dist.ProcessGroup) -> list[torch.device]:
    """Return the devices for which the script's backends serve the group. Ours serve any."""
    config = world().pg_backend_config.get(group, "")
    devices = _DEVICE_TYPES(group)
    return [each for each in devices if f"{each.type}:" in config] or devices


@lru_cache(maxsize=4096)
def members_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    return tuple(distributed_c10d._pg_group_ranks[group])


def finished_work(tensors: list[torch.Tensor]) -> dist.Work:
    """Return a Work that is done, and whose future holds the tensors.

    DDP reads a call's tensors from the future of its Work.
    """
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future)


def split_fake_group(
    parent_pg: dist.ProcessGroup | None = None,
    split_ranks: Sequence[Sequence[int]] = (),
    timeout: object = None,
    pg_options: object = None,
    group_desc: str | None = None,
    **options: object,
) -> object:
    """Do what ``split_group`` does, for a fake group. Only the parent's members call it."""
    parent = parent_pg or distributed_c10d._get_default_group()
    members, own = members_of(parent), dist.get_rank(parent)
    _SPLITS[parent] += 1
    for part in (part for part in split_ranks if own in part):
        group = distributed_c10d._new_group_with_tag(
            [members[position] for position in part],
            backend=dist.get_backend(parent),
            use_local_synchronization=True,
            group_desc=group_desc,
            sort_ranks=False,
        )
        SPLIT_FROM[group] = (parent, _SPLITS[parent] - 1)
        return group
    return dist.GroupMember.NON_GROUP_MEMBER


def place_in_url(url: object) -> dict[str, int]:
    """Return the ``rank`` and the ``world`` that an ``init_method`` names in its query."""
    query = dict(parse_qsl(urlsplit(url).query)) if isinstance(url, str) else {}
    names = {"rank": "rank", "world": "world_size"}
    return {ours: int(query[name]) for ours, name in names.items() if name in query}
