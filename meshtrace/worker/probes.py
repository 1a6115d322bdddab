"""Small experiments that tell whether this torch has a fault. Each runs on two fresh gloo ranks.

A probe returns True if it saw the fault. One that returns text saw it if all ranks got the same.
"""

import copy
import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from meshtrace import opaque
from meshtrace._torch.dtensor import NormPartial, register_single_dim_strategy
from meshtrace._torch.exports import count_collectives, count_priced_plans, graph_cache_key
from meshtrace._torch.version import torch_release
from meshtrace.opaque.meshes import group_names
from meshtrace.worker.performing import Process, perform
from meshtrace.worker.running import call_on_mesh
from meshtrace.worker.tasks import AskTorchRelease, RunProbe


@perform.register
def ask_torch_release(task: AskTorchRelease, process: Process) -> str:
    return torch_release()


@perform.register
def run_probe(task: RunProbe, process: Process) -> object:
    # Failing is what the probes are for, and torch is loud about it.
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    return call_on_mesh(globals()[task.name], task.seat, process)


def _fails(action: Callable[[], object]) -> bool:
    try:
        action()
    except Exception:
        return True
    return False


def _install_without(*patches: str) -> None:
    os.environ["MESHTRACE_SKIP_PATCHES"] = ",".join(patches)
    opaque.install()


def _dtensor(result: torch.Tensor) -> DTensor:
    """The result of an op on DTensors, which torch annotates as a plain tensor."""
    return cast(DTensor, result)


def _twin(mesh: DeviceMesh) -> DeviceMesh:
    return DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=mesh.mesh_dim_names)


def _row_parallel(module: nn.Module, mesh: DeviceMesh) -> nn.Module:
    return parallelize_module(module, mesh, RowwiseParallel(input_layouts=Replicate()))


def _gather(x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    return DTensor.from_local(x, mesh, [Shard(0)]).full_tensor() + 1


def compiled_wrong_group(mesh: DeviceMesh) -> bool:
    gather, twin = torch.compile(_gather, backend="aot_eager"), _twin(mesh)
    gather(torch.ones(1), mesh)
    before = count_collectives(twin)
    gather(torch.ones(1), twin)
    return bool(count_collectives(twin) == before)


def eager_wrong_group(mesh: DeviceMesh) -> bool:
    twin = _twin(mesh)
    _, second = (DTensor.from_local(torch.ones(1), each, [Shard(0)]) * 2 for each in (mesh, twin))
    return group_names(_dtensor(second).device_mesh) != group_names(twin)


def shared_graph_cache(mesh: DeviceMesh) -> bool | str:
    shard = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
    whole, add = DTensor.from_local(torch.ones(4), mesh), torch.compile(lambda a, b: a + b)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        return graph_cache_key(lambda: add(shard, whole)) or False


def mesh_copy(mesh: DeviceMesh) -> bool:
    grid = mesh._unflatten(0, (2, 1), ("a", "b"))
    duplicate = copy.deepcopy(grid)
    grid._flatten("ab")
    return "ab" not in duplicate._get_root_mesh()._flatten_mapping


def placement_reprs(mesh: DeviceMesh) -> bool:
    source, names = NormPartial(3).__fx_repr__()
    return type(eval(source, {"torch": torch, **names})) is Partial


def export_fails(mesh: DeviceMesh) -> bool:
    module = _row_parallel(nn.Linear(4, 4), mesh)
    return _fails(lambda: torch.export.export(module, (torch.ones(2, 4),)))


def _exports_wrongly(module: nn.Module, x: torch.Tensor, *, strict: bool, decompose: bool) -> bool:
    _install_without("export-ops", "export-guards")

    def check() -> None:
        program = torch.export.export(module, (x,), strict=strict)
        program = program.run_decompositions() if decompose else program
        result = program.module()(x) + 0
        assert type(result) is torch.Tensor
        torch.testing.assert_close(result, module(x) + 0)

    return _fails(check)


def decomposition_doubles(mesh: DeviceMesh) -> bool:
    module = _row_parallel(nn.Linear(4, 4), mesh)
    return _exports_wrongly(module, torch.ones(2, 4), strict=False, decompose=True)


def export_embedding(mesh: DeviceMesh) -> bool:
    module = _row_parallel(nn.Embedding(4, 4), mesh)
    return _exports_wrongly(module, torch.tensor([0, 3]), strict=False, decompose=False)


def export_without_state(mesh: DeviceMesh) -> bool:
    class Gather(nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            rows = DTensor.from_local(x, mesh, [Shard(0)])
            return _dtensor(rows * 2).redistribute(mesh, [Replicate()]).to_local()

    return _exports_wrongly(Gather(), torch.ones(2), strict=True, decompose=False)


def export_dynamic_batch(mesh: DeviceMesh) -> bool:
    _install_without("dynamic-sizes")
    module = parallelize_module(nn.Linear(4, 4), mesh, ColwiseParallel())
    batch = ({0: torch.export.Dim("batch")},)
    return _fails(lambda: torch.export.export(module, (torch.ones(3, 5, 4),), dynamic_shapes=batch))


def opaque_spec_members(mesh: DeviceMesh) -> bool:
    _install_without("traceable-specs")
    scale = torch.compile(lambda x: x * x._spec.num_shards, backend="eager", fullgraph=True)
    return _fails(lambda: scale(DTensor.from_local(torch.ones(1), mesh, [Shard(0)])))


def view_scrambles(mesh: DeviceMesh) -> bool:
    whole = torch.arange(24.0).view(2, 12)
    columns = distribute_tensor(whole, mesh, [Shard(1)])
    return _fails(
        lambda: torch.testing.assert_close(
            _dtensor(columns.view(24).view(6, 4)).full_tensor(), whole.view(6, 4)
        )
    )


def rule_ignores_scalars(mesh: DeviceMesh) -> bool:
    @torch.library.custom_op("meshtrace_probe::along", mutates_args=())
    def along(x: torch.Tensor, dim: int) -> torch.Tensor:
        return x.cumsum(dim)

    along.register_fake(lambda x, dim: torch.empty_like(x))
    register_single_dim_strategy(along._opoverload)(
        lambda op, args, _: [[Shard(1 - cast(int, args[1]))] * 2]
    )
    rows = DTensor.from_local(torch.ones(2, 2), mesh, [Shard(0)])
    return bool(along(rows, 1).placements == along(rows, 0).placements)


def rule_is_ignored(mesh: DeviceMesh) -> bool:
    from torch.distributed.tensor.experimental import register_sharding

    register_sharding(torch.ops.aten.sin.default)(lambda x: [([Replicate()], [Replicate()])])
    return (
        _dtensor(DTensor.from_local(torch.ones(2), mesh, [Shard(0)]).sin()).placements[0].is_shard()
    )


def plans_enumerated(mesh: DeviceMesh) -> bool:
    grid = mesh._unflatten(0, (2, 1, 1), ("a", "b", "c"))
    rows = DTensor.from_local(torch.ones(4, 8), grid, [Shard(0), Replicate(), Replicate()])
    return count_priced_plans(lambda: rows @ rows) > 200


def subclass_is_lost(mesh: DeviceMesh) -> bool:
    class Mine(DTensor):
        pass

    plain = DTensor.from_local(torch.ones(2), mesh)
    return type(Mine(plain.to_local(), plain._spec, requires_grad=False) + 1) is not Mine
