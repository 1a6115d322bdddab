"""An evaluation in the traced steps: its repeated batches are replayed, to the same trace."""

import pytest

from tests.builders import codes

LOOP = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 8), nn.Linear(8, 4)
    def forward(self, x):
        return self.b(self.a(x).relu())
model = Net().cuda()
{wrap}
for step, _ in enumerate(losses(model, 4)):
    if step == {when}:
        model.eval()
        with torch.no_grad():
            for batch in range(20 + {extra}):
                dist.all_reduce(model(torch.randn({rows}, 4, device="cuda")).sum())
        model.train()
"""
WRAPS = {"ddp": "model = DDP(model)", "fsdp": "fully_shard(model.a); fully_shard(model)"}


def loop(wrap="fsdp", when=0, extra=0, rows=2):
    return LOOP.format(wrap=WRAPS[wrap], when=when, extra=extra, rows=rows)


def shape_of(trace):
    return [(c.step, c.phase, c.kind, c.module, c.source) for c in trace.schedules[0].collectives]


@pytest.mark.parametrize("wrap", WRAPS)
def test_replayed_batches_make_the_calls_that_full_ones_do(traced, wrap):
    """A batch of a new shape always runs in full."""
    replayed, full = traced(loop(wrap), until=0), traced(loop(wrap, rows="1 + batch"), until=0)
    assert shape_of(replayed) == shape_of(full) and codes(replayed) == codes(full) == []
    assert sum(c.source.endswith(":34") for c in replayed.collectives(step=2, rank=0)) >= 20


def test_only_the_first_batches_run(traced, capfd):
    text = loop().replace(
        "return self.b(", "torch.is_grad_enabled() or print('ran', rank); return self.b("
    )
    traced(text, until=0, ranks=[0])
    assert 0 < capfd.readouterr().err.count("ran 0") < 10


def test_a_rank_with_one_more_batch_is_still_caught(traced):
    assert codes(traced(loop(extra="rank"), until=0)) == ["rank-mismatch"]


@pytest.mark.long
@pytest.mark.parametrize("then", ["print(best)", "dist.barrier()"])
def test_a_trial_ends_with_its_long_evaluation(traced, then):
    trace = traced(f"""
        model, data = DDP(nn.Linear(4, 4).cuda()), torch.randn(99, 4)
        compiled = torch.compile(model, backend="aot_eager")
        optimizer = torch.optim.SGD(model.parameters())
        with torch.no_grad():
            starts = torch.randint(90, (900,), generator=torch.Generator().manual_seed(rank))
            best = sum(model.module(data[i : i + 2].cuda()).sum().item() for i in starts)
        if best < 1e6:
            {then}
        list(losses(nn.Sequential(compiled), 4))
        """)
    assert [each.code for each in trace.errors] == ["divergent-branch"] * ("barrier" in then)


@pytest.mark.parametrize("when", [1, 9])
def test_an_evaluation_under_autocast_is_no_training(traced, when):
    text = loop("ddp", when).replace("losses(model, 4)", "losses(model, 12)")
    trace = traced(text.replace("no_grad()", "no_grad(), torch.autocast('cuda')"))
    assert [(each.what, each.step) for each in trace.met] == [("evaluation", when + 1)]


def test_a_metric_that_turns_gradients_on_starts_no_training(traced):
    trace = traced("""
        import torchmetrics
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer, self.error = nn.Linear(4, 4), torchmetrics.MeanSquaredError()
            def forward(self, x):
                with torch.no_grad():
                    y = x * 2
                out = self.layer(y)
                self.error(out, y)
                return out
        for step, _ in enumerate(losses(model := DDP(Net().cuda()), 12)):
            with torch.no_grad():
                step == 8 and model(torch.ones(2, 4).cuda())
        """)
    assert [(each.what, each.step) for each in trace.met] == [("evaluation", 9)]
