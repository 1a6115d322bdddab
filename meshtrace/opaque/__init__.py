"""DeviceMesh as an opaque reference type, and DTensorSpec as an opaque value type.

A reference is an input of a graph, and is guarded on. A value is a constant, written into the
graph's code by its FX repr. Importing this package changes nothing; ``install()`` does.
"""

from meshtrace._torch.opaque_types import ReferenceBase, kind_of
from meshtrace.opaque.copying import deepcopy
from meshtrace.opaque.meshes import MeshLookupError, live_mesh
from meshtrace.opaque.registry import install, register_reference, register_value, uninstall
from meshtrace.opaque.reprs import fx_repr

__all__ = [
    "MeshLookupError",
    "ReferenceBase",
    "deepcopy",
    "fx_repr",
    "install",
    "kind_of",
    "live_mesh",
    "register_reference",
    "register_value",
    "uninstall",
]
