"""Meshes and groups in a file: as axes of a root mesh, so that each rank finds its own.

The first root is the one that ``load`` is given. Any other is found through a weight on it.
"""

from collections.abc import Mapping, Sequence

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.export import ExportedProgram

from meshtrace._torch.exports import concatenate_meshes
from meshtrace._torch.groups import Groups, axis_sizes
from meshtrace.errors import UsageError
from meshtrace.exporting import schema
from meshtrace.ir.words import format_mesh
from meshtrace.opaque.lowering import all_nodes
from meshtrace.opaque.meshes import group_names, live_meshes

Dims = list[tuple[str, list[str]]]


def _root_of(mesh: DeviceMesh) -> DeviceMesh:
    return getattr(mesh, "real_obj", mesh)._get_root_mesh()


def _are_one(first: DeviceMesh, second: DeviceMesh) -> bool:
    return first == second and group_names(first) == group_names(second)


def roots_of(exported: ExportedProgram) -> list[DeviceMesh]:
    """Return the root meshes of a program's DTensors, the oldest first."""
    values = (node.meta.get("val") for node in all_nodes(exported.graph_module))
    used = {id(r): r for r in (_root_of(v.device_mesh) for v in values if isinstance(v, DTensor))}
    ages = {id(mesh): age for age, mesh in enumerate(live_meshes())}
    roots: list[DeviceMesh] = []
    for root in sorted(used.values(), key=lambda each: ages.get(id(each), len(ages))):
        if not any(_are_one(root, each) for each in roots):
            roots.append(root)
    return roots


class MeshTable:
    def __init__(self, exported: ExportedProgram, given: DeviceMesh | None) -> None:
        def weight_on(root: DeviceMesh) -> str | None:
            weights = ((n, w) for n, w in exported.state_dict.items() if isinstance(w, DTensor))
            return next((n for n, w in weights if _are_one(_root_of(w.device_mesh), root)), None)

        used = roots_of(exported)
        held = [root for root in used if weight_on(root)]
        # torch's cache may have put a model's weights on an equal mesh, as it was being built.
        roots = [root for root in used if root not in held] + held
        if not (roots or given):
            raise UsageError(
                "this program holds no DTensor, so save needs its mesh: save(..., mesh=mesh)"
            )
        self.root = _root_of(given or roots[0])
        self._roots = [self.root, *(each for each in roots if not _are_one(each, self.root))]
        self._groups = list(map(Groups, self._roots))
        self.sizes = self._groups[0].sizes
        self.others = []
        for root in self._roots[1:]:
            if (weight := weight_on(root)) is None:
                raise UsageError(
                    "cannot save a program whose meshes are not all slices of one mesh, unless a "
                    f"weight lies on each other one. None lies on {format_mesh(axis_sizes(root))}."
                )
            self.others.append(schema.OtherMesh(axis_sizes(root), weight))
        #: Each mesh in use, with the index of its root.
        self.meshes: list[tuple[int, Dims]] = []

    @property
    def ranks(self) -> list[int]:
        """The ranks that must have the same program. A pipeline's other stages need not."""
        axes = tuple(name for name in self.root.mesh_dim_names or () if name != "pp")
        return (self.root[axes] if axes else self.root).mesh.flatten().tolist()

    def of_mesh(self, mesh: DeviceMesh) -> int:
        mesh = getattr(mesh, "real_obj", mesh)
        equal = [n for n, each in enumerate(self._roots) if each == _root_of(mesh)]
        root = max(equal, key=lambda n: _are_one(self._roots[n], _root_of(mesh)), default=None)
        if root is None:
            raise UsageError("cannot save a program whose meshes are not all slices of one mesh")
        sizes = self._groups[root].sizes
        dims = [
            (name, [name] if name in sizes else self._axes(root, mesh.get_group(dim)))
            for dim, name in enumerate(mesh.mesh_dim_names or sizes)
        ]
        return self._index(root, dims)

    def of_group(self, group: dist.ProcessGroup) -> int:
        root = next((n for n, r in enumerate(self._roots) if group.group_name in group_names(r)), 0)
        axes = self._axes(root, group)
        return self._index(root, [("_".join(axes), axes)])

    def _axes(self, root: int, group: dist.ProcessGroup) -> list[str]:
        span = self._groups[root].span(group)
        if not span.axes:
            raise UsageError(f"cannot save a collective over {span}, which is no slice of the mesh")
        return list(span.axes)

    def _index(self, root: int, dims: Dims) -> int:
        if (root, dims) not in self.meshes:
            self.meshes.append((root, dims))
        return self.meshes.index((root, dims))


def bind_meshes(
    program: schema.Program, mesh: DeviceMesh, state: Mapping[str, object]
) -> list[DeviceMesh]:
    """Return this rank's mesh for each one that a file uses."""
    given, saved = axis_sizes(mesh), program.meshes_by_root()
    spanned = {axis for root, dims in saved if root == 0 for _, axes in dims for axis in axes}
    used = {axis: size for axis, size in program.mesh.items() if axis in spanned}
    if list(given.items()) not in (list(program.mesh.items()), list(used.items())):
        part = f", or its part {format_mesh(used)}" if used and used != program.mesh else ""
        raise UsageError(
            f"the program was saved for the mesh {format_mesh(program.mesh)}{part}, "
            f"and this mesh is {format_mesh(given)}. Export it again for this mesh."
        )
    roots = [mesh, *(_other_root(each, state.get(each.weight)) for each in program.other_meshes)]
    return [_part_of(roots[root], dims) for root, dims in saved] or [mesh]


def _other_root(saved: schema.OtherMesh, weight: object) -> DeviceMesh:
    root = _root_of(weight.device_mesh) if isinstance(weight, DTensor) else None
    if root is None or list(axis_sizes(root).items()) != list(saved.sizes.items()):
        raise UsageError(
            f"the state dict does not fit the saved program:\n  {saved.weight} must be a DTensor "
            f"on the mesh {format_mesh(saved.sizes)}, or on a part of it"
        )
    return root


def _part_of(root: DeviceMesh, dims: Dims) -> DeviceMesh:
    def along(axes: Sequence[str]) -> DeviceMesh:
        return root if axes == list(axis_sizes(root)) else root[tuple(axes)]

    if all(len(axes) == 1 for _, axes in dims):
        return along([axes[0] for _, axes in dims])
    parts = [along(axes)._flatten(name) for name, axes in dims]
    return parts[0] if len(parts) == 1 else concatenate_meshes(parts)
