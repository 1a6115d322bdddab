"""Data sets of millions of samples."""

import copy
import pickle
import random

import numpy
import pytest
import torch

from meshtrace.machine.tensors import long_lists

#: The order of so many samples is not computed.
N = 34_000_000
#: Each gives an order of samples that follows from the generator `g`.
ORDERS = {
    "too many": f"torch.randperm({N}, generator=g)",
    "shuffled": "torch.randperm(5_000_000, generator=g)",
    "joined": "torch.cat([torch.randperm(1_000_000, generator=g) for _ in range(5)])",
    "weighted": "torch.multinomial(1 / torch.arange(1, 1_281_167), 1_281_167, True, generator=g)",
    "evenly weighted": "torch.multinomial(torch.ones(1_281_167), 99, True, generator=g)",
    "repeated": "torch.randperm(2_000_000, generator=g).repeat_interleave(3)",
    "scaled": "torch.randperm(5_000_000, generator=g) * 2 + 1",
    "sorted": "(torch.rand(2_000_000, generator=g) ** 2).argsort()",
    "drawn": "torch.randint(256, (40_000, 129), generator=g).view(-1)",
    "picked": "(every := torch.arange(5_000_000))[every % 10 > 0][torch.randperm(9999, generator=g)]",
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.every(7)
def test_ranks_get_the_same_batches_only_with_the_same_seed(traced, order):
    def codes(seed):
        trace = traced(f"""
            g = torch.Generator().manual_seed({seed})
            parts = ({ORDERS[order]})[:54].split(6)
            rows = (torch.tensor(each.tolist()).float().repeat(4, 1).T.cuda() for each in parts)
            for _ in losses(batch=rows.__next__, steps=3): pass
            """)
        return [each.code for each in trace.findings]

    assert (codes(0), codes("rank")) == (["same-data"], [])


def test_an_order_of_stand_ins_is_not_held_against_the_job(traced, capfd):
    trace = traced("""
        torch.manual_seed(rank)
        parts = (torch.rand(1_281_167) * torch.ones(1_281_167)).argsort()[:54].split(6)
        rows = (torch.tensor(each.tolist()).float().repeat(4, 1).T.cuda() for each in parts)
        for _ in losses(batch=rows.__next__, steps=3): pass
        """)
    assert not trace.findings
    assert "its ranks' batches are not compared" in capfd.readouterr().err


@pytest.mark.long
def test_the_stand_in_of_a_shuffle_has_each_index_once(traced):
    trace = traced(
        f"""
        order = torch.randperm({N})
        assert (__import__("numpy").bincount(order.numpy()) == 1).all()
        train, held_out = torch.utils.data.random_split(range({N}), [{N} - 9999, 9999])
        assert set(held_out.indices).isdisjoint(train.indices)
        assert order.tolist()[5:900:7] == order[5:900:7].tolist() == order[5:900:7].cuda().tolist()
        assert order.view(-1, 10)[3:5, 2].tolist() == [order[32].item(), order[42].item()]
        assert max(order.remainder_(5)[:99].tolist()) < 5
        for _ in losses(steps=3): pass
        """,
        "--nproc-per-node 1",
    )
    assert not trace.findings


USES = [
    lambda x: (x[3], x[-1], x[2:9:3], x[1:], x[::-1], len(x), 7 in x, x.index(7), [*reversed(x)]),
    lambda x: (x + [1], [1] + x, x + x, x * 2, 2 * x, x[1:] + x[:2], x[:2] + x[1:]),  # noqa: RUF005
    lambda x: (x == list(x), list(x) == x, x != list(x), x != [1], isinstance(x, list)),
    lambda x: (x == [0.5] * len(x), x.clear()),
    lambda x: (x.__iadd__(x[:2]), x.append(4), x.extend(x[1:]), x.pop(), x.__delitem__(slice(3))),
    lambda x: (x.__setitem__(slice(2), [5]), x.sort(reverse=True), random.Random(0).shuffle(x)),
    lambda x: (x.copy().pop(), copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))),
    lambda x: (torch.tensor(x).tolist(), numpy.array(x).tolist(), torch.arange(20)[x].tolist()),
]


@pytest.mark.parametrize("use", USES)
def test_a_long_list_acts_as_a_list_does(monkeypatch, use):
    monkeypatch.setattr(long_lists, "_MAX_LISTED", 4)
    order = numpy.random.default_rng(0).permutation(20)
    ours, true = long_lists.LongList.of(order), order.tolist()
    assert (use(ours), list(ours)) == (use(true), true)


def test_a_long_list_is_loaded_from_a_checkpoint(traced):
    trace = traced("""
        from meshtrace.machine.tensors.long_lists import LongList
        torch.save(LongList("q", [3, 1]), f"{rank}.pt")
        assert torch.load(f"{rank}.pt") == [3, 1]
        list(losses(steps=3))
        """)
    assert not trace.findings


RESUMES = f"""
import itertools
class Samples(torch.utils.data.Dataset):
    def __len__(self): return {N}
    def __getitem__(self, index): return torch.full((4,), float(SAMPLE))
model, start = DDP(nn.Linear(4, 4).cuda()), 0
if os.path.exists("last.pt"):
    start, weights = torch.load("last.pt")
    model.load_state_dict(weights)
sampler = torch.utils.data.DistributedSampler(Samples())
rows = itertools.islice(torch.utils.data.DataLoader(Samples(), 2, sampler=sampler), SKIP, None)
for step, _ in enumerate(losses(model, 9 - start, lambda: next(rows).cuda()), start + 1):
    if step == 4 and rank == 0:
        torch.save((step, model.state_dict()), "last.pt")
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("sample", "skip", "said"),
    [("index", "0", "the data starts over"), ("index", "start", None), ("1", "0", "not compared")],
)
def test_a_resume_must_find_its_place_in_the_order(cli, script, sample, skip, said):
    script(RESUMES.replace("SAMPLE", sample).replace("SKIP", skip))
    result = cli("resume", "--", "torchrun", "--nproc-per-node", 2, "train.py")
    words = [
        each for each in ("the data starts over", "not compared") if each in result.out + result.err
    ]
    assert words == ([said] if said else []) and result.code == (said == "the data starts over")
