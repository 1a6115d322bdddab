"""Small experiments that tell whether this torch has a fault. Each runs on two fresh gloo ranks.

A probe returns True if it saw the fault. One that returns text saw it if all ranks got the same.
A probe that breaks in any other way raises, and the doctor then says that it does not know. Where
the remedy for a fault is another function, the probe takes the function as an argument.
"""

import copy
import os
import tempfile
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

from meshtrace import opaque
from meshtrace._torch.dispatch import OpOverload, is_fake
from meshtrace._torch.dtensor import NormPartial, register_single_dim_strategy
from meshtrace._torch.exports import (
    count_collectives,
    count_priced_plans,
    dynamo_failed_on_a_member,
    export_lost_a_mask,
    export_rejected_an_argument,
    graph_cache_key,
)
from meshtrace._torch.patching import SKIP_VARIABLE
from meshtrace.opaque.meshes import group_names

Compile = Callable[..., Callable[..., object]]
Export = Callable[..., ExportedProgram]


def _fails_with(action: Callable[[], object], is_the_fault: Callable[[Exception], bool]) -> bool:
    """Whether the action raises the error that is being probed for. Any other is passed on."""
    try:
        action()
    except Exception as error:
        if is_the_fault(error):
            return True
        raise
    return False


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise RuntimeError(f"cannot tell, because {problem}")


def _differ(got: torch.Tensor, expected: torch.Tensor) -> bool:
    # Adding 0 waits for a result that is still in flight.
    return got.shape != expected.shape or not torch.allclose(got + 0, expected + 0, atol=1e-5)


def _install_without(*patches: str) -> None:
    os.environ[SKIP_VARIABLE] = ",".join(patches)
    opaque.install()


def _export_without(*patches: str) -> Export:
    """Return torch's export with only as much of ``opaque.install`` as lets it reach the fault."""

    def export(*args: Any, **kwargs: Any) -> ExportedProgram:
        _install_without(*patches)
        return torch.export.export(*args, **kwargs)

    return export


_export_through_dtensor = _export_without("export-ops", "export-guards")
_export_with_planning_guards = _export_without("dynamic-sizes")


def _install_opaque_specs() -> None:
    _install_without("traceable-specs")


def _dtensor(result: torch.Tensor) -> DTensor:
    """Return the result of an op on DTensors, which torch annotates as a plain tensor."""
    return cast(DTensor, result)


def _twin(mesh: DeviceMesh, axis: str) -> DeviceMesh:
    """Return a mesh of the same ranks with a process group of its own."""
    return DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=(axis,))


def _row_parallel(module: nn.Module, mesh: DeviceMesh) -> nn.Module:
    return parallelize_module(module, mesh, RowwiseParallel(input_layouts=Replicate()))


def _gather(x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    return DTensor.from_local(x, mesh, [Shard(0)]).full_tensor() + 1


def compiled_wrong_group(mesh: DeviceMesh, compile: Compile = torch.compile) -> bool:
    gather, twin = compile(_gather, backend="aot_eager"), _twin(mesh, "tp")
    gather(torch.ones(1), mesh)
    before = count_collectives(mesh), count_collectives(twin)
    gather(torch.ones(1), twin)
    _require((count_collectives(mesh), count_collectives(twin)) != before, "no collective ran")
    return count_collectives(twin) == before[1]


def eager_wrong_group(mesh: DeviceMesh, twin_axis: str = "tp") -> bool:
    twin = _twin(mesh, twin_axis)
    _, second = (DTensor.from_local(torch.ones(1), each, [Shard(0)]) * 2 for each in (mesh, twin))
    _require(group_names(mesh) != group_names(twin), "the meshes' groups have the same names")
    return group_names(_dtensor(second).device_mesh) == group_names(mesh)


def shared_graph_cache(mesh: DeviceMesh, compile: Compile = torch.compile) -> bool | str:
    # Each rank's graph has its own slice of the replicated operand baked in.
    shard = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
    whole, add = DTensor.from_local(torch.ones(4), mesh), compile(lambda a, b: a + b)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        return graph_cache_key(lambda: add(shard, whole)) or False


def mesh_copy(
    mesh: DeviceMesh, deepcopy: Callable[[DeviceMesh], DeviceMesh] = copy.deepcopy
) -> bool:
    grid = mesh._unflatten(0, (2, 1), ("a", "b"))
    duplicate = deepcopy(grid)
    grid._flatten("ab")
    _require("ab" in grid._get_root_mesh()._flatten_mapping, "the mesh itself misses it too")
    return "ab" not in duplicate._get_root_mesh()._flatten_mapping


def placement_reprs(mesh: DeviceMesh) -> bool:
    source, names = NormPartial(3).__fx_repr__()
    return type(eval(source, {"torch": torch, **names})) is not NormPartial


def export_fails(mesh: DeviceMesh, export: Export = torch.export.export) -> bool:
    module = _row_parallel(nn.Linear(4, 4), mesh)
    return _fails_with(lambda: export(module, (torch.ones(2, 4),)), export_rejected_an_argument)


def decomposition_doubles(mesh: DeviceMesh, export: Export = _export_through_dtensor) -> bool:
    module, x = _row_parallel(nn.Linear(4, 4), mesh), torch.ones(2, 4)
    program = export(module, (x,))
    _require(not _differ(program.module()(x), module(x)), "it is wrong before it is decomposed")
    return _differ(program.run_decompositions().module()(x), module(x))


def export_embedding(mesh: DeviceMesh, export: Export = _export_through_dtensor) -> bool:
    module, tokens = _row_parallel(nn.Embedding(4, 4), mesh), torch.tensor([0, 3])
    results: list[torch.Tensor] = []
    return _fails_with(
        lambda: results.append(export(module, (tokens,)).module()(tokens)), export_lost_a_mask
    ) or _differ(results[0], module(tokens))


def export_without_state(mesh: DeviceMesh, export: Export = _export_through_dtensor) -> bool:
    class Gather(nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            rows = DTensor.from_local(x, mesh, [Shard(0)])
            return _dtensor(rows * 2).redistribute(mesh, [Replicate()]).to_local()

    module, x = Gather(), torch.ones(2)
    result = export(module, (x,), strict=True).module()(x)
    return isinstance(result, DTensor) or is_fake(result) or _differ(result, module(x))


def export_dynamic_batch(mesh: DeviceMesh, export: Export = _export_with_planning_guards) -> bool:
    module = parallelize_module(nn.Linear(4, 4), mesh, ColwiseParallel())
    batch = ({0: torch.export.Dim("batch")},)
    return _fails_with(
        lambda: export(module, (torch.ones(3, 5, 4),), dynamic_shapes=batch),
        lambda error: isinstance(error.__context__, ConstraintViolationError),
    )


def opaque_spec_members(
    mesh: DeviceMesh, install: Callable[[], None] = _install_opaque_specs
) -> bool:
    rows = DTensor.from_local(torch.ones(1), mesh, [Shard(0)])
    scale = torch.compile(lambda x: x * x._spec.num_shards, backend="eager", fullgraph=True)
    # The same code must compile while the spec is not opaque. Installing discards that code.
    scale(rows)
    install()
    return _fails_with(lambda: scale(rows), dynamo_failed_on_a_member)


def view_scrambles(mesh: DeviceMesh) -> bool:
    whole = torch.arange(24.0).view(2, 12)
    columns = distribute_tensor(whole, mesh, [Shard(1)])
    _require(not _differ(columns.full_tensor(), whole), "the data is wrong before any view")
    return _differ(_dtensor(columns.view(24).view(6, 4)).full_tensor(), whole.view(6, 4))


def _shard_the_other_dim(op: OpOverload) -> None:
    register_single_dim_strategy(op)(lambda op, args, _: [[Shard(1 - cast(int, args[1]))] * 2])


def rule_ignores_scalars(
    mesh: DeviceMesh, register: Callable[[OpOverload], None] = _shard_the_other_dim
) -> bool:
    @torch.library.custom_op("meshtrace_probe::along", mutates_args=())
    def along(x: torch.Tensor, dim: int) -> torch.Tensor:
        return x.cumsum(dim)

    along.register_fake(lambda x, dim: torch.empty_like(x))
    register(torch.ops.meshtrace_probe.along.default)
    rows = DTensor.from_local(torch.ones(2, 2), mesh, [Shard(0)])
    _require(along(rows, 1).placements == rows.placements, "the rule is not used")
    return bool(along(rows, 0).placements == rows.placements)


def _replicate_only(op: OpOverload) -> None:
    # Every worker loads this module, and only this probe needs the experimental package.
    from torch.distributed.tensor.experimental import register_sharding

    register_sharding(op)(lambda x: [([Replicate()], [Replicate()])])


def rule_is_ignored(
    mesh: DeviceMesh, register: Callable[[OpOverload], None] = _replicate_only
) -> bool:
    register(torch.ops.aten.sin.default)
    rows = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
    return _dtensor(rows.sin()).placements == rows.placements


def plans_enumerated(mesh: DeviceMesh) -> bool:
    grid = mesh._unflatten(0, (2, 1, 1), ("a", "b", "c"))
    rows = DTensor.from_local(torch.ones(4, 8), grid, [Shard(0), Replicate(), Replicate()])
    priced = count_priced_plans(lambda: rows @ rows)
    _require(priced, "no plan was seen being priced")
    return priced > 200


def subclass_is_lost(mesh: DeviceMesh, base: type[DTensor] = DTensor) -> bool:
    subclass = type("Mine", (base,), {})
    plain = DTensor.from_local(torch.ones(2), mesh)
    mine = subclass(plain.to_local(), plain._spec, requires_grad=False)
    _require(type(mine) is subclass, "the subclass's constructor gives another type")
    return type(mine + 1) is not subclass
