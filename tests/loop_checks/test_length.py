"""A leak runs out of memory only if the job lasts that long, so its length must be known."""

import re

import pytest
from pytest import approx

import meshtrace

#: It leaks 1 MiB a step, which fills the GPU at about step 80,000.
JOB = """
import itertools, math, time, types
from torch.utils.data import DataLoader, IterableDataset, Sampler
model, kept, step, epoch, N = nn.Linear(4, 2**16).cuda(), [], 0, 0, {thousands} * 1000
optimizer, rows = torch.optim.SGD(model.parameters()), torch.zeros(4000, 4)
loader, args = DataLoader(rows, 4), types.SimpleNamespace(steps=N, epochs=N // 1000, off=-1)
def train():
    global step
    (out := model(torch.randn(4, 4).cuda())).sum().backward()
    optimizer.step()
    kept.append(out.detach())
    step += 1
"""
#: Each has N steps.
LOOPS = {
    "a trainer's test": """
class Trainer:
    state = types.SimpleNamespace(finished=0)
    @property
    def limit(self):
        if args.steps is None:
            return math.inf
        return args.steps
    def goes_on(self):
        is_over = self.state.finished >= self.limit
        return not is_over
    def run(self):
        while self.goes_on():
            train()
            self.state.finished += 1
Trainer().run()""",
    "epochs in a while loop": """
while epoch < args.epochs:
    for x in loader: train()
    epoch += 1""",
    "a limit for each epoch": """
for epoch in range(N // 500):
    for i, x in enumerate(loader):
        if i == 500: break
        train()""",
    "or something unknown": """
while True:
    train()
    if os.path.exists("stop") or (args.steps and step >= args.steps): break""",
    "a flag": """
done = False
while not done:
    for x in loader:
        train()
        if step == args.epochs * len(loader):
            done = True
            break""",
    "a flag that is worked out": """
for number in itertools.count(1):
    is_last = number == N
    train()
    if is_last: break""",
    "a callback's flag": """
class Stopper:
    def on_step(self, control):
        if step >= N: control.should_stop = True
class Trainer:
    def __init__(self):
        self.callbacks, self.control = [Stopper()], types.SimpleNamespace(should_stop=False)
    def run(self):
        for _ in range(10**9):
            train()
            for each in self.callbacks: getattr(each, "on_step")(self.control)
            if self.control.should_stop: break
Trainer().run()""",
    "epochs without an end": """
for epoch in itertools.count(1):
    for x in loader: train()
    if epoch >= args.epochs: sys.exit()""",
    "a sampler of one's own": """
class Own(Sampler):
    def __iter__(self): return iter(range(2000))
    def __len__(self): return 2000
for epoch in range(N // 500):
    for x in DataLoader(rows, 4, sampler=Own()): train()""",
    "short epochs of a stream": """
class Stream(IterableDataset):
    def __iter__(self): return iter(rows[:5].unbind())
for epoch in range(N // 5):
    for x in DataLoader(Stream()): train()""",
    "a generator": """
def batches():
    for epoch in range(args.epochs):
        for x in loader: yield x
for i, x in enumerate(batches()): train()""",
    "accumulation": """
for epoch in range(N // 250):
    for i, x in enumerate(loader):
        if i % 4 == 3: train()""",
    "tokens": """
tokens = 0
while tokens < 4096 * N:
    train()
    tokens += 4096""",
    "a limit that is off": """
for _ in range(N):
    train()
    if step == args.off or 0 < args.off <= step: break""",
    "a retry around the loop": """
while True:
    for _ in range(N): train()
    break""",
    "an early stop that may never come": """
for _ in range(N):
    train()
    loss = kept[-1].sum().item()
    if step > 5000 and loss < 2: break""",
    "a countdown": """
while True:
    train()
    N -= 1
    if not N: break""",
    "a countdown past 0": """
N -= 1
while N >= 0:
    N -= 1
    train()""",
    "a countdown of epochs": """
left = args.epochs
while left:
    for x in loader: train()
    left -= 1""",
    "a countdown in each epoch": """
for epoch in range(N // 5000):
    left = 5000
    while left > 0:
        left -= 1
        train()""",
    "a break that ends one epoch": """
for epoch in range(args.epochs):
    for x in loader:
        train()
        if step == 5000: break""",
    "a break that is passed on": """
for epoch in range(10**6):
    for x in loader:
        train()
        if step == N: break
    else: continue
    break""",
    "two calls": """
def run(n):
    for _ in range(n): train()
run(20_000)
run(N - 20_000)""",
    "a call that has ended": """
def run(n):
    for _ in range(n): train()
run(10)
run(N - 10)""",
    "a call that ends at the cut": """
def run(n):
    for _ in range(n): train()
run(12)
run(N - 12)""",
    "a warm-up, and a test of all steps": """
for _ in range(20_000): train()
while step < N: train()""",
    "two calls that count their own steps": """
def run(n):
    done = 0
    while done < n:
        train()
        done += 1
run(20_000)
run(N - 20_000)""",
    "two calls that test all steps": """
def run(last):
    while step < last: train()
run(20_000)
run(N)""",
    "two calls in a retry": """
def run(n):
    for _ in range(n): train()
while True:
    run(20_000)
    run(N - 20_000)
    break""",
    "two loops in an epoch": """
for epoch in range(N // 2500):
    for _ in range(500): train()
    for _ in range(2000): train()""",
    "a list of stages": """
for length in (2000, N - 5000, 3000):
    for _ in range(length): train()""",
    "many stages": """
for length in [1000] * 9 + [N - 9000]:
    for _ in range(length): train()""",
    "stages that grow": """
for length in range(N // 6, N // 2 + 1, N // 6):
    for _ in range(length + (N % 6 if length == N // 6 else 0)): train()""",
    "stages of settings": """
def run(settings):
    epochs = settings["epochs"]
    for epoch in range(epochs):
        for i, x in enumerate(settings["loader"]): train()
half = DataLoader(rows, 8)
for name, each in {"a": dict(epochs=4, loader=half), "b": dict(epochs=N // 1000 - 2, loader=loader)}.items():
    run(each)""",
    "stages that test all steps": """
for stage in [types.SimpleNamespace(until=n) for n in (500, 20_000, N)]:
    while step < stage.until: train()""",
    "stages that count their own steps": """
def run(n):
    done = 0
    while True:
        train()
        done += 1
        if done >= n: break
for n in (3000, N - 4000, 1000): run(n)""",
    "stages under one limit": """
for length in (2000, 50_000, 10**6):
    for _ in range(length):
        if step >= N: break
        train()""",
    "stages by their number": """
for number in range(2):
    for _ in range([2000, N - 2000][number]): train()""",
}
QUICK = ("a trainer's test", "two calls")


def lengths(path, command="torchrun --nproc-per-node 1 train.py"):
    """Return the job's length as each error gives it."""
    trace = meshtrace.estimate(meshtrace.job(command, cwd=path.parent, until=12), "h100-sxm")
    assert {each.code for each in trace.findings} - {"out-of-memory"} == {"memory-grows"}
    return [re.search(r"job has about (\S+) steps|not known", e.message)[1] for e in trace.errors]


def severity(path):
    job = meshtrace.job("torchrun --nproc-per-node 1 train.py", cwd=path.parent, until=12)
    (found,) = (
        e for e in meshtrace.estimate(job, "h100-sxm").findings if e.code == "out-of-memory"
    )
    assert "may end before that" in found.message
    return found.severity


def full_step(path):
    job = meshtrace.job("torchrun --nproc-per-node 1 train.py", cwd=path.parent, until=12)
    growth = meshtrace.estimate(job, "h100-sxm").estimate.ranks[0].growth
    return growth and growth.full_at


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in LOOPS]
)
def test_only_a_job_that_lasts_runs_out(script, name):
    assert lengths(script(JOB.format(thousands=70) + LOOPS[name])) == []
    (said,) = lengths(script(JOB.format(thousands=90) + LOOPS[name]))
    assert int(said.replace(",", "")) == approx(90_000, abs=1)


@pytest.mark.long
def test_a_job_without_an_end_runs_out(script):
    loop = (
        "while True:\n    for i, x in enumerate(loader):\n        train()\n        if i > 99: break"
    )
    assert lengths(script(JOB.format(thousands=1) + loop)) == [None]


@pytest.mark.long
@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(int(open(name).read())): train()",
        "for i in range(2000):\n        if i % len(name) == 0: train()",
        "end = step + len(name) * 1000\n    while step < end: train()",
    ],
)
def test_stages_whose_lengths_cannot_be_read_give_a_warning(script, tmp_path, body):
    (tmp_path / "a").write_text("2000")
    loop = f"for name in ('a', 'b' * 90):\n    {body}"
    assert severity(script(JOB.format(thousands=90) + loop)) == "warning"


@pytest.mark.long
def test_a_leak_that_fills_the_gpu_before_such_stages_is_an_error(script):
    loop = "for name in ('90000', '5'):\n    for _ in range(int(name)): train()"
    assert severity(script(JOB.format(thousands=90) + loop)) == "error"


@pytest.mark.long
def test_several_stages_with_time_limits_give_a_warning(script):
    stages = """
def run(seconds):
    start = time.time()
    while time.time() - start < seconds: train()
run(600); run(300)"""
    assert severity(script(JOB.format(thousands=90) + stages)) == "warning"


#: Each ends after LIMIT seconds.
CLOCKS = {
    "a test": "start = time.time()\nwhile time.time() - start < LIMIT: train()",
    "a deadline": """
from datetime import datetime, timedelta
end = datetime.now() + timedelta(minutes=LIMIT / 60)
for _ in range(10**9):
    train()
    if step % 10 == 0 and datetime.now() > end: break""",
    "ranks agree": """
from time import monotonic
start = monotonic()
def is_late():
    hours = (monotonic() - start) / 3600
    return hours >= LIMIT / 3600
while True:
    train()
    flag = torch.tensor([is_late()], device="cuda").float()
    dist.all_reduce(flag)
    if flag.item() > 0: break""",
    "a timer": """
import datetime
class Timer:
    start = datetime.datetime.now()
    @property
    def spent(self): return (datetime.datetime.now() - self.start).seconds
timer = Timer()
for i in itertools.count():
    train()
    if i % 4 == 0:
        stop = torch.tensor(int(timer.spent > LIMIT))
        if stop.item(): break""",
    "a sum": """
total = 0.0
while True:
    t0 = time.perf_counter()
    train()
    spent = time.perf_counter() - t0
    if step > 3: total += 1000 * spent
    if total >= 1000 * LIMIT: break""",
}
#: A step of this takes a good part of a second.
SLOW = "large = torch.empty(2**14, 2**14, device='cuda')\nmodel.register_forward_hook(lambda *_: [large @ large] and None)\n"


@pytest.mark.parametrize(
    "name", [pytest.param(e, marks=() if e == "ranks agree" else pytest.mark.long) for e in CLOCKS]
)
def test_a_job_that_stops_by_the_clock(script, name):
    def path(seconds):
        return script(JOB.format(thousands=1) + SLOW + CLOCKS[name].replace("LIMIT", str(seconds)))

    job = meshtrace.job("torchrun --nproc-per-node 1 train.py", cwd=path(600).parent, until=12)
    trace = meshtrace.estimate(job, "h100-sxm")
    assert [each.code for each in trace.findings] == ["memory-grows"]
    (said,) = lengths(path(round(90_000 * trace.estimate.step_seconds)))
    assert int(said.replace(",", "")) == approx(90_000, rel=0.002)


@pytest.mark.long
def test_a_clock_that_is_read_only_after_each_epoch(script):
    loop = """start = time.time()
for epoch in range(9):
    for _ in range(90_000): train()
    if time.time() - start > 600: break"""
    assert lengths(script(JOB.format(thousands=1) + SLOW + loop)) == ["90,000"]


@pytest.mark.long
def test_a_timeout_for_each_step_does_not_end_a_job(script):
    loop = "while True:\n    t0 = time.time(); train()\n    if time.time() - t0 > 60: break"
    assert lengths(script(JOB.format(thousands=1) + SLOW + loop)) == [None]


@pytest.mark.long
@pytest.mark.parametrize(
    ("then", "full_at"),
    [
        ("run(90_000)", 80_000),
        ("kept.clear(); run(70_000)", None),
        ("kept.clear(); run(90_000)", 100_000),
        ("run(90_000, keeps=False)", None),
        ("run(5000, keeps=False); run(90_000)", 85_000),
    ],
)
def test_a_later_stage_counts_as_far_as_it_leaks(script, then, full_at):
    stages = f"""
def run(n, keeps=True):
    for _ in range(n):
        train()
        keeps or kept.pop()
run(20_000)
{then}"""
    assert full_step(script(JOB.format(thousands=1) + stages)) == (
        full_at and approx(full_at, abs=500)
    )


TRAINER = """
from transformers import Trainer, TrainingArguments
class Net(nn.Linear):
    def forward(self, x):
        return {{"loss": super().forward(x).sum()}}
class Leaking(Trainer):
    kept = []
    def training_step(self, *args):
        self.kept.append(torch.ones(2**18, device="cuda"))
        return super().training_step(*args)
arguments = TrainingArguments("out", per_device_train_batch_size=1, report_to="none", {length})
Leaking(Net(4, 4), arguments, train_dataset=[{{"x": torch.ones(4)}}] * 45_000).train()
"""


@pytest.mark.stacks
@pytest.mark.parametrize(
    ("length", "said"),
    [
        ("max_steps=70_000", []),
        ("max_steps=85_000", ["85,000"]),
        ("num_train_epochs=2", ["90,000"]),
    ],
)
def test_the_trainer_stops_in_the_middle_of_an_epoch(script, length, said):
    path = script(TRAINER.format(length=length), header="import torch\nfrom torch import nn\n")
    assert lengths(path) == said


LIGHTNING = """
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.kept = nn.Linear(4, 4), []
    def training_step(self, batch):
        self.kept.append(torch.ones(2**18, device="cuda"))
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
trainer = L.Trainer(max_epochs=90_000 // {steps}, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn({steps}, 4)))
"""


@pytest.mark.stacks
@pytest.mark.parametrize("steps", [2, 5, 8])
def test_lightnings_short_epochs(script, steps):
    path = script(LIGHTNING.format(steps=steps), header="import torch\nfrom torch import nn\n")
    (said,) = lengths(path, "python train.py")
    assert int(said.replace(",", "")) == approx(90_000, abs=1)


@pytest.mark.long
@pytest.mark.parametrize(("rows", "steps", "full_at"), [(16, 20_000, 35_000), (1, 200_000, None)])
def test_a_later_stage_leaks_at_its_own_pace(script, rows, steps, full_at):
    stages = f"""
def run(rows, steps):
    for _ in range(steps):
        (out := model(torch.randn(rows, 4).cuda())).sum().backward()
        optimizer.step()
        kept.append(out.detach())
run(4, 20_000)
run({rows}, {steps})"""
    assert full_step(script(JOB.format(thousands=1) + stages)) == (
        full_at and approx(full_at, abs=500)
    )


@pytest.mark.stacks
def test_lightnings_time_limit(script):
    def said(limit):
        text = LIGHTNING.format(steps=50).replace("max_epochs=90_000 // 50", f"max_time={limit}")
        return lengths(
            script(text, header="import torch\nfrom torch import nn\n"), "python train.py"
        )

    (day,), (days,) = (said({"days": n}) for n in (1, 3))
    assert int(days.replace(",", "")) == approx(3 * int(day.replace(",", "")), rel=0.01)
