"""The examples of real training stacks, against real gloo ranks. `make check` has their goldens."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor._collective_utils import MeshTopoInfo

import meshtrace
from examples import basics, training
from examples.basics import put
from meshtrace._torch.version import check_version
from tests import faults
from tests.builders import ROOT, codes, schedule


@pytest.mark.long
@pytest.mark.parametrize(
    "file",
    [
        pytest.param("training.py", marks=pytest.mark.extra),
        pytest.param("hugging_face.py", marks=pytest.mark.stacks),
        "remedies.py",
        "exported.py",
    ],
)
def test_values_are_right_and_the_real_schedule_is_the_golden(cli, file):
    verified = cli("verify", ROOT / "examples" / file, "--format", "json")
    assert verified.code == 0, verified.out
    for line in verified.out.splitlines():
        with open("real.json", "w") as saved:
            saved.write(line)
        result = cli("check", "real.json", "--golden-dir", ROOT / "golden_graphs")
        assert result.code == 0, result.out


def test_the_remedies_remove_their_collectives():
    for name in ("custom_op", "reshape"):
        before, after = (
            (ROOT / f"golden_graphs/remedies/{name}_{when}.golden").read_text()
            for when in ("before", "after")
        )
        assert "all_gather" in before and "no collectives" in after


def test_flatten_then_split_is_right_once_installed():
    def build(mesh):
        meshtrace.sharding.install()
        return faults.flatten_then_split(mesh)

    assert not meshtrace.verify(faults.flatten_then_split.with_options(build=build)).errors


def test_cuda_runs_an_all_to_all_and_the_cpu_says_that_it_does_not():
    on_gpus = meshtrace.trace(training.sequence_to_heads, [0])
    assert schedule(on_gpus)[0] == "forward all_to_all tp" and not on_gpus.findings
    on_cpus = meshtrace.trace(training.sequence_to_heads.with_options(device="cpu"), [0])
    assert schedule(on_cpus)[0] == "forward all_gather tp" and codes(on_cpus) == ["cpu-fallback"]


def attention(mesh):
    x = put(torch.ones(2, 4, 8, 8), mesh, Shard(1), grad=True)
    return (lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x)), (x,)


def named_device(mesh):
    own = init_device_mesh("cuda", (2,))
    x = (
        torch.ones(2, device="cuda")
        + torch.tensor([1.0, 2.0], device="cuda")
        + torch.ones(2).cuda()
    )
    layer = torch.nn.Linear(2, 2).to("cuda")
    return (lambda x: layer(x) * (own.device_type == "cuda" or 1 / 0)), (
        put(x, own, Replicate()).to_local(),
    )


def hosts(mesh):
    assert MeshTopoInfo.build_from_mesh(mesh).mesh_dim_latency[0] < 1
    return (lambda: None), ()


@pytest.mark.parametrize("build", [attention, named_device, hosts])
def test_a_program_on_gpus_needs_no_collective_for(build):
    program = meshtrace.program({"tp": 2}, device="cuda", tensors="real")(build)
    trace = meshtrace.trace(program, [0])
    assert not trace.findings and not trace.collectives(), str(trace)


def test_a_program_with_values_and_peers_has_the_schedule_of_gloo():
    @meshtrace.program({"pp": 2}, compile="manual", backward=False)
    def program(mesh):
        x, rank = torch.randn(4, 2), mesh.get_rank()
        stage = training.PipelineStage(torch.nn.Linear(2, 2), rank, 2, x.device)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))

        def step():
            with torch.no_grad():
                training.ScheduleGPipe(stage, n_microbatches=2).step(*[x] * (rank == 0))
            (loss := model(x).sum()).backward()
            torch.distributed.all_gather_object([None, None], loss.item())

        return step, ()

    fake, real = meshtrace.trace(program), meshtrace.trace(program, real=True)
    assert not fake.findings and [schedule(fake, n) for n in (0, 1)] == [
        schedule(real, n) for n in (0, 1)
    ]


def test_a_graph_break_after_a_row_parallel_embedding():
    @meshtrace.program({"tp": 2})
    def program(mesh):
        plan = basics.RowwiseParallel(input_layouts=Replicate())
        embedding = basics.parallelize_module(torch.nn.Embedding(8, 4), mesh, plan)

        def step(tokens):
            hidden = embedding(tokens)
            torch._dynamo.graph_break()
            return hidden * 2

        return step, (torch.tensor([1, 2]),)

    trace = meshtrace.trace(program, [0])
    assert codes(trace) == ["graph-break"] and schedule(trace) == ["forward all_reduce tp"]


def test_other_torch_versions():
    with pytest.raises(meshtrace.MeshtraceError, match=r"2\.9\.1 is too old.*2\.13 to 2\.16"):
        check_version("2.9.1")
    assert check_version("2.16.0+cu130") is None and "newer" in check_version("2.17.0.dev1")


def test_a_warm_up_step_keeps_the_vote_out_of_a_pipelines_schedule():
    def build(mesh):
        step, args = training.pipeline(mesh)
        step(*args)
        return step, args

    trace = meshtrace.trace(training.pipeline.with_options(build=build), [0])
    assert (
        not trace.findings and [c.kind for c in trace.collectives()] == ["send"] * 2 + ["recv"] * 2
    )


def test_fsdp_can_offload_to_pinned_memory():
    @meshtrace.program({"dp": 2}, compile="manual", device="cuda")
    def program(mesh):
        model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh, offload_policy=CPUOffloadPolicy())
        return model, (torch.ones(4),)

    trace = meshtrace.trace(program, [0])
    assert not trace.errors, str(trace)
    assert schedule(trace) == ["forward all_gather dp", "backward reduce_scatter dp"]
