import re
import textwrap

import pytest

import meshtrace
from meshtrace.ir.traces import Reached
from tests.real_runs import job_of

EPOCHS = """
model, best, bad = DDP(nn.Linear(4, 4).cuda()), None, 0
steps, idle = losses(model, 999), torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(idle, patience=0)
def scores():
    with torch.no_grad():
        return model(torch.randn(2, 4, device="cuda") + rank)
def reduced(value, op=dist.ReduceOp.SUM):
    dist.all_reduce(value, op)
    return value
for epoch in range(8):
    trained = [next(steps) for _ in range(5)]
{body}
    if epoch == 6 and rank == {alone}:
        dist.barrier()
"""
PATIENT = """
best, bad = (now, 0) if best is None or {better} else (best, bad + 1)
stop = bad >= 3
{agree}
if stop:
    break
"""
LOSS = "now = reduced(scores().sum()).item()"
HITS = "reduced((scores().argmax(1) == 1).{})"
FLAG = "flag = torch.tensor(int(stop), device='cuda'); {}; stop = flag.item()"


def patient(now, better="now < best", agree=""):
    return now + PATIENT.format(better=better, agree=agree)


EARLY_STOPS = {
    "a loss": patient(LOSS),
    "a least improvement": patient(LOSS, "now < best - 0.01"),
    "tensors": patient("now = reduced(scores().sum())"),
    "an accuracy": patient(f"now = {HITS.format('float().mean()')}.item()", "now > best"),
    "a count of hits": patient(f"now = {HITS.format('sum()')}.item() / 4", "now > best"),
    "any rank stops all": patient(
        "now = scores().sum().item()", agree=FLAG.format("reduced(flag, dist.ReduceOp.MAX)")
    ),
    "a sum and a count": patient("a, b = reduced(scores().sum(1)).tolist(); now = a / b"),
    "the training loss": patient("now = sum(reduced(each).item() for each in trained)"),
    "rank 0 decides": patient(
        "now = scores().sum().item()", agree=FLAG.format("dist.broadcast(flag, 0)")
    ),
    "a floor for the learning rate": "plateau.step(reduced(scores().sum()))\n"
    "if plateau.get_last_lr()[0] < 1e-3: break",
    "two lines": patient(f"if rank == 0:\n    {LOSS}\nelse:\n    {LOSS}"),
    "a root that reads before it sends": patient(
        "value = scores().sum()\nif rank == 0:\n    now = value.item()\n"
        "dist.broadcast(value, 0)\nif rank:\n    now = value.item()"
    ),
    "a sum and a count, one by one": patient(
        "both = reduced(scores().sum(1)); now = both[0].item() / both[1].item()"
    ),
    "a goal": f"{LOSS}\nif now < 2.5: break",
}


def epochs(body, alone=-1):
    return EPOCHS.format(body=textwrap.indent(body, "    "), alone=alone)


def codes(trace):
    return [finding.code for finding in trace.findings]


@pytest.mark.long
@pytest.mark.parametrize("name", EARLY_STOPS)
def test_a_job_is_followed_past_its_early_stop(traced, name):
    trace = traced(epochs(EARLY_STOPS[name]))
    assert trace.reached == Reached(40, True) and not trace.findings


def test_a_hang_past_an_early_stop_is_found(traced):
    (finding,) = traced(epochs(EARLY_STOPS["a loss"], alone=0)).findings
    assert finding.code == "rank-mismatch" and "step 36" in finding.message


def test_a_hang_that_only_the_early_stop_leads_to_is_found(traced):
    body = EARLY_STOPS["a loss"].replace("    break", "    rank or dist.barrier()\n    break")
    assert codes(traced(epochs(body))) in (["rank-mismatch"], ["deadlock"])


def test_a_job_that_ends_for_another_reason_runs_once(traced, capfd):
    trace = traced(epochs(f"{LOSS}\nif epoch == 3: break"))
    assert trace.reached == Reached(20, True) and "again" not in capfd.readouterr().err


def test_an_exception_that_a_trend_may_have_caused_is_no_finding(traced):
    body = patient(LOSS, "now > best") + "for _ in range(9): scores()\nassert epoch < 6 or now <= 1"
    trace = traced(epochs(body))
    assert not trace.findings and "AssertionError" in trace.stopped_by


BRANCHES = {
    "after some epochs": "now = VALUE(scores().sum()).item()\n"
    "if epoch > 4 and now > 9: dist.barrier()",
    "an early stop": patient("now = VALUE(scores().sum()).item()"),
    "the best so far": "now = VALUE(scores().sum()).item()\n"
    "if best is None or now < best:\n    best = now\n    dist.barrier()",
    "a range": "if 5 < VALUE(scores().sum()).item() < 50: dist.barrier()",
    "a sum of many batches": "now = VALUE(sum(scores().sum() for _ in range(9)))\n"
    "if now > 7: dist.barrier()",
    "a time limit": "import time\nlate = torch.tensor(int(time.time() > 2e9 + epoch))\n"
    "if VALUE(late.cuda()).item(): dist.barrier()",
    "the training loss": "if VALUE(sum(trained)).item() > 9: dist.barrier()",
}


@pytest.mark.parametrize("name", BRANCHES)
@pytest.mark.every(5)
def test_a_branch_that_later_steps_first_reach(traced, name):
    text = epochs(BRANCHES[name]).replace("2e9", "START + 3600")
    text = f"import time\nSTART = time.time()\n{text}"
    assert codes(traced(text.replace("VALUE", ""))) == ["divergent-branch"]
    assert not traced(text.replace("VALUE", "reduced")).findings


@pytest.mark.long
@pytest.mark.parametrize("is_reduced", [False, True])
def test_a_test_that_waits_for_a_warm_up(traced, is_reduced):
    trace = traced(f"""
        for step, loss in enumerate(losses(steps=300)):
            if {is_reduced}:
                dist.all_reduce(loss)
            now = loss.item()
            if step > 50 and now > 10:
                dist.barrier()
        """)
    assert codes(trace) == ([] if is_reduced else ["divergent-branch"])


MEANS = {
    "of a long epoch": """
        model, best = DDP(nn.Linear(4, 4).cuda()), float("inf")
        for epoch in range(5):
            total = 0
            for loss in losses(model, steps=5000):
                now = loss.item()
                total += now
            if (mean := shared(total) / 5000) < best:
                best = mean
                dist.barrier()
        """,
    "of many steps": """
        steps, seen = losses(steps=10**6), []
        for step in range(1, 10**5 + 1):
            seen.append(next(steps).item())
            if step % 5000 == 0 and shared(sum(seen[-5000:])) > 10**4:
                dist.barrier()
        """,
}
SHARED = """
        def shared(number):
            dist.all_reduce(both := torch.tensor(number).cuda())
            return {}
"""


@pytest.mark.long
@pytest.mark.parametrize("name", MEANS)
def test_a_mean_that_decides_long_after_its_first_read(traced, name):
    fault, twin = (SHARED.format(each) + MEANS[name] for each in ("number", "both.item()"))
    assert codes(traced(fault, until=40)) == ["divergent-branch"]
    assert not traced(twin, until=40).findings


@pytest.mark.long
def test_values_are_tried_though_the_scripts_ending_fails(traced):
    ending = "rank or torch.load('step_9999.pt')\n        dist.barrier()"
    trace = traced(SHARED.format("number") + MEANS["of a long epoch"] + ending, until=40)
    assert codes(trace) == ["divergent-branch"] and "FileNotFoundError" in trace.stopped_by


def test_ranks_at_different_steps_say_why_they_do_not_end(traced):
    text = """
        model = DDP(nn.Linear(4, 4).cuda())
        optimizer = torch.optim.SGD(model.parameters())
        for epoch in range(99):
            with model.join():
                for _ in range(4 + 2 * rank):
                    model(torch.randn(2, 4).cuda() + rank).sum().backward()
                    optimizer.step()
        """
    trace = traced(text, until=24)
    assert not trace.findings and "could not leave the loop together" in trace.stopped_by


@pytest.mark.long
@pytest.mark.parametrize("then", ["print(step)", "break"])
def test_a_clock_that_every_step_reads_and_only_some_test(traced, then):
    trace = traced(f"""
        import time
        start = time.time()
        for step, loss in enumerate(losses(steps=48), 1):
            elapsed = time.time() - start
            if step % 10 == 0 and elapsed > 3600:
                {then}
        """)
    assert codes(trace) == ["divergent-branch"] * (then == "break")


def test_ranks_that_evaluate_the_same_data_need_no_reduction(traced):
    text = epochs(BRANCHES["a sum of many batches"]).replace("VALUE", "")
    assert not traced(text.replace('device="cuda") + rank)', 'device="cuda"))')).findings


@pytest.mark.long
@pytest.mark.parametrize("first", [0, 10])
def test_a_replayed_forward_keeps_what_it_has_reduced(traced, first):
    trace = traced(
        f"""
        from torch.distributed.tensor.parallel import *
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)).cuda()
        parallelize_module(model, mesh["tp"], {{"0": ColwiseParallel(), "1": RowwiseParallel()}})
        fully_shard(model, mesh=mesh["dp"])
        batch = lambda: torch.ones(2, 4, device="cuda") + mesh["dp"].get_local_rank()
        for step, _ in enumerate(losses(model, 30, batch)):
            if step % 20 == {first}:
                with torch.no_grad():
                    total = sum(model(batch()).sum() for _ in range(9))
                model.reshard()
                dist.all_reduce(total, group=mesh["dp"].get_group())
                if total.item() > 20:
                    dist.barrier()
        """,
        "--nproc-per-node 4",
    )
    assert not trace.errors and trace.reached == Reached(30, True)


def test_ranks_that_replay_different_batches_still_share_a_reduced_value(traced):
    trace = traced(
        """
        model = fully_shard(nn.Sequential(nn.Linear(4, 4)).cuda(), reshard_after_forward=True)
        mesh = init_device_mesh("cuda", (2, 2))
        for step, _ in enumerate(losses(model, 12)):
            if step == 8:
                with torch.no_grad():
                    rows = [2 + n * rank for n in range(7)]
                    total = sum(model(torch.ones(n, 4, device="cuda")).sum() for n in rows)
                dist.all_reduce(total, group=mesh.get_group(0))
                dist.all_reduce(total, group=mesh.get_group(1))
                dist.all_reduce(total)
                if (total + model[0].bias.full_tensor()[0]).item() > 20:
                    dist.barrier()
        """,
        "--nproc-per-node 4",
    )
    assert not trace.errors


def test_a_trial_leaves_a_while_loop_as_the_rank_does(traced):
    trace = traced(
        """
        step, steps = 0, losses(steps=10**6)
        while step < 10**5:
            loss, step = next(steps), step + 1
            if step >= 20 and loss.item() > 10:
                print("spike")
        dist.barrier()
        """,
        until=20,
    )
    assert trace.reached == Reached(20, True) and not trace.findings


@pytest.mark.stacks
@pytest.mark.parametrize(
    "arguments", ["hf min faulty", "hf max", "lightning min", "lightning max faulty"]
)
def test_trainers_are_followed_past_their_early_stop(tmp_path, arguments):
    trace = meshtrace.trace(job_of(2, "patient_trainers.py", *arguments.split(), cwd=tmp_path))
    if "faulty" in arguments:
        assert codes(trace) == ["rank-mismatch"]
        assert re.search(r"rank 0  step 3[01] \w+ barrier", trace.findings[0].message)
    else:
        assert trace.reached == Reached(35, True) and not trace.findings


@pytest.mark.stacks
def test_lightning_with_a_plateau_of_a_metric_that_is_not_synced(tmp_path):
    job = job_of(2, "patient_trainers.py", "lightning", "min", "unsynced", cwd=tmp_path)
    (finding,) = meshtrace.trace(job).findings
    assert "decides the learning rate of net.weight" in finding.message
