"""The warning ``wrong-group``.

torch compares meshes without their process groups. Its caches, and compiled code, therefore
hand a tensor the groups of whichever equal mesh came first.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._torch import patches
from meshtrace._torch.dispatch import tree_leaves
from meshtrace._torch.dtensor import mesh_of
from meshtrace.capture.events import CallStarted, RegionEntered, SubclassOp, SubclassOpRan
from meshtrace.capture.sites import RegionCall
from meshtrace.capture.stream import Observer, Stream
from meshtrace.ir.collective import format_call
from meshtrace.opaque.meshes import group_names


def _all_groups(mesh: DeviceMesh) -> set[str]:
    flattened = mesh._get_root_mesh()._flatten_mapping.values()
    return {name for each in (mesh, *flattened) for name in group_names(each)}


class WrongGroups(Observer):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        #: Meshes that are not sorted yet. A slice gets its groups only after its constructor.
        self._new = [] if stream.groups.declared is None else [stream.groups.declared]
        #: For each mesh, one equal mesh for each set of groups.
        self._equal: dict[DeviceMesh, dict[tuple[str, ...], DeviceMesh]] = defaultdict(dict)
        #: For the local tensor of an op's result: the mesh that the op's inputs were on.
        self._true_mesh = WeakIdKeyDictionary()
        #: For a call of a region: the groups in its graphs that belong to other meshes.
        self._stale = weakref.WeakKeyDictionary[RegionCall, set[str]]()

    def installed(self) -> AbstractContextManager[None]:
        def wrap(original: Callable[..., None]) -> Callable[..., None]:
            def __init__(mesh: DeviceMesh, *args: object, **kwargs: object) -> None:
                original(mesh, *args, **kwargs)
                self._new.append(mesh)

            return __init__

        return patches.MESH_IDENTITY.applied_at("__init__", wrap)

    def _sort_new_meshes(self) -> None:
        """Until two equal meshes have different groups, no result needs to be followed."""
        while self._new:
            if groups := group_names(mesh := self._new.pop()):
                self._equal[mesh].setdefault(groups, mesh)
                if len(self._equal[mesh]) > 1:
                    self.stream.ask_for_subclass_results()

    def on_op(self, event: SubclassOp) -> None:
        self._sort_new_meshes()

    def on_result(self, event: SubclassOpRan) -> None:
        first = next((tensor for tensor in event.tensors if isinstance(tensor, DTensor)), None)
        if first is None:
            return
        mesh = self._true_mesh.get(first._local_tensor, first._spec.mesh)
        for output in tree_leaves(event.result):
            if isinstance(output, DTensor) and output._spec.mesh == mesh:
                self._true_mesh[output._local_tensor] = mesh

    def on_region(self, event: RegionEntered) -> None:
        for old, value in zip(event.call.region.meshes, event.inputs, strict=False):
            if old is not None and (new := mesh_of(value)) is not None and new is not old:
                stale = self._stale.setdefault(event.call, set())
                stale.update(_all_groups(old) - _all_groups(new))

    def on_call(self, event: CallStarted) -> None:
        wrong = set(self._stale.get(event.site.region, ()) if event.site.region else ())
        if moved := event.redistribution:
            self._sort_new_meshes()
            own = self._true_mesh.get(moved.local, moved.before.mesh)
            equal = self._equal[own].values()
            wrong |= set().union(*map(_all_groups, equal)) - _all_groups(own)
        if event.group.group_name in wrong:
            self.stream.report(
                "wrong-group",
                f"{format_call(event.collectives[-1])} ran on the process group of another, equal "
                "mesh, not on its tensor's own\n"
                "  torch tells meshes apart without their groups. Give the meshes different axis "
                "names; in compiled code, meshtrace.compile also avoids it.",
            )
