"""An evaluation or a save that lies in the skipped steps is named."""

import pytest

import meshtrace
from meshtrace.reports.estimate_text import headlines
from meshtrace.reports.text import reach_lines
from tests.builders import codes

JOB = """
import numpy
model = DDP(nn.Linear(4, 4).cuda())
optimizer = torch.optim.SGD(model.parameters())
def loss_of(rows=2):
    return model(torch.randn(rows, 4, device="cuda") + rank).sum()
def train():
    loss_of().backward()
    optimizer.step()
@torch.no_grad()
def measure():
    dist.all_reduce(loss_of())
def store():
    if rank == 0:
        torch.save(model.state_dict(), "last.pt")
    dist.barrier()
"""
RANGE = "for step in range(1, 300):\n    train()\n"
WHILE = "step = 0\nwhile step < 300:\n    train()\n    step += 1\n"
EPOCHS = "for epoch in range(12):\n    for i, _ in enumerate([0] * 50):\n        train()\n"
#: The line that is to be named ends with what it waits with, and the step at which that comes.
SKIPPED = {
    "an evaluation": RANGE + "    if step % 200 == 0:  # evaluation 200\n        measure()",
    "a save": WHILE + "    if step % 200 == 0:  # save 200\n        store()",
    "epochs": EPOCHS + "    if (epoch + 1) % 5 == 0:  # evaluation 250\n        measure()",
    "within an epoch": EPOCHS + "        if (i + 1) % 40 == 0:  # save 40\n            store()",
    "one rank's call of what all call at the end": RANGE
    + "    if rank == 0 and step % 200 == 0:  # save 200\n        store()\nstore()",
    "a function that training calls too": RANGE
    + "    if step % 200 == 0:  # evaluation 200\n        with torch.no_grad():\n            loss_of()",
    "with gradients": RANGE + "    if step == 200:  # evaluation 200\n        model.eval(); loss_of()",
    "a second evaluation": RANGE + "    if step % 5 == 0:\n        measure()\n"
    "    if step % 200 == 0:  # evaluation 200\n        with torch.no_grad():\n"
    "            model(torch.randn(9, 4).cuda())",
    "only at the start": "for step in range(300):\n    if step % 200 == 0:  # evaluation 200\n"
    "        measure()\n    train()",
    "an early return": "def maybe():\n    if step % 200:  # evaluation 200\n        return\n"
    "    measure()\n" + RANGE + "    maybe()",
    "a flag": RANGE + "    is_due = step % 200 == 0\n    if is_due:  # save 200\n        store()",
    "after a warm-up": WHILE + "    if step >= 200 and step % 5 == 0:  # save 200\n        store()",
    "micro-batches": "for i in range(1200):\n    loss_of().backward()\n    if i % 4 == 3:\n"
    "        optimizer.step()\n    if (i + 1) % 800 == 0:  # evaluation 200\n        measure()",
}  # fmt: skip
QUIET = {
    "it is followed": RANGE + "    if step % 10 == 0:\n        measure(); store()",
    "beyond the job": WHILE + "    if step % 400 == 0:\n        measure()",
    "beyond the epoch": EPOCHS + "        if (i + 1) % 60 == 0:\n            measure()",
    "beyond the epochs": EPOCHS + "    if (epoch + 1) % 13 == 0:\n        measure()",
    "also in the last step": RANGE + "    if step % 200 == 0 or step == 299:\n        store()",
    "also in the last epoch": EPOCHS + "    if (epoch + 1) % 6 == 0:\n        measure()",
    "also after the loop": RANGE + "    if step % 200 == 0:\n        measure(); store()\n"
    "measure(); store()",
    "turned off": "on = False\n" + RANGE + "    if on and step % 200 == 0:\n        measure()",
    "a log": RANGE + "    if step % 200 == 0:\n        numpy.save('a', [eval('1')]); print(step)",
    "a count of rare things": "bad = 0\n" + RANGE + "    if step < 0:\n        bad += 1\n"
    "    if bad == 3:\n        store()",
}  # fmt: skip


@pytest.mark.parametrize("name", SKIPPED)
def test_its_line_and_its_step_are_named(traced, tmp_path, name):
    (found,) = traced(JOB + SKIPPED[name], until=20).unreached
    line = (tmp_path / "train.py").read_text().split("\n")[int(found.source.split(":")[1]) - 1]
    what, step = line.split("# ")[1].split()
    assert (found.what, found.step) == (what, pytest.approx(int(step), abs=1))


@pytest.mark.parametrize("name", QUIET)
def test_a_twin_is_quiet(traced, name):
    trace = traced(JOB + QUIET[name], until=20)
    assert (trace.unreached, codes(trace), trace.reached.ended) == ((), [], True)


def test_the_advice_finds_the_hang(traced):
    text = JOB + SKIPPED["one rank's call of what all call at the end"]
    trace = traced(text, until=20)
    assert codes(trace) == []
    assert reach_lines(trace)[-1] == (
        f"note  train: the save at {trace.unreached[0].source} comes near step 200, and was not "
        "run. To check it, raise --until past that step, or make it come sooner."
    )
    assert codes(traced(text, until=201)) == ["rank-mismatch"]


@pytest.mark.parametrize(
    ("call", "until", "verdict"),
    [("measure", 20, "fits so far"), ("measure", 201, "does not fit"), ("store", 20, "fits")],
)
def test_an_estimate_waits_for_an_evaluation(script, call, until, verdict):
    text = JOB.replace("reduce(loss_of())", "reduce(loss_of(2**32))") + RANGE
    folder = script(f"{text}    if step % 200 == 0:\n        {call}()").parent
    job = meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=folder, until=until)
    assert headlines(meshtrace.estimate(job, "h100-sxm"))[0].startswith(f"memory  {verdict}:")
