import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import meshtrace
from examples.basics import parallel_mlp, put
from meshtrace._torch import comm_ops
from tests.builders import codes, line_of, schedule


def trace(builder, mesh=None, ranks=(0,), **options):
    result = meshtrace.trace(meshtrace.program(mesh or {"tp": 2}, **options)(builder), ranks)
    assert "rank-failed" not in codes(result), str(result)
    return result


def lines(result):
    return [str(call) for call in result.collectives()]


def test_every_communication_op_in_the_registry_is_known():
    import torch._inductor.compile_fx
    import torch.distributed._ops.device_mesh
    import torch.distributed._symmetric_memory
    import torch.distributed.fsdp

    seen = 0
    for schema in torch._C._jit_get_all_schemas():
        namespace, name = schema.name.split("::")
        takes_group = any(word in str(schema) for word in ("group_name", "ProcessGroup"))
        if namespace in comm_ops.NAMESPACES or takes_group or "c10d" in namespace:
            op = getattr(
                getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default"
            )
            role = comm_ops.role_of(op)
            assert role not in (None, "unknown"), schema
            if role not in ("local", "wait", "one-sided"):
                arguments = {argument.name: torch.ones(1) for argument in schema.arguments}
                assert comm_ops.input_tensors(arguments), schema
                assert {"group_name", "process_group", "ranks"} & set(arguments), schema
            seen += 1
    assert seen > 100


@pytest.mark.parametrize("tensors", ["fake", "real"])
def test_plain_distributed_calls(tensors):
    def build(mesh):
        tp, pair = mesh.get_group("tp"), dist.new_group([0, 3])

        def step(x):
            two = [torch.empty(4), torch.empty(4)]
            dist.all_reduce(x, dist.ReduceOp.MAX)
            dist.all_gather(two, x, tp)
            dist.all_gather_into_tensor(torch.empty(8), x, tp)
            dist.reduce_scatter(x, two, group=tp)
            dist.broadcast(x, group_src=1, group=mesh.get_group("dp"))
            dist.reduce(x, group_dst=1, group=tp)
            is_first = tp.rank() == 0
            dist.gather(x, two if is_first else None, group_dst=0, group=tp)
            dist.scatter(x, None if is_first else two, group_src=1, group=tp)
            dist.all_to_all_single(torch.empty(3), x, [1, 2], [1, 3], tp)
            dist.all_to_all(two, [x, x], tp)
            dist.barrier(tp)
            if dist.get_rank() == 0:
                dist.send(x, 3, pair)
            op = dist.irecv if is_first else dist.isend
            for work in dist.batch_isend_irecv([dist.P2POp(op, x, group=tp, group_peer=+is_first)]):
                work.wait()
            funcol.all_reduce_coalesced([x, x.long()], "min", tp)

        return step, (torch.ones(4),)

    assert lines(trace(build, {"dp": 2, "tp": 2}, compile="manual", tensors=tensors)) == [
        "all_reduce(max) dp+tp  f32[4] -> f32[4]",
        "all_gather tp  f32[4] -> 2*f32[4]",
        "all_gather tp  f32[4] -> f32[8]",
        "reduce_scatter(sum) tp  2*f32[4] -> f32[4]",
        "broadcast dp root=1  f32[4] -> f32[4]",
        "reduce(sum) tp root=1  f32[4] -> f32[4]",
        "gather tp root=0  f32[4] -> 2*f32[4]",
        "scatter tp root=1  2*f32[4] -> f32[4]",
        "all_to_all tp splits=1,3/1,2  f32[4] -> f32[3]",
        "all_to_all tp  2*f32[4] -> 2*f32[4]",
        "barrier tp",
        "send ranks(0,3) peer=1  f32[4]",
        "recv tp peer=1  -> f32[4]",
        "all_reduce(min) tp  f32[4] i64[4] -> f32[4] i64[4]",
    ]


class Block(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.mlp = parallel_mlp(mesh)

    def forward(self, x):
        return x + self.mlp(x)


class Stack(nn.Module):
    def __init__(self, mesh, recompute=False):
        super().__init__()
        self.layers = nn.ModuleList(Block(mesh) for _ in range(3))
        self.recompute = recompute

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recompute else layer(x)
        return x


@pytest.mark.parametrize("mode", ["whole", "blocks", "manual"])
def test_each_run_of_a_graph_counts_and_names_its_layer(mode):
    result = trace(lambda mesh: (Stack(mesh), (torch.randn(4, 8).requires_grad_(),)), compile=mode)
    calls = result.collectives()
    with pytest.raises(meshtrace.UsageError, match="unknown module"):
        result.collectives(module="layer.*")
    assert [call.module for call in calls] == [
        *(f"layers.{i}.mlp.2" for i in (0, 1, 2)),
        *(f"layers.{i}.mlp.0" for i in (2, 1, 0)),
    ]
    assert {line_of(call.source) for call in calls} == {"return x + self.mlp(x)"}
    assert {call.compiled for call in calls} == {mode != "manual"}
    kinds = [] if mode == "manual" else ["dynamo", "aot_forward", "aot_backward"]
    assert [graph.kind for graph in result.graphs] == kinds


def test_the_count_matches_torchs_own_counter():
    def build(mesh):
        from torch.distributed.tensor.debug import CommDebugMode

        model = Stack(mesh, recompute=True)

        def step(x):
            with CommDebugMode() as counter:
                model(x).sum().backward()
            dist.all_reduce(torch.empty(counter.get_total_counts()))

        return step, (torch.randn(4, 8).requires_grad_(),)

    *calls, report = trace(build, compile="manual").collectives()
    assert report.inputs[0].shape == (len(calls),) and len(calls) >= 6


def test_no_backward_still_gives_the_backward_graph():
    result = trace(lambda mesh: (parallel_mlp(mesh), (torch.randn(4, 8),)), backward=False)
    assert schedule(result) == ["forward all_reduce tp"]
    assert result.graphs[-1].kind == "aot_backward"


def gather_twice(mesh):
    def step(x):
        y = (x * 2).full_tensor()
        torch._dynamo.graph_break()
        return y + (x * 3).full_tensor()

    return step, (put(torch.ones(4), mesh, Shard(0)),)


def test_a_graph_break_is_a_warning_with_its_line():
    result = trace(gather_twice)
    (finding,) = result.findings
    assert (finding.code, finding.severity) == ("graph-break", "warning")
    assert line_of(finding.source) == "torch._dynamo.graph_break()"
    assert schedule(result) == ["forward all_gather tp"] * 2
    assert [graph.region for graph in result.graphs] == [0, 0, 1, 1]


def test_fullgraph_is_honoured():
    program = meshtrace.program({"tp": 2}, compile_options={"fullgraph": True})(gather_twice)
    (finding,) = meshtrace.trace(program, [0]).errors
    assert line_of(finding.source) == "torch._dynamo.graph_break()"


def test_a_recompile_is_a_warning_and_sizes_become_symbolic():
    def build(mesh):
        @torch.compile
        def gather(x):
            return funcol.all_gather_tensor(x, 0, mesh) + 1

        return (lambda: [gather(torch.ones(rows, 8)) for rows in (4, 6, 7)]), ()

    result = trace(build, compile="manual")
    assert codes(result) == ["recompile"]
    assert line_of(result.findings[0].source) == "@torch.compile"
    assert lines(result) == [
        "all_gather tp  f32[4,8] -> f32[8,8]",
        "all_gather tp  f32[s0=6,8] -> f32[2*s0=12,8]",
        "all_gather tp  f32[s0=7,8] -> f32[2*s0=14,8]",
    ]


def test_dynamic_shapes_forward_and_backward():
    def build(mesh):
        return parallel_mlp(mesh), (torch.randn(5, 8).requires_grad_(),)

    calls = trace(build, compile_options={"dynamic": True}).collectives()
    assert [(c.inputs[0].shape[0], c.inputs[0].sizes) for c in calls] == [("s0", (5, 8))] * 2


def test_outputs_that_alias_or_mutate_inputs():
    def build(mesh):
        @torch.compile
        def region(x, y):
            x.add_(funcol.all_reduce(y, "sum", mesh))
            z = y * 2
            return x[1:], z[2:], z.t()

        def step(x, y):
            for part in region(x, y):
                dist.all_reduce(part.contiguous())

        return step, (torch.ones(4, 3), torch.ones(4, 3))

    shapes = [call.inputs[0].shape for call in trace(build, compile="manual").collectives()]
    assert shapes == [(4, 3), (3, 3), (2, 3), (3, 4)]


def test_the_eager_backend_is_not_put_through_aot():
    def build(mesh):
        gather = torch.compile(lambda x: x.full_tensor() + 1, backend="eager")
        return gather, (put(torch.ones(4), mesh, Shard(0)),)

    result = trace(build, compile="manual")
    assert [graph.kind for graph in result.graphs] == ["dynamo"]
    assert "full_tensor" in line_of(result.collectives()[0].source)


def branching(mesh):
    def step(x):
        def reduce(x):
            return funcol.wait_tensor(funcol.all_reduce(x, "sum", mesh)) + 1

        return torch.cond(x.sum() > 0, reduce, lambda x: x - 1, (x,))

    return step, (nn.Parameter(torch.ones(3)).detach(),)


def test_a_subgraph_counts_when_it_runs():
    result = trace(branching, tensors="real")
    assert schedule(result) == ["forward all_reduce tp"] and not result.findings
    assert "= subgraph" in result.graphs[1].text and "all_reduce" in result.graphs[1].text


def test_a_branch_that_blank_tensors_cannot_decide_is_an_error():
    (finding,) = trace(branching).errors
    assert finding.code == "unknown-collective" and 'tensors="real"' in finding.message


def test_a_nested_region_counts_each_time():
    def build(mesh):
        @torch.compiler.nested_compile_region
        def block(x):
            return funcol.wait_tensor(funcol.all_reduce(x.sin(), "sum", mesh)).cos()

        return (lambda x: block(block(block(x)))), (torch.ones(3),)

    result = trace(build)
    assert schedule(result) == ["forward all_reduce tp"] * 3 and not result.findings


@pytest.mark.parametrize("mode", ["whole", "manual"])
def test_a_collective_inside_a_custom_op(mode):
    def build(mesh):
        @torch.library.custom_op("tests::summed", mutates_args=())
        def summed(x: torch.Tensor) -> torch.Tensor:
            y = x.clone()
            dist.all_reduce(y)
            return y

        summed.register_fake(torch.empty_like)
        return (lambda x: summed(x) + 1), (torch.ones(3),)

    assert lines(trace(build, compile=mode)) == ["all_reduce(sum) tp  f32[3] -> f32[3]"]


def test_an_unknown_communication_op_is_an_error():
    def build(mesh):
        library = torch.library.Library("vendor", "DEF")
        library.define("mix(Tensor x, str group_name) -> Tensor")
        library.impl("mix", lambda x, name: x.clone(), "CompositeExplicitAutograd")
        return (lambda x, _=library: torch.ops.vendor.mix(x, "0")), (torch.ones(3),)

    (finding,) = trace(build).errors
    assert finding.code == "unknown-collective" and "vendor.mix" in finding.message


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_no_weights_are_allocated(device):
    def build(mesh):
        with torch.device(device):
            model = copy.deepcopy(nn.Linear(1 << 20, 1 << 20)).to(torch.bfloat16)
            x = torch.ones(1, 1 << 20, dtype=torch.bfloat16) * torch.tensor([2])
        return (lambda x: funcol.all_reduce(model(x), "sum", mesh)), (x,)

    assert lines(trace(build))[0] == "all_reduce(sum) tp  bf16[1,1048576] -> bf16[1,1048576]"


def test_meshes_can_be_made_sliced_and_flattened_on_fake_tensors():
    def build(mesh):
        own = DeviceMesh("cpu", torch.arange(4).reshape(2, 2), mesh_dim_names=("a", "b"))
        flat = mesh["dp", "tp"]._flatten()
        xs = [put(torch.ones(4), each, Shard(0)) for each in (own["a"], flat)]
        return (lambda: [x.redistribute(placements=[Replicate()]) for x in xs]), ()

    result = trace(build, {"dp": 2, "tp": 2}, ranks=[3])
    assert schedule(result) == ["forward all_gather dp", "forward all_gather dp+tp"]


def test_a_reduced_value_is_not_made_up():
    def build(mesh):
        def step():
            count = torch.tensor([3])
            dist.all_reduce(count)
            dist.all_reduce(torch.ones(6 if count.item() == 6 else 1))

        return step, ()

    result = meshtrace.trace(meshtrace.program({"tp": 2}, compile="manual")(build))
    assert not result.errors and result.collectives()[1].inputs[0].shape == (6,)


def test_the_backward_starts_from_an_ordinary_object_too():
    def build(mesh):
        model = parallel_mlp(mesh)
        return (lambda x: SimpleNamespace(loss=model(x))), (torch.ones(4, 8).requires_grad_(),)

    assert schedule(trace(build, compile="manual"))[-1] == "backward all_reduce tp"
