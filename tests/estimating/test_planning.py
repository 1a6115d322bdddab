"""Throughput, MFU and ``--vary``, against arithmetic."""

import pytest
from pytest import approx

from meshtrace.errors import UsageError
from meshtrace.estimating.varying import parse_choices

MODEL = """
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    from torch.utils.checkpoint import checkpoint
    batch, tp = int(sys.argv[1]), int(sys.argv[2])
    assert tp < 8, "there are too few heads"
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = nn.Embedding(999, 4096), nn.Embedding(512, 4096)
            self.mlp = nn.Sequential(nn.Linear(4096, 16384, False), nn.ReLU(), nn.Linear(16384, 4096, False), nn.ReLU())
        def forward(self, tokens):
            x = self.tokens(tokens) + self.places(torch.arange(512).cuda())
            return checkpoint(self.mlp, x, use_reentrant=False) if "again" in sys.argv else self.mlp(x)
    mesh = init_device_mesh("cuda", (world // tp, tp), mesh_dim_names=("dp", "tp"))
    model = Model().to("cuda", torch.bfloat16)
    if tp > 1:
        parallelize_module(model.mlp, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    if "compiled" in sys.argv:
        model.compile()
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    for _ in range(3):
        for _ in range(2):
            model(torch.full((batch, 512), mesh.get_local_rank("dp")).cuda()).sum().backward()
        optimizer.step()
"""
LAUNCH = ("--", "torchrun", "--nproc-per-node", 8, "train.py")


def estimate(cli, *flags):
    return cli("estimate", "--hardware", "h100-sxm", "--ranks", 0, *flags)


@pytest.mark.parametrize("words", ["1", "4", "1 again", "1 again compiled"])
def test_tokens_are_counted_once_and_recomputation_is_no_model_flops(cli, script, words):
    script(MODEL)
    found = estimate(cli, "--format", "json", *LAUNCH, 64, *words.split()).json[0]["estimate"]
    samples, seconds, (kind,) = 2 * 64 / int(words[0]), found["step_seconds"], found["ranks"]
    assert found["samples_per_second"] * seconds == approx(samples)
    assert found["tokens_per_second"] * seconds == approx(samples * 512)
    flops = 6 * samples * 512 * 2 * 4096 * 16384
    assert found["mfu"] * seconds * 989e12 == approx(flops)
    assert (kind["flops"] > 1.1 * flops) == ("again" in words)
    for name in ("seconds_by_kernel", "seconds_by_module"):
        busy = kind["compute_seconds"] - kind["host_seconds"]
        assert sum(each["amount"] for each in kind[name]) == approx(busy)
    assert kind["seconds_by_kernel"][0]["name"] == "matmul"
    assert kind["seconds_by_module"][0]["name"].startswith("mlp")


def test_a_read_of_the_loss_makes_the_gpu_wait_for_the_host(estimated):
    text = """
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(40)), nn.Linear(8, 1 << 26)).cuda()
        for loss in losses(DDP(model), batch=lambda: torch.randn(2, 8, device="cuda") + rank):
            {}
    """
    free, item, listed = (
        estimated(text.format(each), until=0).estimate
        for each in ("pass", "loss.item()", "loss.tolist()")
    )
    assert item.host_seconds > free.host_seconds + 5e-4
    assert listed.step_seconds == approx(item.step_seconds, rel=0.02)


def test_a_pipelines_stages_share_their_batch(estimated):
    found = estimated(
        """
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        model = (nn.Linear(8, 8) if rank else nn.Embedding(99, 8)).cuda()
        schedule = Schedule1F1B(PipelineStage(model, rank, 2, torch.device("cuda", rank)), 4, F.mse_loss)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            schedule.step(target=torch.ones(8, 5, 8).cuda()) if rank else schedule.step(torch.ones(8, 5).long().cuda())
            optimizer.step()
        """,
        ranks=(0, 1),
    ).estimate
    assert found.tokens_per_second * found.step_seconds == approx(8 * 5 / 2)
    assert found.samples_per_second * found.step_seconds == approx(8 / 2)


def test_vary_ranks_by_throughput_and_says_why_the_rest_fails(cli, script):
    script(MODEL)
    result = estimate(
        cli, "--vary", "B=9000,8,256,3000", "--vary", "TP=1,8", *LAUNCH, "{B}", "{TP}"
    )
    rows = [" ".join(row.split()) for row in result.out.splitlines()[2:10]]
    assert result.code == 0 and [row.split()[:2] for row in rows[:2]] == [["256", "1"], ["8", "1"]]
    assert rows[0].endswith("fits, and is the largest that does") and rows[1].endswith("fits")
    assert rows[2].startswith("3000 1") and "does not fit the 79.2 GiB" in rows[2]
    assert sum("too few heads" in row for row in rows) == 4
    assert sum("skipped: memory grows with B, and B=3000 already" in row for row in rows) == 1


def test_vary_as_json_and_when_nothing_fits(cli, script):
    script(MODEL)
    flags = ("--vary", "AC=,again", "--format", "json", "-o", "all.json")
    result = estimate(cli, *flags, *LAUNCH, 9000, 1, "{AC}")
    assert result.code == 1 and sorted(each["varied"]["AC"] for each in result.json) == [
        "",
        "again",
    ]
    assert "out-of-memory" in estimate(cli, "all.json").out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["B"], "takes NAME=A,B"),
        (["B=1", "B=2"], "is given twice"),
        ([f"{name}=1,2,3" for name in "ABCDEF"], "729 runs, and the limit is 256"),
    ],
)
def test_bad_choices(flags, words):
    with pytest.raises(UsageError, match=words):
        parse_choices(flags)


def test_a_name_must_stand_in_the_command(cli):
    result = estimate(cli, "--vary", "B=1,2", *LAUNCH)
    assert result.code == 2 and "write {B} in the command" in result.err


def test_a_name_in_the_command_needs_its_values(cli, script):
    script("")
    flags = ("--hardware", "h100-sxm", "--vary", "B=1,2")
    result = cli("estimate", *flags, "--", "torchrun", "train.py", "{B}", "{A}")
    assert result.code == 2 and "add --vary A=" in result.err
