"""Each patch of a job's is still needed: without it, a script that uses what it mends fails."""

import pytest
import torch

import meshtrace
from meshtrace.errors import SimulationFailed
from tests.machine.test_gpu_code import TRITON
from tests.tracing.fence.test_files import SHARDED

LOOP = "\nlist(losses())"
CASES = {
    "deliver-values": "x = torch.tensor([1]).cuda()\ndist.all_reduce(x, async_op=True).wait()\n"
    "assert __import__('ctypes').string_at(x.data_ptr(), 1)[0] == 2" + LOOP,
    "read-stand-ins": "assert nn.Linear(1, 1 << 15).bias.tolist()[0] == 1" + LOOP,
    "slow-encoder": "net = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, batch_first=True), 1)\n"
    "torch.no_grad()(net.eval())(torch.ones(1, 2, 4), None, torch.tensor([[False, True]]))" + LOOP,
    "save-blanks": "torch.save(torch.ones(1 << 21), 'w')\nassert os.path.getsize('w') < 1e4" + LOOP,
    "storages": "torch.ones(1).cuda().untyped_storage().resize_(8)" + LOOP,
    "backend-calls": "for _ in losses(): dist.group.WORLD._get_backend(torch.device('cuda')).barrier()",
    "cuda-bindings": LOOP,
    "backward-thread": LOOP,
    "triton": TRITON,
}


def schedule(traced, *arguments):
    """None if it fails."""
    try:
        trace = traced(*arguments, steps=1)
    except SimulationFailed:
        return None
    return None if trace.errors else [call.kind for call in trace.collectives()]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_stock_torch_falls_short_without(name, traced, monkeypatch):
    assert (right := schedule(traced, CASES[name]))
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", name)
    assert schedule(traced, CASES[name]) != right


@pytest.mark.sweep
def test_a_checkpoint_of_some_ranks_is_refused_without(traced, monkeypatch):
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "partial-checkpoints")
    assert not schedule(traced, SHARDED, "--nnodes 2 --nproc-per-node 8")


def test_flex_attention_on_the_cpu_has_a_backward_only_with_its_patch(monkeypatch):
    @meshtrace.program({"tp": 1}, compile="manual")
    def program(mesh):
        from torch.nn.attention.flex_attention import flex_attention

        return flex_attention, (torch.ones(1, 1, 128, 16, requires_grad=True),) * 3

    assert not meshtrace.trace(program).errors
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "flex-backward")
    assert meshtrace.trace(program).errors


@pytest.mark.extra
def test_each_stage_of_one_pipeline_is_traced_and_not_without(traced, monkeypatch):
    text = """
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        mesh = init_device_mesh("cuda", (3, 8), mesh_dim_names=("pp", "dp"))
        model, index = nn.Linear(4, 4).cuda(), mesh.get_local_rank("pp")
        stage = PipelineStage(model, index, 3, torch.device("cuda"), group=mesh.get_group("pp"))
        ScheduleGPipe(stage, 3, F.mse_loss).step(*[torch.ones(3, 4).cuda()] * (index == 0), target=torch.ones(3, 4).cuda())
        torch.optim.SGD(model.parameters()).step()
    """
    assert traced(text, "--nnodes 3 --nproc-per-node 8").traced_ranks == (0, 7, 8, 16, 23)
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "pipeline-peers")
    assert len(traced(text, "--nnodes 3 --nproc-per-node 8").traced_ranks) > 5


def _branch_on(test):
    return f"""
        import datetime, random, time
        start, end = time.time(), datetime.datetime.now() + datetime.timedelta(days=1)
        for _ in losses():
            if {test}: dist.barrier()
    """


RACE = """
    import threading
    side = dist.new_group(backend="gloo")
    for _ in losses():
        (helper := threading.Thread(target=dist.barrier, args=[side])).start()
        torch.no_grad()(nn.Linear(4, 4))(torch.ones(4))  # An evaluation starts the next step.
        helper.join()
        dist.barrier(side)
"""
COMPILED = "torch.compile(lambda x: x + (rank == 3), backend='eager')(torch.ones(1))" + LOOP


@pytest.mark.parametrize(
    ("name", "text", "ranks"),
    [
        ("clocks", _branch_on("time.time() > start + 9e3"), 2),
        ("dates", _branch_on("datetime.datetime.now() > end"), 2),
        ("random-functions", _branch_on("random.random() < 1e-3"), 2),
        ("random-methods", _branch_on("random.Random(rank).random() < 1e-3"), 2),
        ("thread-waits", RACE, 2),
        ("compiled-lines", COMPILED, 8),
    ],
)
@pytest.mark.sweep
def test_the_verdict_or_the_ranks_change_without(name, text, ranks, traced, monkeypatch):
    def outcome():
        trace = traced(text, f"--nproc-per-node {ranks}")
        return bool(trace.errors), trace.traced_ranks

    right = outcome()
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", name)
    assert outcome() != right
