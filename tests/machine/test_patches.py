"""Each patch of a job's is still needed: without it, a script that uses what it mends fails."""

import pytest

import meshtrace
from tests.machine.test_gpu_code import CUDA_BUILD, FLEX, RING, SYNC_NORM, TRITON
from tests.tracing.fence.test_files import SHARDED

LOOP = "\nlist(losses())"
CASES = {
    "deliver-values": "x = torch.tensor([1])\ndist.all_reduce(x, async_op=True).wait()\n"
    "assert __import__('ctypes').string_at(x.data_ptr(), 1)[0] == 2" + LOOP,
    "fake-weights": "assert (nn.Parameter(torch.zeros(2)) + 5).tolist() == [1, 1]" + LOOP,
    "read-stand-ins": "[loss.numpy() for loss in losses()]",
    "cuda-build": CUDA_BUILD,
    "slow-encoder": "net = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, batch_first=True), 1)\n"
    "torch.no_grad()(net.eval())(torch.ones(1, 2, 4), None, torch.tensor([[False, True]]))" + LOOP,
    "assign-data": "x = torch.ones(2, 2)\nx.data = nn.Linear(2, 2).weight\nx.tolist()" + LOOP,
    "save-fakes": "torch.save(nn.Linear(2, 2).weight, 'w')\ntorch.load('w') @ torch.ones(2)" + LOOP,
    "cuda-devices": "torch.tensor([1], device='cuda').pin_memory()" + LOOP,
    "cuda-runtime": LOOP,
    "flex-backward": FLEX.format(attend="flex_attention"),
    "fused-attention": RING,
    "sync-batch-norm": SYNC_NORM,
    "triton": TRITON,
}


def schedule(traced, *arguments):
    """None if it fails."""
    try:
        trace = traced(*arguments, steps=1)
    except meshtrace.UsageError as error:
        assert "only with CUDA" in str(error)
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


def test_a_gpu_seed_of_its_own_is_a_false_alarm_without(traced, monkeypatch):
    """The CPU's generator stands in for the GPU's, whose seed is the same on all ranks here."""
    text = """
        model = nn.Linear(4, 4).cuda()
        torch.manual_seed(rank)
        torch.cuda.manual_seed(0)
        list(losses(model))
    """
    assert not traced(text).findings
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "gpu-seeds")
    assert traced(text).errors


def test_each_stage_of_one_pipeline_is_traced_and_not_without(traced, monkeypatch):
    text = """
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        mesh = init_device_mesh("cuda", (3, 8), mesh_dim_names=("pp", "dp"))
        model, index = nn.Linear(4, 4), mesh.get_local_rank("pp")
        stage = PipelineStage(model, index, 3, torch.device("cuda"), group=mesh.get_group("pp"))
        ScheduleGPipe(stage, 3, F.mse_loss).step(*[torch.ones(3, 4)] * (index == 0), target=torch.ones(3, 4))
        torch.optim.SGD(model.parameters()).step()
    """
    assert traced(text, "--nnodes 3 --nproc-per-node 8").traced_ranks == (0, 7, 8, 16, 23)
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "pipeline-peers")
    assert len(traced(text, "--nnodes 3 --nproc-per-node 8").traced_ranks) > 5
