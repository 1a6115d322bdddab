"""An estimate says when the skipped steps would do something that no step which ran has done."""

import runpy

import pytest

from tests.loop_checks.cutting import run_and_cut

pytestmark = pytest.mark.every(1)


@pytest.fixture
def named_line(tmp_path):
    def named(text):
        (path := tmp_path / "job.py").write_text(text)
        _, lag = run_and_cut(path, 50)
        return lag and (lag.why.cause, text.split("\n")[int(lag.why.source.split(":")[-1]) - 1])

    return named


RANGE = "for step in range(5000):\n    update(rows)\n"
WHILE = "step = 0\nwhile step < 5000:\n    update(rows)\n    step += 1\n"
ENDLESS = "step = 0\nwhile True:\n    update(rows)\n    step += 1\n    if work() > 1: break\n"
EPOCHS = "for epoch in range(20):\n    for x in [0] * 300:\n        update(rows)\n"
#: The line that is to be named ends with the cause.
GAPS = {
    "once": RANGE + "    if step == 2000:  # branch\n        work()",
    "a window": RANGE + "    work(9 if 2000 <= step < 3000 else 1)  # branch",
    "the middle of three": RANGE + """\
    if step < 2000: work(1)
    elif step < 3000: work(9)  # branch
    else: work(2)""",
    "in a while loop": WHILE + "    if step == 2000:  # branch\n        rows = 64",
    "an else": WHILE + "    if step != 2000:  # branch\n        pass\n    else:\n        work()",
    "a match": EPOCHS + "    match epoch:\n        case 5:  # branch\n            rows = 64",
    "a dict's get": "sizes = {900: 64, 2000: 8}\n" + RANGE + "    rows = sizes.get(step, rows)  # branch",
    "a size by a trainer's count": RANGE + "    rows = 8 * (1 + trainer.global_step)  # count",
    "stages in a generator": "def batches():\n    for size in (8, 64):  # branch\n"
    "        for _ in range(900):\n            yield size\nfor rows in batches():\n    update(rows)",
    "a size, in a loop with no end": ENDLESS + "    rows = 8 * step  # count",
    "in a function named after a save": "def thaw():\n    work()\ndef train_and_save():\n"
    "    for step in range(5000):\n        update()\n        if step == 2000:  # branch\n"
    "            thaw()\ntrain_and_save()",
    "a size that rises and falls": "import numpy\n" + RANGE
    + "    rows = int(numpy.interp(step, [0, 900, 5000], [8, 64, 8]))  # count",
    "a peak in a table": "import bisect\n" + RANGE
    + "    rows = [8, 64, 8][bisect.bisect([900, 2000], step)]  # count",
    "no if": EPOCHS + "    trainer.ckpt = not 5 <= epoch < 15  # branch",
    "a list of sizes": EPOCHS + "    rows = [8, 64, 8, 8][epoch // 5]  # branch",
    "a dict of sizes": "sizes = {0: 8, 5: 64, 18: 8}\n" + EPOCHS
    + "    if epoch in sizes:\n        rows = sizes[epoch]  # branch",
    "a ramp by a trainer's count": RANGE + "    rows = min(8 + trainer.global_step, 999)  # branch",
    "a limit that cannot be read": RANGE + "    if step == work():  # branch\n        rows = 64",
    "a name with lr in it": "def thaw_and_reset_lr():\n    trainer.lr_size = 9\n" + EPOCHS
    + "    if epoch == 5:  # branch\n        thaw_and_reset_lr()",
    "before a break": "for epoch in range(20):\n    for x in [0] * 300:\n        update(rows)\n"
    "        if trainer.global_step == 2000:  # branch\n            rows = 64\n            break",
    "a float that is a size": "scale = 0.5\n" + EPOCHS + "    rows = int(8 * scale)\n"
    "    if epoch == 5:  # branch\n        scale = 1.0",
    "a float that rises": "done = 0.0\n" + RANGE + "    done += 1 / 5000  # count\n    work(done > 0.9)",
    "a setting, now and then": "trainer.ckpt = False\n" + RANGE
    + "    if step % 3000 == 2999:  # branch\n        trainer.ckpt = True",
    "a flag": RANGE + "    is_due = step == 2000\n    if is_due:  # branch\n        work()",
    "an early return": "def grow(n):\n    if n != 2000:  # branch\n        return\n    work()\n"
    + WHILE + "    grow(step)",
    "an epoch": EPOCHS + "    if epoch == 5:  # branch\n        work()",
    "a round": EPOCHS.replace("epoch", "n") + "    if n == 5:  # branch\n        work()",
    "a trainer's count": RANGE + "    if trainer.global_step > 2000:  # branch\n        work()",
    "a trainer's count, afterwards": RANGE + "if trainer.global_step > 2000:  # branch\n    work()",
    "in a later stage": "for i in range(900): update()\n" + RANGE
    + "    if step == 2000:  # branch\n        work()",
    "an evaluation that is printed": RANGE + "    if step == 2000:  # branch\n        print(work())",
    "a cap": RANGE + "    if rows < 4096:\n        rows += 8  # count",
    "a cap by min": RANGE + "    rows = min(rows + 8, 4096)  # branch",
    "doubling": RANGE + "    if step % 1000 == 999:\n        rows *= 2  # count",
    "each epoch": EPOCHS + "    rows = rows * 2  # count",
    "now and then": "n = 0\n" + RANGE + "    if step % 10 == 0:\n        n += 1  # count\n"
    "work(n)",
    "a countdown": "n = 2000\n" + RANGE + "    n -= 1  # count\n    work(n <= 0)",
}  # fmt: skip
QUIET = {
    "nothing": RANGE,
    "a table that only rises": "import bisect\n" + RANGE
    + "    rows = [8, 16, 64][bisect.bisect([900, 2000], step)]",
    "a size that only rises": "import math\n" + RANGE + "    rows = int(8 + math.sqrt(step))",
    "seen in a while loop's last steps": WHILE + "    if step >= 2000:\n        rows = 64",
    "seen in an enumerate's": "for i, x in enumerate([0] * 5000):\n    update(64 if i > 2000 else 8)",
    "a ramp that is seen": WHILE + "    rows = min(8 + step, 999)",
    "sizes that rise": EPOCHS + "    rows = [8, 16, 32, 64][epoch // 5]",
    "a save": "def save_all():\n    work()\n" + RANGE
    + "    if step == 2000:\n        save_all()\n        trainer.save(trainer.state_dict())",
    "a timer": "import time\nspent = 0\n" + RANGE + "    if step == 100:\n        spent = 0\n"
    "        began = time.perf_counter()\n    print(1 if step < 101 else spent)",
    "a weight of a loss": "weight = 0.0\n" + RANGE + "    work(weight * 2)\n    weight += 0.001",
    "a flag for the log": RANGE + "    is_due = step == 2000\n    if is_due:\n        print(step)",
    "the last batch": "trainer.n = [0] * 5000\nfor i, x in enumerate(trainer.n):\n    update()\n"
    "    if i == len(vars(trainer)['n']) - 1:\n        work()",
    "an evaluation": RANGE + "    if step % 3000 == 2999:\n        work()",
    "seen in the last round": RANGE + "    if step >= 2000:\n        rows = 64",
    "seen in the last epoch": EPOCHS + "        if epoch >= 5:\n            work()",
    "seen after the last epoch": EPOCHS + "    if epoch >= 5:\n        work()",
    "the last epoch": EPOCHS + "    if epoch == 19:\n        work()",
    "seen in the followed steps": WHILE + "    if step == 20:\n        work()",
    "beyond the job": WHILE + "    if step == 9000:\n        work()",
    "beyond the epochs": EPOCHS + "    if epoch == 50:\n        work()",
    "the last step": RANGE + "    if step == 4999:\n        work()",
    "a way out": "step = 0\nwhile True:\n    update()\n    step += 1\n    if step > 5000:\n"
    "        work()\n        break",
    "a setting": "on = False\n" + WHILE + "    if on and step == 2000:\n        work()",
    "a line of the log": WHILE + "    if step == 2000:\n        print(f'{step} of {max(1, 2)}')",
    "a warm-up": "def rate(n):\n    if n == 2000:\n        return 0.5\n    return n / 2\n"
    + WHILE + "    lr = rate(step)\n    weight = 0.5\n    if step == 3000:\n        weight = 1.0",
    "a count that is raised": WHILE + "if step >= 2000:\n    work()\nwork(step)",
    "a cap that is reached": RANGE + "    rows = min(rows + 8, 64)\n    if rows < 64:\n        rows += 1",
    "a count that is only noted": "n = 0\n" + RANGE + "    if step % 10 == 0:\n        n += 1\n"
    "        state = {'n': n}; work(f'{n}')\nprint(n, state)",
    "a count that starts again": "n = 0\n" + RANGE + "    n += 1\n    if n == 4:\n        n = 0\n    work(n)",
    "a count of the data's": "n = 0\n" + RANGE + "    if work() > 1:\n        n += 1\n"
    "    work(n)\nif n > 100:\n    work()",
    "a countdown of the loop": "n = 5000\nwhile n > 0:\n    update()\n    n -= 1",
    "a short job": "for step in range(50):\n    update(rows)\n    rows *= 2",
}  # fmt: skip


@pytest.mark.parametrize("name", GAPS)
def test_the_line_is_named(named_line, name):
    cause, line = named_line(f"rows = 8\n{GAPS[name]}")
    assert line.endswith(f"# {cause}")


@pytest.mark.parametrize("name", QUIET)
def test_a_twin_is_quiet(named_line, name):
    assert named_line(f"rows = 8\n{QUIET[name]}") is None


#: Each sets ``got`` in its last round, or after it.
LAST_ROUNDS = {
    "tqdm": "from tqdm import trange\nfor got in trange(5000, disable=False): update()",
    "a count": "import itertools\nfor got in itertools.count():\n    update()\n    if got >= 4999: break",
    "an endless enumerate": "import itertools\nfor i, _ in enumerate(itertools.repeat(0), 1):\n"
    "    if i > 5000: break\n    got = i; update()",
    "a zip": "import itertools\nfor got, _ in zip(range(5000), itertools.repeat(0)): update()",
    "a list": "for got in list(range(5000)): update()",
    "a generator": "def items():\n    for i in range(5000): yield i\n"
    "for got, _ in enumerate(items()): update()",
    "a range that a test ends": "for i in range(10**9):\n    if i == 5000: break\n    got = i; update()",
    "epochs that a test ends": """n = 0
for epoch in range(1000):
    for x in [0] * 300:
        update(); n += 1
        if n >= 1000: break
    if n >= 1000: break
got = n, epoch""",
    "epochs in a while loop": """n = epoch = 0
while n < 1000:
    for x in [0] * 300:
        update(); n += 1
        if n >= 1000: break
    epoch += 1
got = n, epoch""",
    "one line": "def run():\n    for _ in [0] * 300: update()\ngot = 0\nwhile got < 4: run(); got += 1",
    "a flag in a tensor": """import torch
got = 0
for epoch in range(100):
    for x in [0] * 300:
        update(); got += 1
    flag = torch.tensor(int(got >= 900))
    if flag.item(): break""",
    "histories": """steps, epochs = [], []
for epoch in range(9):
    for i, x in enumerate([0] * 300):
        steps.append({"loss": 0.5}); update()
        steps[epoch * 300 + i]
    epochs.append(0.5)
got = len(steps), len(epochs)""",
}  # fmt: skip


@pytest.mark.parametrize("name", LAST_ROUNDS)
def test_the_last_round_is_that_of_the_whole_loop(tmp_path, name):
    (path := tmp_path / "job.py").write_text(LAST_ROUNDS[name])
    whole = runpy.run_path(str(path), {"update": lambda: None})["got"]
    variables, lag = run_and_cut(path, 350 if name == "histories" else 50)
    assert (variables["got"], lag) == (whole, None)


def test_a_count_of_rounds_that_take_two_steps(tmp_path):
    text = "got = 0\nfor epoch in range(3):\n    for i in range(500): update(); update(); got += 1"
    (path := tmp_path / "job.py").write_text(text)
    assert run_and_cut(path, 50)[0]["got"] == pytest.approx(1500, abs=2)
