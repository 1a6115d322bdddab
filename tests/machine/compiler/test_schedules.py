"""The schedule after Inductor's passes and its scheduler."""

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch.distributed.tensor import Partial, Shard
from torch.utils.checkpoint import checkpoint

import meshtrace
from tests.builders import codes, line_of
from tests.machine.compiler import programs
from tests.machine.compiler.programs import BUCKETS, put, ramp


def traced(program, ranks=(0,), **options):
    return meshtrace.trace(program.with_options(backend="inductor", **options), list(ranks))


def sizes(trace, rank=0):
    calls = trace.collectives(rank=rank)
    return [(call.phase[0], call.kind, sum(t.numel for t in call.inputs)) for call in calls]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gather_of_a_clone", [("f", "all_gather", 2)]),
        ("inference_keeps_every_gather", [("f", "all_gather", n) for n in (3, 2, 2)]),
        ("bucketed_weights", [("f", "all_gather", 22), ("b", "reduce_scatter", 44)]),
    ],
)
def test_the_measured_schedules(name, expected):
    trace = traced(getattr(programs, name))
    assert (sizes(trace), trace.backend) == (expected, "inductor")


def test_a_merge_on_one_rank_is_a_mismatch_that_aot_eager_lacks():
    assert codes(traced(programs.padding_on_one_rank, (0, 1))) == ["rank-mismatch"]
    assert not meshtrace.trace(programs.padding_on_one_rank).findings


class Layer(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.weight = nn.Parameter(put(torch.randn(4, 4), mesh, Shard(0)))

    def forward(self, x):
        return (x @ self.weight.full_tensor(grad_placements=[Partial()])).tanh()


@meshtrace.program({"dp": 2}, compile_options={"options": BUCKETS})
def layers(mesh):
    return nn.Sequential(nn.Sequential(Layer(mesh), Layer(mesh))), (torch.randn(3, 4),)


@pytest.mark.parametrize("options", [{}, {"tensors": "real"}, {"dynamic": True}])
def test_a_bucket_keeps_the_lines_modules_and_causes_of_its_members(options):
    if "dynamic" in options:
        options = {"compile_options": options | {"options": BUCKETS}}
    trace = traced(layers, **options)
    gather, scatter = trace.collectives()
    assert (gather.module, scatter.module, trace.findings) == ("0", "0", ())
    assert [each.module for each in (*gather.members, *scatter.members)] == [
        "0.0",
        "0.1",
        "0.1",
        "0.0",
    ]
    assert [each.cause.kind for each in (gather.members[0], scatter.members[0])] == [
        "explicit",
        "gradient",
    ]
    assert all("full_tensor" in line_of(each.source) for each in (scatter, *gather.members))
    assert {graph.kind for graph in trace.graphs} == {"dynamo", "aot_forward", "aot_backward"}


def test_on_real_ranks_the_reordered_graph_computes_the_same(capfd):
    def build(mesh):
        model, (x,) = layers(mesh)
        model(x).sum().backward()
        expected = [each.grad.to_local().clone() for each in model.parameters()]
        model.zero_grad()

        def step(x):
            torch.compile(model, options=BUCKETS)(x).sum().backward()
            torch.testing.assert_close(
                [each.grad.to_local() for each in model.parameters()], expected
            )

        return step, (x,)

    program = layers.with_options(build=build, compile="manual", backend="inductor")
    trace = meshtrace.trace(program, real=True)
    assert not trace.findings and len(trace.collectives()) == 2


def test_a_member_of_a_bucket_can_be_an_implicit_redistribution():
    def build(mesh):
        pair = [put(ramp(4), mesh, Shard(0)) for _ in range(2)]
        return (lambda x, y: (x.softmax(0), y.full_tensor())), pair

    trace = traced(layers.with_options(build=build))
    assert len(trace.collectives()) == 1 and codes(trace) == ["implicit-redistribute"]


@pytest.mark.parametrize("inside", ["graph", "checkpoint", "subgraph"])
def test_waits_are_where_the_scheduler_put_them(inside):
    def build(mesh):
        name, ops = mesh.get_group().group_name, torch.ops._c10d_functional

        def first(x, y):
            x, y = ops.all_reduce(x * 2, "sum", name), ops.all_reduce(y * 3, "sum", name)
            return ops.wait_tensor(x) + ops.wait_tensor(y)

        wrapped = {
            "graph": first,
            "checkpoint": lambda *args: checkpoint(first, *args, use_reentrant=False),
            "subgraph": torch.compiler.nested_compile_region(first),
        }[inside]
        return (lambda x, y: wrapped(x, y) * 2), (ramp(4), ramp(4))

    def hurried(nodes):
        from torch._inductor.utils import is_collective, is_wait

        if not (wait := next((each for each in nodes if is_wait(each.node)), None)):
            return nodes
        rest = [each for each in nodes if each is not wait]
        at = next(n for n, each in enumerate(rest, 1) if is_collective(each.node))
        return [*rest[:at], wait, *rest[at:]]

    def waits(*passes):
        options = {
            "reorder_for_peak_memory": False,
            "reorder_for_locality": False,
            "reorder_for_compute_comm_overlap": True,
            "reorder_for_compute_comm_overlap_passes": list(passes),
        }
        if hasattr(config.aten_distributed_optimizations, "enable_simple_overlap"):
            options["aten_distributed_optimizations.enable_simple_overlap"] = False
        trace = traced(layers.with_options(build=build), compile_options={"options": options})
        assert not trace.findings
        return [call.wait for call in trace.collectives()]

    assert (waits(), waits(hurried)) == ([1, 0], [0, 0])


def test_a_backward_is_compiled_under_the_options_of_its_own_time():
    def build(mesh):
        model, args = layers(mesh)

        def step(x):
            with config.patch(BUCKETS):
                return torch.compile(model)(x)

        return step, args

    trace = traced(layers.with_options(build=build), compile="manual")
    assert sizes(trace) == [("f", "all_gather", 16), *[("b", "reduce_scatter", 16)] * 2]


def test_each_pass_that_cannot_run_is_named():
    options = {
        "_micro_pipeline_tp": True,
        "aten_distributed_optimizations.enable_overlap_scheduling": True,
        "reorder_for_compute_comm_overlap": True,
        "reorder_for_compute_comm_overlap_passes": ["sink_waits", "sink_waits_iterative"],
    }
    trace = traced(layers, compile_options={"options": options})
    assert codes(trace) == ["unseen-pass"] and len(trace.collectives()) == 4
    assert [each.message.partition(" (")[0] for each in trace.findings] == [
        "async tensor parallelism",
        "overlap scheduling",
        "sink_waits_iterative",
    ]
    assert not traced(layers, compile_options={"mode": "max-autotune"}).findings


def test_no_compiler_is_needed_except_without_the_patch(monkeypatch):
    options = {"options": {"cpp.cxx": ("/no/compiler",)}}
    assert not traced(layers, compile_options=options).findings
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "inductor-schedule")
    assert "C++ compiler" in traced(layers, compile_options=options).errors[0].message
