"""A model whose own forward differs in each step, and whose parts are replayed."""

import textwrap

import pytest

import meshtrace
from tests.tracing.test_later_steps import replays_of_equal_runs

JOB = """
from contextlib import nullcontext
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.utils.checkpoint import checkpoint
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.scale = nn.Embedding(4, 4), nn.Parameter(torch.ones(1))
        self.blocks = nn.ModuleList([nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)])
    def forward(self, x, step):
        x = x + self.places(torch.arange(4, device="cuda")).sum(0)
        for block in self.blocks:
            x = {block}
        {inside}
        return (x * self.scale).sum()
class Counting(Net):
    def __init__(self):
        super().__init__()
        self.ready = 0
        for each in self.parameters():
            each.register_post_accumulate_grad_hook(self.reduce)
    def reduce(self, weight):
        dist.all_reduce(weight.grad)
        self.ready += 1
def sharded(net):
    for each in (net.places, *net.blocks):
        fully_shard(each)
    net.scale.requires_grad_(False)
    return net
def train(rows=4):
    model(torch.randn(rows, 4, device="cuda") + rank, step).backward()
model = {model}
optimizer = torch.optim.AdamW(model.parameters())
{set_up}
for step in range(1, 25):
{loop}
    optimizer.step()
    optimizer.zero_grad()
"""
USUAL = {"model": "DDP(Net().cuda())", "block": "block(x)", "inside": "", "set_up": ""}
ACCUMULATING = """for last in (False, False, True)[step % 11 == 0:]:
    with nullcontext() if last else model.no_sync(): train()"""
BY_HAND = "train(); [dist.all_reduce(each.grad) for each in model.parameters()]"
COMPRESSING = "model.register_comm_hook(power.PowerSGDState(None, 1, 18), power.powerSGD_hook)"
#: How each job differs from the usual one, and whether anything in it is replayed.
JOBS = {
    "ddp": ({"inside": "step % 5 or dist.barrier()"}, True),
    "accumulating": ({"loop": ACCUMULATING}, True),
    "a full backward under no_sync": (
        {"loop": "with model.no_sync(): train(4 - (step == 17))\ntrain()"},
        True,
    ),
    "unused weights": ({"model": "DDP(Net().cuda(), find_unused_parameters=True)"}, True),
    "a smaller batch": ({"loop": "train(4 - (step == 17))"}, True),
    "sharded parts": ({"model": "sharded(Net().cuda())"}, True),
    "recomputed": ({"block": "checkpoint(block, x, use_reentrant=False)"}, True),
    "reentrant": (
        {
            "model": "Net().cuda()",
            "block": "checkpoint(block, x, use_reentrant=True)",
            "loop": BY_HAND,
        },
        True,
    ),
    "hooks that count": (
        {"model": "Counting().cuda()", "loop": "train(); assert model.ready == 8 * step"},
        False,
    ),
    "a hook that changes": ({"set_up": COMPRESSING}, False),
    "a weight of a part": ({"inside": "x = x @ self.places.weight"}, False),
    "a sharded root": ({"model": "fully_shard(Net().cuda())"}, False),
}


@pytest.mark.long
@pytest.mark.parametrize("name", JOBS)
def test_replayed_parts_make_the_calls_that_full_ones_do(script, tmp_path, name):
    parts, is_replayed = USUAL | {"loop": "train()"} | JOBS[name][0], JOBS[name][1]
    text = JOB.format(**parts | {"loop": textwrap.indent(parts["loop"], "    ")})
    script(text)
    for own in replays_of_equal_runs(tmp_path):
        assert own.updates == 24
        assert (own.replayed > 0) == is_replayed


LIGHTNING = """
import lightning as L, torch
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    def training_step(self, batch, number):
        self.log("loss", loss := self.net(batch).sum(), sync_dist=True)
        return loss
    def validation_step(self, batch):
        self.log("val", self.net(batch).sum(), sync_dist=True)
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
loaders = [torch.utils.data.DataLoader(torch.randn(rows, 4), 2) for rows in (400, 8)]
options = {"accumulate_grad_batches": 2, "val_check_interval": 30, "gradient_clip_val": 1.0}
L.Trainer(max_steps=35, devices=2, logger=False, **options).fit(Module(), *loaders)
"""


@pytest.mark.stacks
def test_lightning_is_replayed(script, tmp_path):
    script(LIGHTNING, header="")
    for own in replays_of_equal_runs(tmp_path):
        assert own.replayed > 30
    trace = meshtrace.trace(meshtrace.job("python train.py", cwd=tmp_path))
    assert [each.step for each in trace.met if each.what == "evaluation"] == [0, 15, 30]
