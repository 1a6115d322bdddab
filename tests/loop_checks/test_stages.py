"""Jobs that train in several stages. Each bug has a twin that must stay quiet."""

import pytest

from tests.builders import codes

JOB = """
    from torch.utils.data import DataLoader, DistributedSampler
    torch.manual_seed(0)
    rows = torch.randn(80, 4)
    loader = DataLoader(rows, 2, sampler=(sampler := DistributedSampler(rows)))
    def new():
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
    def sgd(model):
        return torch.optim.SGD(model.parameters())
    def fit(model, optimizer, epochs, is_shuffled=True):
        for epoch in epochs:
            sampler.set_epoch(epoch * is_shuffled)
            for x in loader:
                model(x.cuda()).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    model = DDP(net := new())
    fit(model, optimizer := sgd(model), [0])
    {}
"""
#: After a first stage of 20 steps: what goes wrong, its twin, and the finding.
THEN = {
    "a new model": (
        "fit(model := DDP(new()), optimizer, [1])",
        "fit(model := DDP(new()), sgd(model), [1])",
        "untrained",
    ),
    "a new head": (
        "net[1] = nn.Linear(4, 4).cuda(); fit(model := DDP(net), optimizer, [1])",
        "net[1] = nn.Linear(4, 4).cuda(); fit(model := DDP(net), sgd(model), [1])",
        "untrained",
    ),
    "a model with the names of one that is gone": (
        "del model, net, optimizer; fit(model := DDP(new()), sgd(model.module[0]), [1])",
        "del model, net, optimizer; fit(model := DDP(new()), sgd(model), [1])",
        "untrained",
    ),
    "the first order again": (
        "fit(model, optimizer, [1, 2], is_shuffled=False)",
        "fit(model, optimizer, [0, 1])",
        "same-data",
    ),
}


@pytest.mark.parametrize("name", THEN)
def test_a_second_stage_is_checked_too(traced, name):
    wrong, right, code = THEN[name]
    assert codes(traced(JOB.format(wrong))) == [code]
    assert codes(traced(JOB.format(right))) == []


def test_a_part_that_is_replaced_is_not_replayed_as_the_old_one(traced):
    trace = traced(
        """
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(20):
            if step == 12:
                model[1] = nn.Linear(4, 9).cuda()
            (out := model(torch.randn(2, 4).cuda())).sum().backward()
            optimizer.step()
            assert out.size(1) == (4 if step < 12 else 9)
        """,
        "--nproc-per-node 1",
    )
    assert not trace.errors and trace.reached.ended, str(trace)


STAGES = """
    model = DDP(nn.Linear(4, 4).cuda())
    optimizer = torch.optim.SGD(model.parameters())
    def stage(extra=False, bar=iter):
        for _ in bar(range(10**6)):
            model(torch.randn(2, 4).cuda() + rank).sum().backward()
            optimizer.step()
            if extra:
                dist.all_reduce(torch.ones(1).cuda())
    {}
"""


def test_a_rank_that_is_stuck_in_a_later_stage(traced):
    wrong, right = (f"stage(); stage({each})" for each in ("rank == 0", "True"))
    assert codes(traced(STAGES.format(wrong), until=12)) == ["rank-mismatch"]
    assert codes(traced(STAGES.format(right), until=12)) == []


@pytest.mark.long
def test_ranks_whose_loops_are_cut_differently_are_not_compared(traced):
    text = "stage(bar=iter if rank else enumerate); dist.all_reduce(torch.ones(1).cuda())"
    assert codes(traced(STAGES.format(text), until=12)) == []


@pytest.mark.parametrize(("stages", "line"), [("[1, 2]", "train.py:29"), ("[1]", None)])
def test_stages_that_are_not_run_are_named(traced, stages, line):
    trace = traced(STAGES.format(f"for _ in {stages}: stage()"), until=12)
    assert trace.reached.ended and trace.skipped_stages == line


@pytest.mark.long
def test_an_ensemble_is_no_leak(traced):
    text = """
        models = []
        for fold in range(6):
            models.append(nn.Linear(4096, 4096).cuda())
            for _ in losses(models[-1], 10, lambda: torch.randn(2, 4096).cuda()):
                pass
    """
    assert codes(traced(text, "--nproc-per-node 1")) == []


@pytest.mark.parametrize(("shift", "found"), [(0, ["same-data"]), (1, [])])
def test_one_pass_over_each_of_several_data_sets(traced, shift, found):
    then = f"""from torch.utils.data import TensorDataset
    for data in [TensorDataset(rows + {shift} * task) for task in range(3)]:
        for (x,) in DataLoader(data, 2, sampler=DistributedSampler(data)):
            model(x.cuda()).sum().backward()
            optimizer.step()"""
    assert codes(traced(JOB.format(then))) == found


@pytest.mark.parametrize(("steps", "is_skipped"), [(5, False), (500, True)])
def test_a_phase_that_evaluates_is_skipped_only_if_it_has_never_run(traced, steps, is_skipped):
    loop = f"""for epoch in range(99):
        for phase in ("train", "val"):
            for _ in range({steps}):
                with torch.set_grad_enabled(phase == "train"):
                    out = model(torch.randn(2, 4).cuda() + rank)
                if phase == "train":
                    out.sum().backward()
                    optimizer.step()"""
    assert bool(traced(STAGES.format(loop), until=12).skipped_stages) == is_skipped


def test_a_weight_is_untrained_even_if_its_model_is_gone_at_the_end(traced):
    text = """
        def main():
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
            optimizer = torch.optim.SGD(model[0].parameters())
            for _ in range(12):
                model(torch.randn(2, 4).cuda()).sum().backward()
                optimizer.step()
        main()
        torch.ones(1)
    """
    assert codes(traced(text, "--nproc-per-node 1")) == ["untrained"]


@pytest.mark.long
def test_weights_that_fsdp1_shards_later_are_no_replicas(traced):
    text = """
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
        def train(model):
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(12):
                model(torch.randn(2, 8).cuda() + rank).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        net = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4))).cuda()
        train(DDP(net))
        train(FSDP(net, use_orig_params=True))
    """
    assert codes(traced(text)) == []
