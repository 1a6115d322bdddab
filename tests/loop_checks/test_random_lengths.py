"""The length that is read from random loops, against the number of steps that they really take."""

import random
import runpy
import textwrap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from meshtrace.capture.events import Updated
from meshtrace.loop_checks.ahead.counts import LOOKS_IN_A_ROW
from meshtrace.loop_checks.ahead.length import Length
from meshtrace.loop_checks.memory import catching_up
from meshtrace.tracing.later.leaving import Leaving, places_here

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
    "for number in range(2):\n    run(({a}, {b})[number])",
)


def job(rng):
    sizes = {name: rng.randrange(100, 3000) for name in "abc"}
    outer = rng.choice(OUTER).format(epochs=rng.randrange(2, 30), **sizes)
    return f"def run(n):\n{textwrap.indent(rng.choice(INNER), '    ')}\n{outer}\n"


def steps_taken(path, cut=None):
    """Return the job's steps: as they are counted, or as they are read if its loops are cut."""
    length, leaving, steps = Length(), Leaving(lambda event: None), []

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
        read = steps_taken(path, cut := rng.randrange(12, min(real, 1000)))
        if read != pytest.approx(real, rel=0.02):
            wrong.append((text, cut, real, read))
    assert not wrong, "\n".join(f"{text}{rest}" for text, *rest in wrong)


def count_at_the_end(path, cut):
    """Return a script's own count of steps, when its loops are cut and the count catches up."""
    own, steps = SimpleNamespace(length=Length()), SimpleNamespace(done=0)
    capture = SimpleNamespace(observer=lambda kind: own)
    rank = SimpleNamespace(capture=capture, stream=Mock(), steps=steps, last_step=cut)
    observer = catching_up.CatchingUp(rank)
    leaving = Leaving(observer.on_cut)

    def update():
        steps.done = sum((steps.done, 1))
        own.length.see_step(steps.done)
        if steps.done >= cut:
            leaving.leave(steps.done, places_here(), places_here())
        observer.on_update(Updated(steps.done))

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(runpy.run_path, str(path), {"update": update}).result()["total"]


def test_a_count_catches_up_in_random_loops(tmp_path, monkeypatch):
    monkeypatch.setattr(catching_up, "own_objects", lambda is_own: ())
    rng, wrong = random.Random(0), []
    counting = "total = 0\ndef train():\n    global total\n    update()\n    total += 1\n"
    for number in range(100):
        (path := tmp_path / f"job_{number}.py").write_text(text := job(rng))
        real = steps_taken(path)
        (path := tmp_path / f"counting_{number}.py").write_text(counting + text)
        got = count_at_the_end(path, cut := rng.randrange(12, min(real, 1000)))
        if got != pytest.approx(real, rel=0.02):
            wrong.append((text, cut, real, got))
    assert not wrong, "\n".join(f"{text}{rest}" for text, *rest in wrong)
