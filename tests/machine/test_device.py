"""The simulated GPU, as a script finds it. test_h100.py holds it against a real one."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import meshtrace
from meshtrace.machine.gpu.building import device_library
from tests.builders import codes
from tests.real_runs import job_of

FACTS = """
    names moves_copy threads dynamo without_modes generators streams runtime storages refusals
    allowed_mixtures autocast attention_choice sparse_gradients collectives optimizers
    old_habits channels_last higher_derivatives custom_ops
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", FACTS)
@pytest.mark.every(5)
def test_without_values(name):
    trace = meshtrace.trace(job_of(2, "on_a_gpu.py", name, steps=9))
    assert not trace.errors, str(trace)


@pytest.mark.parametrize("names", [FACTS, ["values", "graph_values"]], ids=["facts", "values"])
@pytest.mark.extra
def test_on_gloo(names):
    trace = meshtrace.trace(job_of(2, "on_a_gpu.py", "--real", *names, steps=99), real=True)
    assert not trace.errors, str(trace)


def test_mixed_devices_are_refused_at_the_users_line(traced):
    (error,) = traced("for loss in losses():\n    loss + torch.ones(2)").errors
    assert (error.code, error.source) == ("rank-failed", "train.py:22")
    assert "cuda:0 and cpu! (`other` of add is on cpu)" in error.message


@pytest.mark.parametrize(
    ("text", "real", "lack"),
    [
        ("torch.cuda.tunable.is_enabled()", False, "torch._C._cuda_tunableop_is_enabled"),
        (
            "torch._masked_scale(*[torch.ones(1).cuda()] * 2, 1)",
            True,
            "the values of .*_masked_scale",
        ),
    ],
)
def test_what_is_not_simulated_is_no_finding_about_the_job(script, text, real, lack):
    with pytest.raises(meshtrace.UsageError, match=f"at .*train.py:21: it needs {lack}"):
        meshtrace.trace(job_of(2, script(text)), real=real)


def test_a_script_that_wants_a_gpu_on_the_cpu_is_told_so(traced):
    (error,) = traced("", device="cpu").errors
    assert "The job has no GPUs under --device cpu" in error.message


def test_a_saved_program_holds_no_blank_buffer(tmp_path):
    @meshtrace.program({"tp": 2}, compile="manual", device="cuda")
    def program(mesh):
        layer = nn.Linear(1 << 11, 1 << 11)
        layer.register_buffer("table", layer.weight.detach() * 2, persistent=False)
        layer.forward = lambda x: x @ layer.table
        meshtrace.save(meshtrace.export(layer, (torch.ones(1 << 11),)), tmp_path / "a.mtp", mesh)
        with pytest.raises(meshtrace.UsageError, match="table"):
            meshtrace.load(tmp_path / "a.mtp", mesh, layer.state_dict())
        return abs, (1,)

    trace = meshtrace.trace(program, [0])
    assert not trace.errors, str(trace)


def test_a_group_with_gloo_beside_nccl_takes_a_tensor_on_the_cpu(traced):
    trace = traced("""
        both = dist.new_group(backend="cpu:gloo,cuda:nccl")
        for loss in losses():
            dist.all_reduce(loss.cpu(), group=both), dist.all_reduce(loss, group=both)
    """)
    assert not trace.findings
    assert [call.backend[:4] for call in trace.collectives(phase="update")] == ["gloo", "nccl"]


BINDS_BY_LOCAL_RANK = torch.__version__ >= "2.15"
ALONE = """
import os, torch, torch.distributed as dist
local = int(os.environ["LOCAL_RANK"])
{choice}
dist.init_process_group("{backend}")
dist.barrier()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda())
model(torch.ones(2).cuda()).sum().backward()
torch.optim.SGD(model.parameters()).step()
"""


@pytest.mark.parametrize(
    ("choice", "backend", "found"),
    [
        ("", "nccl", ["invalid-call"]),
        ("torch.cuda.set_device(local % 4)", "nccl", ["invalid-call"]),
        ("torch.cuda.set_device(7 - local)", "nccl", ["invalid-call"] * BINDS_BY_LOCAL_RANK),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = str(local)", "nccl", []),
        (
            "torch.cuda.init(); os.environ['CUDA_VISIBLE_DEVICES'] = str(local)",
            "nccl",
            ["invalid-call"],
        ),
        ("dist.init_device_mesh('cuda', (16,)); dist.destroy_process_group()", "nccl", []),
        ("torch.cuda.set_device(dist.get_node_local_rank() + 1)", "nccl", ["rank-failed"]),
        ("", "gloo", []),
    ],
)
@pytest.mark.every(3)
def test_two_ranks_on_one_gpu(script, choice, backend, found):
    path = script(ALONE.format(choice=choice, backend=backend), header="")
    job = meshtrace.job(["torchrun", "--nnodes=2", "--nproc-per-node=8", path])
    errors = [each.code for each in meshtrace.trace(job).errors]
    assert errors[: 1 if BINDS_BY_LOCAL_RANK else None] == found


@pytest.mark.parametrize(
    ("hardware", "name", "capability", "multiprocessors", "kernel"),
    [("a100-sxm", "A100", (8, 0), 108, "FLASH"), ("b200", "B200", (10, 0), 148, "CUDNN")],
)
def test_the_script_is_told_of_the_chosen_hardware(
    script, hardware, name, capability, multiprocessors, kernel
):
    path = script(f"""
        gpu, q = torch.cuda.get_device_properties(), torch.ones(1, 1, 8, 8).cuda().half()
        assert {name!r} in gpu.name and gpu.multi_processor_count == {multiprocessors}
        assert torch.cuda.get_device_capability() == {capability} and torch.cuda.device_count() == 3
        assert torch._fused_sdp_choice(q, q, q) == nn.attention.SDPBackend.{kernel}_ATTENTION.value
        list(losses())
    """)
    trace = meshtrace.estimate(job_of(3, path), hardware)
    assert not trace.errors, str(trace)


def test_an_import_that_counts_the_gpus_gets_the_launchs_number(script, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "counting.py").write_text("import torch\nGPUS = torch.cuda.device_count()\n")
    path = script("assert counting.GPUS == 2\nlist(losses())")
    path.write_text(f"import counting\n{path.read_text()}")
    assert not meshtrace.trace(job_of(2, path, env={"PYTHONPATH": str(packages)})).errors


RESNET = """
    def unit(a, b, size, stride=1):
        return [nn.Conv2d(a, b, size, stride, size // 2, bias=False), nn.BatchNorm2d(b)]
    class Bottleneck(nn.Module):
        def __init__(self, a, b, stride):
            super().__init__()
            self.main = nn.Sequential(*unit(a, b, 1), *unit(b, b, 3, stride), *unit(b, 4 * b, 1))
            self.side = nn.Sequential(*unit(a, 4 * b, 1, stride) if a != 4 * b else [])
        def forward(self, x):
            return (self.main(x) + self.side(x)).relu()
    layers, width = [*unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for inner, count in zip((64, 128, 256, 512), (3, 4, 6, 3)):
        for n in range(count):
            layers.append(Bottleneck(width, inner, 2 if n == 0 and inner > 64 else 1))
            width = 4 * inner
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))
    list(losses(DDP(net.cuda()), batch=lambda: torch.randn(32, 3, 224, 224).cuda()))
"""


@pytest.mark.extra
def test_ddp_sends_what_it_sent_for_resnet_50_on_two_a100s(traced):
    """The sizes are those of the profile that comes with Holistic Trace Analysis."""
    calls = traced(RESNET).collectives()
    assert [(call.kind, call.inputs[0].numel) for call in calls] == [
        *(("broadcast", size) for size in (53120, 53)),
        *(("all_reduce", size) for size in (2049000, 7875584, 6563840, 6637568, 2431040)),
    ]


def test_terabytes_on_the_host_and_on_the_gpu_take_no_memory(traced):
    assert not traced("""
        import copy, resource
        model = nn.Sequential(*(nn.Linear(1 << 18, 1 << 18) for _ in range(4)))
        model.register_buffer("table", torch.zeros(1 << 28))
        spare, model = copy.deepcopy(model), fully_shard(model.cuda())
        for loss in losses(model, batch=lambda: torch.randn(1 << 12, 1 << 18).cuda()):
            print(loss.item())  # That forks.
            assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1 << 20
    """).errors


def test_the_gradient_of_a_vast_sum_is_not_added_up(traced):
    assert not traced("""
        model = DDP(nn.Linear(16, 1 << 20).cuda())
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.randn(1 << 24, 16).cuda() + rank).sum().backward()
            optimizer.step()
        assert torch.ones(1).expand(1 << 22).sum().item() == 1 << 22
    """).errors


RING = """
    from torch.distributed.tensor.experimental import context_parallel
    mesh = init_device_mesh("cuda", (world,))
    whole = [torch.randn(1, 2, 128, 8, device="cuda") for _ in "qkv"]
    parts, places = [each.clone() for each in whole], torch.arange(128).cuda()
    out = F.scaled_dot_product_attention(*(each.requires_grad_() for each in whole), is_causal=True)
    out.square().sum().backward()
    given = [*parts, places]
    with context_parallel(mesh, buffers=given, buffer_seq_dims=[2, 2, 2, 0], no_restore_buffers=set(given)):
        own = F.scaled_dot_product_attention(*(each.requires_grad_() for each in parts), is_causal=True)
        own.square().sum().backward()
    for ours, theirs in zip([own, *(p.grad for p in parts)], [out, *(w.grad for w in whole)]):
        torch.testing.assert_close(ours, theirs[:, :, places], atol=1e-4, rtol=1e-4)
    list(losses(steps=1))
"""


def test_context_parallelism_computes_the_whole_sequences_values_on_gloo(script):
    trace = meshtrace.trace(job_of(2, script(RING), steps=9), real=True)
    assert not trace.errors, str(trace)


@pytest.mark.parametrize(("placement", "is_alike"), [("Replicate()", True), ("Shard(0)", False)])
def test_dtensor_draws_alike_for_replicas_and_apart_for_shards(script, placement, is_alike):
    path = script(f"""
        from torch.distributed.tensor import Replicate, Shard, rand
        mesh = init_device_mesh("cuda", (world,))
        own = rand(8, device_mesh=mesh, placements=[{placement}]).to_local()
        dist.all_gather(both := [torch.empty_like(own) for _ in range(world)], own)
        assert torch.equal(*both) == {is_alike}
        list(losses())
    """)
    assert not meshtrace.trace(job_of(2, path), real=True).errors


def test_a_program_has_the_gpu_as_its_default_device():
    @meshtrace.program({"dp": 12}, device="cuda", compile="manual")
    def program(mesh):
        own = torch.device("cuda", torch.cuda.current_device())
        model = nn.Linear(2, 2, device="meta")
        assert mesh.device_type == "cuda" and torch.ones(1).device == model.weight.device == own
        return nn.parallel.DistributedDataParallel(model), (torch.ones(2),)

    assert codes(meshtrace.trace(program)) == []


def test_ranks_on_different_gpus_share_their_graphs():
    @meshtrace.program({"dp": 2}, device="cuda")
    def program(mesh):
        return (lambda x: x + torch.ones(2, device=x.device)), (torch.ones(2, requires_grad=True),)

    graphs = meshtrace.trace(program).graphs
    assert {each.ranks for each in graphs} == {(0, 1)} and "type='cuda'" in graphs[1].text


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/meshtrace"


def test_without_a_compiler_only_the_cpu_is_traced(cli, write, empty_cache, monkeypatch):
    write(
        "model.py",
        '@meshtrace.program({"tp": 2}, compile="manual")\ndef step(mesh): return abs, (1,)',
    )
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cli("trace", "model.py").code == 0
    refused = cli("trace", "model.py", "--device", "cuda")
    assert refused.code == 2 and "CXX names no-such-compiler" in refused.err
    assert "apt install g++" in refused.err and "--device cpu" in refused.err


def test_a_compiler_that_fails_is_quoted_and_leaves_nothing_to_load(empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "sh -c 'echo too old >&2; exit 1'")
    with pytest.raises(meshtrace.MeshtraceError, match=r"(?s)knows C\+\+20.*too old"):
        device_library(print)
    assert not list(empty_cache.glob("*.so"))


def test_processes_that_start_together_compile_once(empty_cache, tmp_path):
    compiler = (
        f"sh -c 'echo >> {tmp_path}/runs; sleep 1; until [ $1 = -o ]; do shift; done; touch $2' c++"
    )
    code = "from meshtrace.machine.gpu.building import device_library; device_library(print)"
    both = [
        subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"CXX": compiler})
        for _ in range(2)
    ]
    assert [each.wait() for each in both] == [0, 0]
    assert (tmp_path / "runs").read_text() == "\n" and len(list(empty_cache.glob("*.so"))) == 1
