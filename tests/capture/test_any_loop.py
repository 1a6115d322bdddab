"""Steps in jobs without a torch.optim.Optimizer."""

import pytest

import meshtrace
from tests.builders import codes
from tests.real_runs import job_of

LOOP = """
    model = nn.Linear(4, 1, bias=False).cuda()
    weight, data = model.weight, torch.Generator().manual_seed(rank)
    dist.broadcast(weight.detach(), 0)
    with torch.no_grad():
        dist.all_reduce(model(torch.ones(4).cuda()))
    for _ in range(9):
        for _ in range(2):
            model(torch.randn(4, generator=data).cuda()).backward()
        {reduce}
        with torch.no_grad():
            {update}
"""
REDUCE = "dist.all_reduce(weight.grad)"
UPDATES = {
    "in place": "weight -= 0.1 * weight.grad; weight.grad = None",
    "through data": "weight.data.add_(weight.grad, alpha=-0.1); weight.grad.zero_()",
    "foreach": "torch._foreach_sub_([weight], [weight.grad]); weight.grad.zero_()",
    "by assignment": "weight.data = weight - weight.grad; model.zero_grad()",
    "a new weight": "model.weight = weight = nn.Parameter(weight - weight.grad)",
    "compiled": "torch.compile(lambda w, g: w.sub_(g), backend='aot_eager')(weight, weight.grad)",
}


def sizes_by_step(trace):
    calls = trace.collectives(step="all", kind="all_reduce")
    return [(call.step, call.inputs[0].numel) for call in calls]


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_by_hand_ends_a_step(traced, update):
    trace = traced(LOOP.format(reduce=REDUCE, update=UPDATES[update]))
    assert not trace.findings and sizes_by_step(trace) == [(1, 1), (1, 4), (2, 4), (3, 4)]


def test_replicas_that_are_updated_by_hand_are_compared(traced):
    assert codes(traced(LOOP.format(reduce="", update=UPDATES["in place"]))) == ["replicas-diverge"]


@pytest.mark.extra
def test_an_optimizer_that_touches_its_weights_early_makes_one_step(traced):
    trace = traced("""
        model = DDP(nn.Linear(4, 1, bias=False).cuda())
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            for sign in (1, -1):
                model(torch.ones(4).cuda()).backward()
                model.module.weight.data.add_(sign)
            optimizer.step()
    """)
    assert [step for step, _ in sizes_by_step(trace)] == [1, 1, 2, 2, 3, 3]


EVALUATION = """
    model = nn.Linear(4, 2).cuda()
    with torch.no_grad():
        for _ in range({count}):
            dist.all_reduce(out := model(torch.ones(4).cuda()))
            print(out)
"""


@pytest.mark.extra
@pytest.mark.parametrize(("count", "is_cut_off"), [(20, False), (10**9, True)])
def test_each_call_of_the_model_is_a_step_of_an_evaluation(traced, count, is_cut_off, capfd):
    trace = traced(EVALUATION.format(count=count))
    assert not trace.findings and sizes_by_step(trace) == [(1, 2), (2, 2), (3, 2)]
    assert ("has not updated its weights in 128 calls" in capfd.readouterr().err) == is_cut_off


def test_an_evaluation_is_checked_past_its_traced_steps(traced):
    assert codes(traced(EVALUATION.format(count="20 + rank"))) == ["rank-mismatch"]


def test_a_model_that_is_called_layer_by_layer(traced):
    trace = traced("""
        layers = [nn.Linear(4, 4).cuda().requires_grad_(False) for _ in range(3)]
        for _ in range(5):
            for layer in layers:
                dist.all_reduce(layer(torch.ones(4).cuda()))
    """)
    assert [step for step, _ in sizes_by_step(trace)] == [1] * 3 + [2] * 3 + [3] * 3


@pytest.mark.extra
def test_a_forward_that_writes_its_weight_is_no_update(traced):
    trace = traced("""
        table = nn.Embedding(2, 2, max_norm=1.0).cuda()
        while True:
            for _ in range(4):
                table(torch.tensor([0]).cuda()).sum().backward()
            dist.all_reduce(table.weight.grad)
            table.weight.data -= table.weight.grad
    """)
    assert sizes_by_step(trace) == [(1, 4), (2, 4), (3, 4)]


def test_a_job_that_only_communicates_is_one_step(traced):
    assert sizes_by_step(traced("dist.all_reduce(torch.ones(3).cuda())")) == [(1, 3)]


@pytest.mark.parametrize(
    "text", [EVALUATION.format(count=9), LOOP.format(reduce=REDUCE, update=UPDATES["in place"])]
)
def test_such_jobs_have_estimates(script, text):
    estimate = meshtrace.estimate(job_of(2, script(text)), "h100-sxm").estimate
    assert estimate.peak_bytes > 0 and estimate.ranks[0].communication_seconds > 0


@pytest.mark.parametrize(("reduce", "found"), [("AVG", []), ("SUM", ["wrong-value"])])
def test_verify_compares_updates_by_hand(script, reduce, found):
    path = script(f"""
        model, rows = nn.Linear(4, 1).cuda(), torch.randn(4, 4).cuda()
        for _ in range(9):
            model(rows.chunk(world)[rank]).square().mean().backward()
            for weight in model.parameters():
                dist.all_reduce(weight.grad)
                weight.data -= 0.1 * weight.grad / (world if "{reduce}" == "AVG" else 1)
            model.zero_grad()
    """)
    assert codes(meshtrace.verify(job_of(2, path))) == found
