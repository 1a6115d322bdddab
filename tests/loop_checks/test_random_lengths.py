"""The length that is read from random loops, against the number of steps that they really take."""

import random
import runpy
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshtrace.loop_checks.ahead.counts import LOOKS_IN_A_ROW
from meshtrace.loop_checks.ahead.length import Length
from meshtrace.tracing.later.leaving import Leaving, places_here
from tests.loop_checks.cutting import run_and_cut

#: Each takes ``n`` steps.
INNER = (
    "for _ in range(n): train()",
    "for i, _ in enumerate([0] * n): train()",
    "for i in range(3 * n):\n    if i % 3 == 2:\n        train()",
    "for i in range(10 * n):\n    if i == n: break\n    train()",
    "i = 0\nwhile i < n:\n    i += 1\n    train()",
    "i = 0\nwhile i < n:\n    train()\n    i += 1",
    "i = n\nwhile i:\n    train()\n    i -= 1",
)
#: Each calls ``run`` for about as many steps as the sizes add up to.
OUTER = (
    "run({a})",
    "run({a})\nrun({b})",
    "run({a})\nrun({b})\nrun({c})",
    "for epoch in range({epochs}):\n    run({a})",
    "epoch = 0\nwhile epoch < {epochs}:\n    run({a})\n    epoch += 1",
    "run({b})\nfor epoch in range({epochs}):\n    run({a})",
    "for fold in range(4):\n    for epoch in range({epochs}):\n        run({a})",
    "epoch = 0\nwhile epoch < {epochs}:\n    i = 0\n    while i < {a}:\n        train()\n        i += 1\n    epoch += 1",
    "for epoch in range({epochs}):\n    i = 0\n    while i < {a}:\n        train()\n        i += 1",
    "n = 0\nwhile n < {a} * 7:\n    for _ in [0] * {b}:\n        train()\n        n += 1\n        if n >= {a} * 7: break",
    "for number in range(2):\n    run(({a}, {b})[number])",
)


def job(rng):
    sizes = {name: rng.randrange(100, 3000) for name in "abc"}
    outer = rng.choice(OUTER).format(epochs=rng.randrange(2, 30), **sizes)
    return f"def run(n):\n{textwrap.indent(rng.choice(INNER), '    ')}\n{outer}\n"


def steps_taken(path, cut=None, *, last_steps=0):
    """Return the job's steps: as they are counted, or as they are read if its loops are cut."""
    length, leaving, steps = Length(), Leaving(lambda event: None), []
    leaving.last_steps = last_steps

    def train():
        steps.append(step := len(steps) + 1)
        if cut:
            length.see_step(step)
            if step >= cut:
                leaving.leave(step, places_here(), places_here())
                length.look(step, is_cut=True)
            elif step in (3, 4, 9) or step > cut - LOOKS_IN_A_ROW:
                length.see_counts(step)

    with ThreadPoolExecutor(1) as pool:  # Else the test's own loops would be cut too.
        pool.submit(runpy.run_path, str(path), {"train": train}).result()
    return list(length.stages(cut))[-1].last if cut else len(steps)


@pytest.mark.parametrize("seed", range(3))
def test_random_loops(tmp_path, seed):
    rng = random.Random(seed)
    wrong = []
    for number in range(100):
        (path := tmp_path / f"job_{number}.py").write_text(text := job(rng))
        real = steps_taken(path)
        cut = rng.randrange(12, min(real, 1000))
        read = steps_taken(path, cut, last_steps=2 * bool(seed))
        if read != pytest.approx(real, rel=0.02):
            wrong.append((text, cut, real, read))
    assert not wrong, "\n".join(f"{text}{rest}" for text, *rest in wrong)


def test_a_count_catches_up_in_random_loops(tmp_path):
    rng, wrong = random.Random(0), []
    counting = "total = 0\ndef train():\n    global total\n    update()\n    total += 1\n"
    for number in range(100):
        (path := tmp_path / f"job_{number}.py").write_text(text := job(rng))
        real = steps_taken(path)
        (path := tmp_path / f"counting_{number}.py").write_text(counting + text)
        variables, lag = run_and_cut(path, cut := rng.randrange(12, min(real, 1000)))
        if lag or variables["total"] != real:
            wrong.append((text, cut, real, variables["total"], lag))
    assert not wrong, "\n".join(f"{text}{rest}" for text, *rest in wrong)
