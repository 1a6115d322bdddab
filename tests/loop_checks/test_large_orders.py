"""Data sets whose order is too large to compute."""

import pytest

N = 17_000_000
#: Each gives an order of samples that follows from the generator `g`.
ORDERS = {
    "shuffled": f"torch.randperm({N}, generator=g)",
    "computed": "torch.randperm(5_000_000, generator=g)",
    "padded": "torch.cat([(own := torch.randperm(5_000_000, generator=g)), own[:3]])",
    "weighted": "torch.multinomial(torch.ones(1_281_167), 1_281_167, True, generator=g)",
    "repeated": "torch.randperm(2_000_000, generator=g).repeat_interleave(3)",
    "shifted": f"torch.randperm({N}, generator=g) + 1000",
    "sorted": "torch.rand(2_000_000, generator=g).argsort()",
    "drawn": f"torch.randint({N}, ({N},), generator=g)",
    "picked": f"torch.arange(5, {N} + 5)[torch.randperm({N}, generator=g)]",
}


@pytest.mark.parametrize("order", ORDERS)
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


@pytest.mark.long
def test_the_stand_in_of_a_shuffle_has_each_index_once(traced):
    trace = traced(
        f"""
        order = torch.randperm({N})
        assert (__import__("numpy").bincount(order.numpy()) == 1).all()
        assert order.tolist()[5:900:7] == order[5:900:7].tolist() == order[5:900:7].cuda().tolist()
        assert order.view(-1, 10)[3:5, 2].tolist() == [order[32].item(), order[42].item()]
        assert torch.arange(7, 3 * {N}, 3)[-2:].tolist() == list(range(7, 3 * {N}, 3)[-2:])
        assert max(order.remainder_(5)[:99].tolist()) < 5
        for _ in losses(steps=3): pass
        """,
        "--nproc-per-node 1",
    )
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
