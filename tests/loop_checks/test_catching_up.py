"""After a loop is cut short, an estimate needs the script's counts as the real job has them."""

import pytest

import meshtrace
from meshtrace.reports.estimate_text import headlines

JOB = """
import itertools, types
from torch.utils.data import DataLoader
model, step, tokens, BIG = nn.Linear(16, 2**16).cuda(), 0, 0, 400_000
optimizer = torch.optim.SGD(model.parameters())
def train(rows=8, in_chunks=False):
    global step, tokens
    for x in torch.randn(rows, 16, device="cuda").chunk(8 if in_chunks else 1):
        model(x).sum().backward()
    optimizer.step()
    step += 1
    tokens += 4096
def run(n):
    for _ in range(n): train()
"""


def estimate(script, text):
    job = meshtrace.job(
        "torchrun --nproc-per-node 1 train.py", cwd=script(JOB + text).parent, until=12
    )
    return meshtrace.estimate(job, "h100-sxm")


#: Each sets ``got`` to counts that are worked out by hand on the right.
COUNTS = {
    "a range": ("run(2000); got = step, tokens", (2000, 2000 * 4096)),
    "stages": ("run(2000); run(500); run(70); got = step", 2570),
    "epochs": (
        """
done = 0
for epoch in range(10):
    for x in DataLoader(range(300)): train()
    done += 1
got = done, step""",
        (10, 3000),
    ),
    "short epochs": ("for epoch in range(100): run(5)\ngot = step", 500),
    "a while loop": ("while step < 2000: train()\ngot = step", 2000),
    "a limit": (
        """
for epoch in range(10):
    for x in DataLoader(range(300)):
        if step >= 1000: break
        train()
got = step""",
        1000,
    ),
    "a list of stages": ("for n in (2000, 30, 500): run(n)\ngot = step", 2530),
    "variables of every kind": (
        """
class Trainer:
    seen = 0
    def fit(self):
        self.seen, own, shared, state = 0, 0, 0, {"n": 5}
        def count():
            nonlocal shared
            shared += 2
        for i in range(900):
            train(); count()
            self.seen += len("abc"); own = own + 1; state["n"] += 1
        return self.seen, own, shared, state["n"]
got = Trainer().fit()""",
        (2700, 900, 1800, 905),
    ),
    "a count with a cap does not pass it": (
        """
length = 8
for _ in range(2000):
    train()
    if length < 4096: length += 8
got = length <= 4096""",
        True,
    ),
    "a generator": (
        """
def logged(items):
    for each in items: yield each
own = 0
for epoch in range(8):
    for x in logged(DataLoader(range(250))):
        train()
        own += 1
got = own""",
        2000,
    ),
    "variables of the same name": (
        """
class Stage:
    def __init__(self): self.n = 0
    def fit(self):
        while self.n < 900:
            train()
            self.n += 1
            self.evaluate()
    def evaluate(self):
        for n in range(2): pass
first, second = Stage(), Stage()
first.fit()
got = first.n, second.n""",
        (900, 0),
    ),
    "a gain at milestones is no rate": (
        """
rows = 8
for i in range(2000):
    train()
    if i in [4, 6, 8]: rows += 8
got = rows""",
        32,
    ),
    "a place that wraps around is left alone": (
        """
place = 0
for _ in range(2000):
    train()
    place += 1
    if place == 100: place = 0
got = place < 100""",
        True,
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(e, marks=() if e == "epochs" else pytest.mark.long) for e in COUNTS]
)
def test_counts_are_those_of_the_real_job(script, name):
    text, wanted = COUNTS[name]
    trace = estimate(script, f"{text}\nassert got == {wanted!r}, got")
    assert trace.reached.ended and not trace.findings, trace.stopped_by


@pytest.mark.parametrize(("switch", "fits"), [(2000, True), (2050, False)])
def test_a_later_stage_takes_the_real_branch(script, switch, fits):
    trace = estimate(script, f"run(2000)\nfor _ in range(100): train(BIG, step // {switch})")
    assert trace.estimate.fits == fits and trace.estimate.uncounted is None


@pytest.mark.long
@pytest.mark.parametrize(
    "loop",
    [
        "for _ in range(3000): train(BIG if step > 2000 else 8)",
        "while step < 3000: train(8 + step * BIG // 3000)",
        "for i, _ in enumerate(DataLoader(range(3000))): train(8 + i * BIG // 3000)",
        "while step < 3000:\n    for _ in DataLoader(range(100)): train(BIG if step > 2000 else 8)",
    ],
)
@pytest.mark.every(1)
def test_a_change_after_the_followed_steps_is_seen_in_the_last_ones(script, loop):
    assert [each.code for each in estimate(script, loop).errors] == ["out-of-memory"]


def test_a_switch_that_was_skipped_makes_no_error(script):
    text = """
chunks = False
for i in range(3000):
    train()
    if i == 2000: chunks = True
for _ in range(100): train(BIG, chunks)"""
    trace = estimate(script, text)
    assert [(each.code, each.severity) for each in trace.findings] == [("out-of-memory", "warning")]
    assert (trace.estimate.uncounted.cause, trace.estimate.uncounted.step) == ("branch", 2001)


UNKNOWN = "for _ in itertools.takewhile(lambda n: n < 2000, itertools.count()): train()\n"


@pytest.mark.long
def test_after_a_loop_of_unknown_length_later_steps_are_not_counted(script):
    trace = estimate(script, UNKNOWN + "for _ in range(100): train(BIG, step >= 2000)")
    assert [(each.code, each.severity) for each in trace.findings] == [("out-of-memory", "warning")]
    assert trace.estimate.uncounted.needed_bytes > 90 << 30 > trace.estimate.peak_bytes
    verdict, why, *_ = headlines(trace)
    assert "fits so far" in verdict and f"at {trace.estimate.uncounted.source}" in why


@pytest.mark.long
def test_the_scripts_ending_is_counted_nevertheless(script):
    trace = estimate(script, UNKNOWN + "torch.empty(BIG, 2**16, device='cuda')")
    assert [each.code for each in trace.errors] == ["out-of-memory"]


ON_TWO_RANKS = {
    "a count": """
items = range(2000) if rank else itertools.takewhile(lambda n: n < 2000, itertools.count())
for _ in iter(list(items)) if rank else items: train()
if step > 1000: dist.barrier()""",
    "a progress bar": """
from tqdm import tqdm
for i in range(2000) if rank else tqdm(range(2000)):
    train()
    if i % 100 == 99: dist.barrier()""",
    "a later stage": """
run(500)
for i, _ in enumerate(range(500) if rank else filter(None, [1] * 500)):
    train()
    if i % 100 == 99: dist.barrier()""",
}


@pytest.mark.long
@pytest.mark.parametrize("text", ON_TWO_RANKS.values(), ids=ON_TWO_RANKS)
def test_ranks_whose_loops_are_of_two_kinds_get_no_error(script, text):
    job = meshtrace.job(
        "torchrun --nproc-per-node 2 train.py", cwd=script(JOB + text).parent, until=12
    )
    assert not meshtrace.estimate(job, "h100-sxm").errors


@pytest.mark.long
@pytest.mark.parametrize(("kept", "step"), [("out.detach()", 2001), ("out.sum().item()", None)])
def test_a_leak_that_begins_in_the_skipped_steps_is_named(script, kept, step):
    text = f"""
bank = []
for i in range(9000):
    (out := model(torch.randn(8, 16, device="cuda"))).sum().backward(); optimizer.step()
    if i >= 2000: bank.append({kept})"""
    uncounted = estimate(script, text).estimate.uncounted
    assert (uncounted and uncounted.step) == step
