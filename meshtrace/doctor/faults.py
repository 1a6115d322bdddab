"""The faults of stock torch that meshtrace knows. This loads no torch."""

from dataclasses import dataclass
from typing import Literal

#: For each function in ``probes``: the fault, and the way round it.
FAULTS = {
    "compiled_wrong_group": (
        "compiled code given an equal mesh runs on the first mesh's groups",
        "meshtrace.compile",
    ),
    "eager_wrong_group": (
        "an eager op's result can land on another, equal mesh",
        "meshtrace.opaque.install, or different axis names",
    ),
    "shared_graph_cache": (
        "ranks load each other's graphs from Inductor's disk cache",
        "meshtrace.compile",
    ),
    "mesh_copy": ("a deep copy of a mesh misses later flattening", "meshtrace.opaque.deepcopy"),
    "placement_reprs": ("a placement's FX repr gives another type", "meshtrace.opaque.install"),
    "opaque_spec_members": (
        "with DTensorSpec opaque, code that reads a spec does not compile",
        "meshtrace.opaque.install",
    ),
    "export_fails": ("export rejects a tensor-parallel module", "meshtrace.export"),
    "decomposition_doubles": ("run_decompositions() gives wrong numbers", "meshtrace.export"),
    "export_embedding": ("a row-parallel embedding does not export", "meshtrace.export"),
    "export_without_state": ("a module with no DTensor state exports wrongly", "meshtrace.export"),
    "export_dynamic_batch": ("DTensor pins an exported dynamic size", "meshtrace.export"),
    "view_scrambles": ("a view of a strided shard gives wrong data", "meshtrace.sharding.install"),
    "plans_enumerated": ("planning an op tries every combination", "meshtrace.sharding.install"),
    "rule_ignores_scalars": ("a rule's cache key leaves out scalars", "sharding.register_rule"),
    "rule_is_ignored": ("register_sharding is ignored for some ops", "sharding.register_rule"),
    "subclass_is_lost": ("ops on a DTensor subclass give plain DTensors", "sharding.DTensorBase"),
}


@dataclass(frozen=True, slots=True)
class FaultStatus:
    name: str
    status: Literal["present", "absent", "unknown"]
    fault: str
    #: The way round the fault or, if the status is unknown, why the probe failed.
    remedy: str


def saw_the_fault(first: bool | str, second: bool | str) -> bool:
    """Judge a probe by its results on the two ranks. Text shows the fault if both got the same."""
    if isinstance(first, str) or isinstance(second, str):
        return first == second
    return first or second
