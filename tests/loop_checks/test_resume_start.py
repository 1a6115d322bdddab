"""What a restart does between its load and its first step."""

import pytest

import meshtrace

JOB = """
import copy
from torch.utils.data import *
net = nn.Linear(4, 4).cuda()
ema, model, first = copy.deepcopy(net).requires_grad_(False), DDP(net), 0
optimizer, rows = torch.optim.SGD(model.parameters()), torch.randn(8, 4) + rank
@torch.no_grad()
def average(decay):
    mine, theirs = list(ema.parameters()), list(net.parameters())
    {average}
own = torch.Generator().manual_seed(0)
torch.cuda.manual_seed(rank)
average(0)
if os.path.exists("0.pt"):
    first, weights, averages, order, _ = torch.load("0.pt")
    net.load_state_dict(weights), ema.load_state_dict(averages)
    own.set_state(order), torch.cuda.set_rng_state(torch.load(f"{{rank}}.pt")[-1])
    {then}
for epoch in range(first, 3):
    for x in DataLoader(rows, 2, sampler=RandomSampler(rows, generator=own)):
        F.dropout(model(x.cuda())).sum().backward()
        optimizer.step(), average(0.9)
    states = (net.state_dict(), ema.state_dict(), own.get_state(), torch.cuda.get_rng_state())
    torch.save((epoch + 1, *states), f"{{rank}}.pt")
"""
AVERAGES = [
    "[a.mul_(decay).add_(b, alpha=1 - decay) for a, b in zip(mine, theirs)]",
    "[a.copy_(a * decay + b * (1 - decay)) for a, b in zip(mine, theirs)]",
    "torch._foreach_lerp_(mine, theirs, 1 - decay)",
]


def found(script, tmp_path, then, average=AVERAGES[0]):
    script(JOB.format(then=then, average=average))
    trace = meshtrace.resume(meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path))
    return [each.message for each in trace.findings]


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.every(3)
def test_an_update_without_decay_wipes_a_loaded_average(script, tmp_path, average):
    (said,) = found(script, tmp_path, "average(0)", average)
    assert said.startswith("ema.weight is loaded from the saved weight")
    assert not found(script, tmp_path, "pass", average)


@pytest.mark.parametrize(("seed", "what"), [(0, "batch of step 1"), (1, "has another order")])
def test_a_sampler_whose_generator_is_not_loaded(script, tmp_path, seed, what):
    (said,) = found(script, tmp_path, f"own.manual_seed({seed})")
    assert what in said and "or save the sampler's generator" in said


def test_ranks_that_all_load_the_first_ones_random_state(script, tmp_path):
    (said,) = found(script, tmp_path, "torch.cuda.set_rng_state(torch.load('0.pt')[-1])")
    assert "torch's generator for the GPU goes on as on rank 0\n" in said
