"""The warning ``mesh-copy``: the step uses a mesh that was deep-copied or unpickled."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch import patches
from meshtrace._torch.compiler import is_compiling
from meshtrace._torch.dtensor import mesh_of
from meshtrace.capture.events import Redistribution, RegionEntered, SubclassOp
from meshtrace.capture.stream import Observer, Stream


class MeshCopies(Observer):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        #: By id, since a copy equals its original.
        self._copies: weakref.WeakValueDictionary[int, DeviceMesh] = weakref.WeakValueDictionary()
        self._copied_at: dict[int, str | None] = {}
        self._reported: set[str | None] = set()

    def installed(self) -> AbstractContextManager[None]:
        def wrap(original: Callable[..., None]) -> Callable[..., None]:
            def __setstate__(mesh: DeviceMesh, state: object) -> None:
                original(mesh, state)
                self._copies[id(mesh)] = mesh
                self._copied_at[id(mesh)] = self.stream.sites.here().source

            return __setstate__

        return patches.MESH_IDENTITY.applied_at("__setstate__", wrap)

    def on_op(self, event: SubclassOp) -> None:
        self._see_used(event.tensors)

    def on_region(self, event: RegionEntered) -> None:
        self._see_used(event.inputs)

    def on_redistribution(self, event: Redistribution) -> None:
        if self.stream.in_step and not is_compiling():
            self._see_used([event.before.mesh])

    def _see_used(self, values: Iterable[object]) -> None:
        for mesh in filter(None, map(mesh_of, values)) if self._copied_at else ():
            root = mesh._get_root_mesh()
            if id(root) in self._copies and self._copied_at[id(root)] not in self._reported:
                self._reported.add(where := self._copied_at[id(root)])
                self.stream.report(
                    "mesh-copy",
                    f"the step uses a copy of a mesh, made at {where}\n"
                    "  A copy does not see what the original flattens later, which costs extra "
                    "collectives. Copy with meshtrace.opaque.deepcopy, or before parallelising.",
                )
