"""Describing a mesh in words that every rank shares, and finding the live mesh that they mean."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch import patches
from meshtrace._torch.c10d import world
from meshtrace._torch.patching import together
from meshtrace.errors import MeshtraceError


class MeshLookupError(MeshtraceError, LookupError):
    """No live mesh fits a description, or several do. It is a MeshtraceError and a LookupError.

    Example:
        >>> try:
        ...     meshtrace.opaque.live_mesh("cpu", range(3), (3,), ("ep",))
        ... except meshtrace.opaque.MeshLookupError as error:
        ...     print(str(error).partition(" fits")[0])
        no mesh in this process
    """


class Description(NamedTuple):
    """A root mesh, and which part of it. A submesh's own ranks would differ from rank to rank."""

    device: str
    ranks: Sequence[int]
    shape: tuple[int, ...]
    names: tuple[str, ...] | None
    #: The axis names and sizes of a submesh.
    part: tuple[tuple[str, int], ...] | None

    @classmethod
    def of(cls, mesh: DeviceMesh) -> "Description":
        root = mesh._get_root_mesh()
        ranks = root._flatten_rank_map
        span = range(ranks[0], ranks[0] + len(ranks))
        part = None
        if (mesh.mesh_dim_names, mesh.shape) != (root.mesh_dim_names, root.shape):
            part = tuple(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True))
        compact = span if tuple(span) == ranks else ranks
        return cls(root.device_type, compact, tuple(root.shape), root.mesh_dim_names, part)

    def source(self) -> str:
        text = f"{self.device!r}, ranks={self.ranks!r}, shape={self.shape!r}, names={self.names!r}"
        return f"live_mesh({text}{f', part={self.part!r}' if self.part else ''})"


def group_names(mesh: DeviceMesh) -> tuple[str, ...]:
    """Return the names of a mesh's groups.

    They tell equal meshes apart, since torch's equality leaves them out.
    """
    return tuple(getattr(mesh, "_dim_group_names", ()))


class _LiveMeshes:
    def __init__(self) -> None:
        self.tracking = False
        #: The meshes are keyed by id, since equal ones must stay apart. The oldest comes first.
        self.meshes: weakref.WeakValueDictionary[int, DeviceMesh] = weakref.WeakValueDictionary()
        self.lookups: dict[tuple[object, ...], Callable[[], DeviceMesh | None]] = {}

    def add(self, mesh: DeviceMesh) -> None:
        self.meshes[id(mesh)] = mesh
        root = mesh._root_mesh
        # A plain slice has its root's groups, so it cannot make an earlier answer ambiguous.
        if root is None or not set(mesh.mesh_dim_names or ()) <= set(root.mesh_dim_names or ()):
            self.lookups.clear()

    def scan(self) -> None:
        for value in gc.get_objects():
            if issubclass(type(value), DeviceMesh) and hasattr(value, "_flatten_rank_map"):
                self.add(value)


_live = _LiveMeshes()


@contextmanager
def tracking_meshes() -> Iterator[None]:
    """Inside the block, new meshes are noted, so that a look-up need not search the heap."""

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        def __init__(mesh: DeviceMesh, *args: object, **kwargs: object) -> None:
            original(mesh, *args, **kwargs)
            _live.add(mesh)

        return __init__

    with patches.LIVE_MESHES.applied(wrap):
        _live.scan()
        _live.tracking = True
        try:
            yield
        finally:
            _live.tracking = False
            _live.lookups.clear()


def telling_groups_apart() -> AbstractContextManager[None]:
    """Inside the block, no cache of DTensor's takes a mesh for an equal one with other groups.

    The meshes themselves stay equal, since an op may take DTensors on both.
    """

    def hashing(original: Callable[[DeviceMesh], int]) -> Callable[[DeviceMesh], int]:
        return lambda mesh: hash((original(mesh), group_names(mesh)))

    def comparing(original: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
        def __eq__(spec: Any, other: Any) -> bool:
            if not original(spec, other):
                return False
            return spec.mesh is other.mesh or _groups_of(spec.mesh) == _groups_of(other.mesh)

        return __eq__

    patch = patches.OWN_GROUPS
    return together(patch.applied_at("__hash__", hashing), patch.applied_at("__eq__", comparing))


def _groups_of(mesh: Any) -> tuple[str, ...]:
    return group_names(getattr(mesh, "real_obj", mesh))


def _has_live_groups(mesh: DeviceMesh) -> bool:
    """Whether the mesh is still usable. torch's caches keep it after its groups are destroyed."""
    groups = (mesh._root_mesh or mesh)._pg_registry
    return all(groups[name] in world().pg_names for name in group_names(mesh) if name in groups)


def live_meshes() -> list[DeviceMesh]:
    """Return the usable meshes of this process. It needs ``tracking_meshes``."""
    return [
        each for each in list(_live.meshes.values()) if group_names(each) and _has_live_groups(each)
    ]


def _candidates(wanted: Description) -> dict[tuple[str, ...], DeviceMesh]:
    """Return one mesh for each set of groups.

    Slices and copies with the same groups are as good.
    """
    found: dict[tuple[str, ...], list[DeviceMesh]] = defaultdict(list)
    roots = []
    axes = tuple(name for name, _ in wanted.part or ())
    for mesh in list(_live.meshes.values()):
        description = Description.of(mesh)
        if not _has_live_groups(mesh) or description[:4] != wanted[:4]:
            continue
        if description == wanted:
            found[group_names(mesh)].append(mesh)
        elif description.part is None and axes and set(axes) <= set(wanted.names or ()):
            roots.append(mesh)
    for part in (root[axes] for root in roots):
        if Description.of(part) == wanted:
            found[group_names(part)].append(part)
    if len(found) > 1:
        found.pop((), None)  # A mesh that was made without process groups gives way.
    # A copy lacks the meshes that were flattened after it was made.
    return {
        groups: max(meshes, key=lambda mesh: len(mesh._get_root_mesh()._flatten_mapping))
        for groups, meshes in found.items()
    }


def live_mesh(
    device: str,
    ranks: Sequence[int],
    shape: tuple[int, ...],
    names: tuple[str, ...] | None,
    part: tuple[tuple[str, int], ...] | None = None,
) -> DeviceMesh:
    """Find the mesh that an FX repr describes. It never makes a process group.

    Args:
        device: The device type.
        ranks: The ranks of the root mesh, flattened, as a range or a tuple.
        shape: The shape of the root mesh.
        names: The axis names of the root mesh.
        part: The axis names and sizes of a submesh; None for the root mesh itself.

    Returns:
        The mesh, which for a submesh is the slice that holds this rank.

    Raises:
        MeshLookupError: If no mesh fits, or several with different process groups do.

    Example:
        >>> meshtrace.opaque.live_mesh("cpu", range(8), (2, 2, 2), ("pp", "dp", "tp")) == mesh
        True
    """
    key = (device, ranks, shape, names, part)
    remembered = _live.lookups.get(key)
    mesh = remembered() if remembered else None
    if mesh is not None and _has_live_groups(mesh):
        return mesh

    wanted = Description(*key)
    if not _live.tracking:
        _live.scan()
    existing = set(_live.meshes)
    if len(_candidates(wanted)) > 1:
        gc.collect()  # One of them may be garbage that waits in a cycle.
    fitting = _candidates(wanted)
    if not fitting:
        raise MeshLookupError(
            f"no mesh in this process fits {wanted.source()}. "
            "Create that mesh before running the graph, and keep a reference to it."
        )
    if len(fitting) > 1:
        groups = " and ".join(str(list(names)) for names in fitting)
        raise MeshLookupError(
            f"{len(fitting)} meshes fit {wanted.source()}, with the process groups {groups}. "
            "Give them different axis names, or use one mesh throughout."
        )
    (mesh,) = fitting.values()
    if _live.tracking:
        # A slice that this look-up made has no other owner, so it is held strongly.
        _live.lookups[key] = weakref.ref(mesh) if id(mesh) in existing else lambda: mesh
    return mesh
