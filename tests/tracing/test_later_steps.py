import socket
import textwrap

import msgspec
import pytest

import meshtrace
from meshtrace.api.running import Runner
from meshtrace.api.settings import Given, resolve
from meshtrace.ir.traces import Milestone, Reached
from meshtrace.tracing.later.followed import Followed

TRAINING = """
from contextlib import nullcontext
from torch.distributed.tensor.parallel import *
import torch.distributed.fsdp
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.b = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)
    def forward(self, x):
        return {"out": self.b(self.norm(self.a(x)) if x.dim() == 2 else self.a(x))}
def x(*shape):
    return torch.randn(*shape or (4, 4), device="cuda") + rank
def sharded():
    model = Net().cuda()
    fully_shard(model.a)
    return fully_shard(model)
def update():
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
model = MODEL
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1, 25):
"""
PLAIN = "model(x())['out'].sum().backward(); update()"
EVALUATING = f"""{PLAIN}
if step % 7 == 0:
    model.eval()
    with torch.no_grad():
        for _ in range(5):
            dist.all_reduce(model(x())["out"].sum())
    model.train()"""
FSDP1 = "dist.fsdp.FullyShardedDataParallel(Net().cuda(), use_orig_params=True)"
LOOPS = {
    "ddp": ("DDP(Net().cuda())", EVALUATING),
    "ddp seeks unused weights": ("DDP(Net().cuda(), find_unused_parameters=True)", EVALUATING),
    "fsdp": ("sharded()", EVALUATING),
    "first fsdp": (FSDP1, EVALUATING),
    "compiled": ("torch.compile(DDP(Net().cuda()), backend='aot_eager')", PLAIN),
    "tensor parallel": (
        "parallelize_module(Net().cuda(), init_device_mesh('cuda', (2,)),"
        " {'a': ColwiseParallel(), 'b': RowwiseParallel()})",
        "model(torch.ones(2, 2, 4).cuda())['out'].sum().backward(); optimizer.step()",
    ),
    "ddp accumulates": (
        "DDP(Net().cuda())",
        "for last in (False, False, True)[step % 11 == 0:]:\n"
        "    with nullcontext() if last else model.no_sync():\n"
        "        model(x())['out'].sum().backward()\nupdate()",
    ),
    "first fsdp accumulates": (
        FSDP1,
        "with model.no_sync(): model(x())['out'].sum().backward()\n"
        "model(x())['out'].sum().backward(); optimizer.step(); optimizer.zero_grad()",
    ),
    "fsdp accumulates": (
        "sharded()",
        "for last in (False, True):\n    out = model(x())['out']\n"
        "    model.set_requires_gradient_sync(last)\n    out.sum().backward()\nupdate()",
    ),
    "two forwards": (
        "sharded()",
        "(model(x())['out'] * model(x())['out']).sum().backward(); update()",
    ),
    "shapes of each rank's own": (
        "sharded()",
        "model(x(2 + (step * (rank + 1)) % 3, 4))['out'].sum().backward(); update()",
    ),
    "a weight is frozen": (
        "sharded()",
        f"{PLAIN}\nif step == 12: model.a.requires_grad_(False)",
    ),
    "fsdp is moved to the host and back": (
        "sharded()",
        "model(x())['out'].sum().backward()\n"
        "if step in (2, 12): model.cpu(); model.cuda()\nupdate()",
    ),
    "ddp comes later": ("Net().cuda()", f"{PLAIN}\nif step == 12: model = DDP(model)"),
    "fsdp comes later": (
        "Net().cuda()",
        f"{EVALUATING}\nif step == 9: optimizer = torch.optim.SGD(fully_shard(model).parameters())",
    ),
    "a forward replaces a part": (
        "sharded()",
        "if step == 1: model.a.act = nn.ReLU()\n"
        "if step == 9: model.register_forward_hook(lambda m, *_: setattr(m.a, 'act', nn.ReLU()))\n"
        + PLAIN,
    ),
    "a list that only a hook's partial leads to grows": (
        "sharded()",
        "if step == 1:\n"
        "    import functools\n"
        "    def hook(sums, *_): _ = list(map(dist.all_reduce, sums))\n"
        "    own = [x()]; model.register_forward_hook(functools.partial(hook, own))\n"
        "if step == 12: own.append(x())\n" + PLAIN,
    ),
    "ddp is made anew": (
        "DDP(Net().cuda())",
        f"{PLAIN}\nif step == 12: model = model.module; model = DDP(model)",
    ),
    "the loss changes": (
        "sharded()",
        "out = model(x())['out']\n(out.sum() + (out.exp().sum() if step > 12 else 0)).backward()\n"
        "update()",
    ),
    "a backward that was never seen": (
        "sharded()",
        "out = model(x())['out'].sum()\n"
        "(out + (model.b.weight.sum() if step == 15 else 0)).backward(); update()",
    ),
}


def text_of(model, body):
    return TRAINING.replace("MODEL", model) + textwrap.indent(body, "    ")


def run_of(tmp_path, **options):
    job = meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path, **options)
    return Runner(resolve(Given()), lambda _: None).run_of(job)


def replays_of_equal_runs(tmp_path):
    """Return each rank's report, once its calls are found to be those of a run with no replay."""
    full, followed = run_of(tmp_path, steps=40), run_of(tmp_path)
    assert not (full.problems or followed.problems or followed.later_failures)
    for rank, own in followed.reports(Followed).items():
        calls = [plain(call) for kind in own.steps for call in own.kinds[kind]]
        assert calls == list(map(plain, full.results[rank].collectives)) and own.has_ended
    assert len(followed.reports(Followed)) == 2
    return followed.reports(Followed).values()


def plain(call):
    """A backward's line is that of the forward which made its node, and that may be an old one."""
    source = None if call.phase == "backward" else call.source
    return msgspec.structs.replace(
        call, step=0, wait=None, unused=False, repeats=None, source=source
    )


@pytest.mark.parametrize("name", LOOPS)
def test_replayed_steps_make_the_calls_that_full_ones_do(script, tmp_path, name):
    script(text_of(*LOOPS[name]))
    for own in replays_of_equal_runs(tmp_path):
        assert own.updates == 24
        assert (own.replayed > 0) == (name != "a backward that was never seen")


def test_only_one_later_step_runs_in_full(script, tmp_path):
    script("""
        def scaled(x): return x * 2
        class Net(nn.Linear):
            def forward(self, x): return scaled(super().forward(x))
        list(losses(DDP(Net(4, 4).cuda()), steps=9))
        """)
    assert [own.replayed for own in run_of(tmp_path).reports(Followed).values()] == [9 - 4] * 2


def codes(trace):
    return [finding.code for finding in trace.findings]


IN_THE_FORWARD = {
    "a global": ("pass", "step"),
    "a count of its own": ("self.calls += 1", "self.calls"),
    "an attribute that the loop sets": ("pass", "self.told"),
    "a setting": ("pass", "settings.now['step']"),
    "a buffer": ("self.count += 1", "self.count.item()"),
    "an argument": ("pass", "number"),
}


@pytest.mark.parametrize("name", IN_THE_FORWARD)
def test_a_forward_that_goes_by_the_step_is_not_replayed(traced, name):
    change, number = IN_THE_FORWARD[name]
    trace = traced(f"""
        import types
        settings = types.SimpleNamespace(now={{"step": 0}})
        class Net(nn.Linear):
            calls = 0
            def forward(self, x, number):
                {change}
                if {number} == 30 and rank == 0:
                    dist.barrier()
                return super().forward(x)
        net = Net(4, 4).cuda()
        net.register_buffer("count", torch.tensor(0))
        model, optimizer = DDP(net, broadcast_buffers=False), torch.optim.SGD(net.parameters())
        for step in range(1, 40):
            net.told = settings.now["step"] = step
            model(torch.ones(2, 4).cuda(), step * {number == "number"}).sum().backward()
            optimizer.step()
        """)
    assert (
        codes(trace) == ["rank-mismatch"] and "step 30 forward barrier" in trace.errors[0].message
    )


STEP = "next(steps)"
FOREVER = {
    "for": f"for step in range(10**9):\n    {STEP}",
    "count": f"for step in itertools.count():\n    {STEP}",
    "while": f"step = 0\nwhile step < 10**9:\n    {STEP}\n    step += 1",
    "while or": f"step = 0\nwhile step < 10**9 or rank < 0:\n    {STEP}\n    if rank < 9: continue",
    "while true": f"step = 0\nwhile True:\n    {STEP}\n    if step is None:\n        raise OSError\n"
    "    if step > 10**9 and world > 0:\n        break",
    "epochs": f"for epoch in range(10**4):\n    for step in iter(range(10**5).__iter__().__next__, -1):\n"
    f"        {STEP}",
    "last in its block": "def train():\n    with torch.no_grad(), torch.enable_grad():\n"
    f"        while rank < 9:\n            {STEP}\ntrain()",
    "returns": "def train(step=0):\n    while True:\n        for _ in itertools.repeat(0, 7):\n"
    f"            {STEP}\n            if step > 10**9:\n                return\ntrain()",
    "generator": f"def train():\n    for _ in range(10**9):\n        yield {STEP}\n"
    "for step, loss in enumerate(train()):\n    pass",
}
ENDLESS = """
import itertools
model = DDP(nn.Linear(4, 4).cuda())
optimizer = torch.optim.SGD(model.parameters())
steps = iter(lambda: (model(torch.ones(4).cuda()).sum().backward(), optimizer.step()), 0)
"""


@pytest.mark.parametrize("name", FOREVER)
def test_a_loop_is_left_for_the_scripts_ending(traced, name):
    trace = traced(f"{ENDLESS}{FOREVER[name]}\nif rank == 0: dist.barrier()", until=10)
    assert codes(trace) == ["rank-mismatch"] and trace.reached == Reached(10, False)


def test_a_loop_with_no_way_out_is_said_to_be_unfinished(traced):
    trace = traced(f"{ENDLESS}while True:\n    {STEP}", until=10)
    assert not trace.findings and not trace.reached.ended
    assert trace.stopped_by == "meshtrace found no way out of the training loop"


def test_a_range_still_has_its_last_round(traced):
    text = f"{ENDLESS}for step in range(1, 10**6 + 1):\n    {STEP}\n    if step == 10**6 and rank:"
    assert codes(traced(f"{text} dist.barrier()", until=10)) == ["rank-mismatch"]


MEETS = """
model = DDP(nn.Linear(4, 4).cuda())
for step, loss in enumerate(losses(model, steps=200_000), 1):
    print("step", step)
    if step % 500 == 0:
        with torch.no_grad():
            model(torch.ones(4).cuda())
    if step == 1000 and rank == 0:
        torch.save(model.state_dict(), "step.pt")
torch.save(model.state_dict(), f"last{rank}.pt")
print("the end")
"""


def test_the_output_says_how_far_it_got(cli, script, tmp_path):
    script(MEETS)
    done = cli("trace", "-o", "t.json", "--", "torchrun", "--nproc-per-node", 2, "train.py")
    assert (
        "followed to step 1,000: evaluation at step 500, evaluation at step 1,000, "
        "save at step 1,000, save at the end, ended"
    ) in " ".join(done.out.split())
    assert "the end" in done.err and len(done.err.splitlines()) < 30
    (trace,) = meshtrace.read_traces(tmp_path / "t.json")
    assert trace.reached == Reached(1000, True) and Milestone("save", None) in trace.met
    assert trace.schedules[0].steps == 3 and not list(tmp_path.glob("*.pt"))


AFTER_EPOCHS = f"""{ENDLESS}
def run_epoch(step):
    while step % 6:
        {STEP}
        step += 1
for epoch in range(50):
    EPOCH
    with torch.no_grad():
        model(torch.ones(4).cuda())
    torch.save(model.state_dict(), f"last{{rank}}.pt")
"""


@pytest.mark.parametrize(
    ("epoch", "until", "steps"),
    [
        (f"for _ in [0] * 5: {STEP}", 4, [None]),
        (f"for _ in [0] * 5: {STEP}", 5, [5, None]),
        ("run_epoch(1)", 4, [None]),
        ("run_epoch(1)", 5, [5, None]),
    ],
    ids=["for, cut short", "for, at its end", "while, cut short", "while, at its end"],
)
def test_what_only_leaving_the_loop_brings_about_is_at_the_end(traced, epoch, until, steps):
    trace = traced(AFTER_EPOCHS.replace("EPOCH", epoch), until=until)
    assert trace.met == tuple(Milestone(what, n) for n in steps for what in ("evaluation", "save"))


def test_a_job_that_would_hang_has_not_ended(traced):
    trace = traced(
        MEETS.replace('print("step", step)', "step == 9 and rank and dist.barrier()"), until=20
    )
    assert codes(trace) == ["rank-mismatch"] and (trace.reached, trace.met) == (
        Reached(9, False),
        (),
    )


def test_following_changes_no_golden(traced):
    followed, stopped = traced(MEETS, until=20), traced(MEETS, until=0)
    assert followed.schedules == stopped.schedules and stopped.reached == Reached(3, False)


@pytest.mark.parametrize("until", [-1, 1.5, "9"])
def test_until_is_a_step(until):
    with pytest.raises(meshtrace.UsageError, match="until must be the number of a step"):
        meshtrace.job("torchrun train.py", until=until)


@pytest.mark.parametrize(
    ("ending", "is_the_jobs"),
    [
        ("torch.save(model.state_dict(), 'no/such/folder.pt')", True),
        ("model.save_pretrained('out')", True),
        ("torch.load('step_150000.pt')", False),
        ("assert step == 200_000", False),
    ],
)
def test_an_ending_that_fails(traced, ending, is_the_jobs):
    trace = traced(MEETS.replace('print("the end")', ending), until=8)
    assert codes(trace) == ["rank-failed"] * is_the_jobs and not trace.reached.ended
    assert (trace.stopped_by is None) == is_the_jobs
    assert trace.schedules[0].steps == 3


def test_an_upload_at_the_end_is_stopped_by_the_fence_and_is_no_finding(traced):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        ending = f"import socket; socket.create_connection({hub.getsockname()})"
        trace = traced(MEETS.replace('print("the end")', ending), until=8)
    assert not trace.findings and trace.stopped_by.startswith("the fence stopped a rank")


def test_a_failure_on_a_stand_in_is_not_the_jobs(traced):
    loop = "for step, loss in enumerate(losses(steps=40)):\n    if step == 20: "
    assert not traced(f"{loop}1 / (loss.item() - 1)").findings
    (error,) = traced(f"{loop}print(loss.item(), lr)").findings
    assert "NameError" in error.message and "after step 21" in error.message


def test_a_rank_that_has_joined_is_followed(traced):
    trace = traced("""
        model = DDP(nn.Linear(4, 4).cuda())
        with model.join():
            for _ in losses(model, steps=30 + 10 * rank): pass
        """)
    assert not trace.findings and trace.reached == Reached(40, True)


@pytest.mark.parametrize("epochs", [12, pytest.param(300, marks=pytest.mark.extra)])
def test_ranks_that_join_in_each_epoch_take_different_steps(traced, epochs):
    trace = traced(f"""
        model = DDP(nn.Linear(4, 4).cuda())
        optimizer = torch.optim.SGD(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        for epoch in range({epochs}):
            with model.join():
                for rows in (torch.randn(17 - rank, 4).cuda() + rank).split(2):
                    model(rows).sum().backward()
                    optimizer.step()
            scheduler.step()
        """)
    assert not trace.findings and trace.reached.step == min(9 * epochs, 1000)


def test_a_pipeline_by_hand_is_followed(traced):
    text = """
        model = nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(10**6):
            x = torch.ones(4, device="cuda")
            if rank:
                dist.recv(x, 0)
            out = model(x)
            if rank == 0 and step != SKIPPED:
                dist.send(out.detach(), 1)
            out.sum().backward()
            optimizer.step()
        """
    quiet = traced(text.replace("SKIPPED", "-1"), until=40)
    assert not quiet.findings and quiet.reached == Reached(40, True)
    assert codes(traced(text.replace("SKIPPED", "20").replace("10**6", "30"))) == ["rank-mismatch"]


def test_a_late_group_on_one_rank(traced):
    loop = "for step, _ in enumerate(losses(steps=30)):\n    if step == 20 and rank == 0: "
    assert "rank-mismatch" in codes(traced(f"{loop}dist.new_group([0])"))


def test_slow_steps_are_left_when_the_time_is_up(traced):
    loop = (
        "import time\nfor step, _ in enumerate(losses(steps=10**6)): time.sleep(0.1 * (step > 3))"
    )
    trace = traced(loop, timeout=6)
    assert trace.reached.ended and 3 < trace.reached.step < 40 and not trace.findings
    assert trace.stopped_by == "the time for following it was up"


def test_without_its_patch_no_update_is_replayed(script, tmp_path, monkeypatch):
    script(text_of("DDP(Net().cuda())", PLAIN))
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "replays")
    followed = run_of(tmp_path).reports(Followed)[0]
    assert followed.has_ended and not followed.replayed


@pytest.mark.long
def test_without_its_patch_no_sharded_model_can_be_moved(traced, monkeypatch):
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "tensor-swaps")
    trace = traced(text_of(*LOOPS["fsdp is moved to the host and back"]))
    assert "it has weakref" in str(trace)


def test_an_optimizer_counts_its_steps_through_a_load_and_a_reset(traced):
    text = """
        import copy
        model = DDP(nn.Linear(4, 4).cuda())
        optimizer, expected = torch.optim.Adam(model.parameters()), 0
        for step in range(40):
            model(torch.randn(2, 4, device="cuda") + rank).sum().backward()
            optimizer.step()
            expected += 1
            if step == 15:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            if step == 25:
                optimizer.state.clear()
                expected = 0
            if any(each["step"].item() != expected for each in optimizer.state.values()):
                dist.barrier() if rank == 0 else None
        """
    trace = traced(text)
    assert trace.reached == Reached(40, True) and not trace.errors


def test_what_is_known_is_told_while_ranks_go_on(traced, monkeypatch, capfd):
    monkeypatch.setattr("meshtrace.tracing.teams.simulated._PREVIEW_SECONDS", -1)
    traced("""
        for loss in losses(steps=50):
            dist.all_reduce(loss), loss.item()
        """)
    told = [line for line in capfd.readouterr().err.splitlines() if "note: " in line]
    assert [line.partition("train ")[2] for line in told] == [
        f"has 2 collectives a step, and no error so far. Now {doing}."
        for doing in ("trying other values", "following its loop")
    ]


def test_the_step_that_is_reached_is_that_of_the_rank_that_fails(traced):
    trace = traced("""
        for step, _ in enumerate(losses(steps=50), 1):
            if step == 20 and rank == 1:
                raise KeyError("late")
        """)
    assert [each.code for each in trace.errors] == ["rank-failed"]
    assert trace.reached == Reached(20, False)
