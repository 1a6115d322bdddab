"""The warnings ``mesh-copy`` and ``wrong-group``.

torch compares meshes without their process groups. Its caches, and compiled code, therefore
hand a tensor the groups of whichever equal mesh came first.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._compat.patching import patch, together
from meshtrace.opaque.meshes import group_names
from meshtrace.tracing.capture.sites import Sites

WRONG_GROUP = (
    "{} ran on the process group of another, equal mesh, not on its tensor's own\n"
    "  torch tells meshes apart without their groups. Give the meshes different axis names; "
    "in compiled code, meshtrace.compile also avoids it."
)


def mesh_of(value: Any) -> DeviceMesh | None:
    value = value._spec.mesh if isinstance(value, DTensor) else value
    value = getattr(value, "real_obj", value)
    return value if isinstance(value, DeviceMesh) else None


def _all_groups(mesh: DeviceMesh) -> set[str]:
    flattened = mesh._get_root_mesh()._flatten_mapping.values()
    return {name for each in (mesh, *flattened) for name in group_names(each)}


def stale_groups(
    compiled_with: Iterable[DeviceMesh | None], inputs: Iterable[Any]
) -> frozenset[str]:
    """Groups that a graph has baked in, of meshes for which this call passes others."""
    stale: set[str] = set()
    for old, value in zip(compiled_with, inputs, strict=False):
        if old is not None and (new := mesh_of(value)) is not None and new is not old:
            stale |= _all_groups(old) - _all_groups(new)
    return frozenset(stale)


class _Current(threading.local):
    #: While a tensor is redistributed: the groups that equal meshes have and its own does not.
    foreign: frozenset[str] = frozenset()


class MeshIdentity:
    def __init__(self, mesh: DeviceMesh, sites: Sites, report: Callable[[str, str], None]) -> None:
        self.sites, self.report = sites, report
        self.current = _Current()
        self._made = [mesh]
        self._equal: dict[DeviceMesh, dict[tuple[str, ...], DeviceMesh]] = defaultdict(dict)
        self._has_rivals = False
        self._copies: weakref.WeakValueDictionary[int, DeviceMesh] = weakref.WeakValueDictionary()
        self._copied_at: dict[int, str | None] = {}
        self._reported: set[str | None] = set()
        #: Local tensors of op results that came back on another mesh than their inputs had.
        self._true_mesh = WeakIdKeyDictionary()

    def watching(self) -> AbstractContextManager[None]:
        def after(note: Callable[[DeviceMesh], None]) -> Callable[[Any], Any]:
            def wrap(original: Callable[..., None]) -> Callable[..., None]:
                def method(mesh: DeviceMesh, *args: Any, **kwargs: Any) -> None:
                    original(mesh, *args, **kwargs)
                    note(mesh)

                return method

            return wrap

        return together(
            patch("mesh-identity", DeviceMesh, "__init__", after(lambda m: self._made.append(m))),
            patch("mesh-identity", DeviceMesh, "__setstate__", after(self._note_copy)),
        )

    def _note_copy(self, mesh: DeviceMesh) -> None:
        self._copies[id(mesh)] = mesh
        self._copied_at[id(mesh)] = self.sites.here().source

    @property
    def has_rivals(self) -> bool:
        """Whether two equal meshes have different groups. Until then there is nothing to watch."""
        while self._made:
            if groups := group_names(mesh := self._made.pop()):
                self._equal[mesh].setdefault(groups, mesh)
                self._has_rivals |= len(self._equal[mesh]) > 1
        return self._has_rivals

    def see_used(self, values: Iterable[Any]) -> None:
        for mesh in filter(None, map(mesh_of, values)) if self._copied_at else ():
            root = mesh._get_root_mesh()
            if id(root) in self._copies and self._copied_at[id(root)] not in self._reported:
                self._reported.add(where := self._copied_at[id(root)])
                self.report(
                    "mesh-copy",
                    f"the step uses a copy of a mesh, made at {where}\n"
                    "  A copy does not see what the original flattens later, which costs extra "
                    "collectives. Copy with meshtrace.opaque.deepcopy, or before parallelising.",
                )

    def _own_mesh(self, tensor: DTensor) -> DeviceMesh:
        return self._true_mesh.get(tensor._local_tensor, tensor._spec.mesh)

    def see_result(self, inputs: Iterable[torch.Tensor], result: Any) -> None:
        meshes = [self._own_mesh(tensor) for tensor in inputs if isinstance(tensor, DTensor)]
        for output in tree_leaves(result):
            if isinstance(output, DTensor) and meshes and output._spec.mesh == meshes[0]:
                self._true_mesh[output._local_tensor] = meshes[0]

    @contextmanager
    def redistributing(self, local: torch.Tensor, mesh: DeviceMesh) -> Iterator[None]:
        self.see_used([mesh])
        outer = self.current.foreign
        if self.has_rivals:
            own = self._true_mesh.get(local, mesh)
            others = (_all_groups(other) for other in self._equal[own].values())
            self.current.foreign = frozenset().union(*others) - _all_groups(own)
        try:
            yield
        finally:
            self.current.foreign = outer
