"""An exception after a cut loop is reported, unless the skipped steps may have caused it.

Each script is also run whole, in one process and without meshtrace, to see if it really raises.
"""

import runpy
import textwrap

import pytest
import torch

from tests.builders import codes

JOB = """
import functools, glob, heapq, json, os, pathlib, subprocess, torch, torch.distributed.checkpoint as dcp
from types import SimpleNamespace
from torch import nn
model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
config, state, losses, scores = {{"out": "."}}, SimpleNamespace(), [], []
history, best, writer = {{}}, None, None
if config["out"] == "logs":
    logger = print
def note(entries, key):
    entries[key] = 1
class Keeper:
    def __init__(self):
        self.best = self.file = self.late = None
    @property
    def kept(self):
        return self.best
    def keep(self):
        self.best = self.last = model.state_dict()
keeper = Keeper()
def parse():
    options = SimpleNamespace()
    options.width = 5
    return options
options, curves, kept = parse(), {{"train": []}}, {{}}
def put(owner, **values):
    for key, value in values.items():
        setattr(owner, key, value)
def summary():
    return {{"loss": model(torch.ones(2, 4)).mean(), "best": best}}
def finish():
    model.eval()
def update():
    if step == 50:
        keeper.late = {{}}
    optimizer.step()
for step in range(1, 61):
    loss = model(torch.ones(2, 4)).sum()
    loss.backward()
    update()
    losses.append(loss.item())
    curves["train"].append(step)
    if step % 2 == 0:
        torch.save({{"model": model.state_dict()}}, "often.pt")
    if step % 50 == 0:
{rare}
{ending}
"""
SAVE = "torch.save(model.state_dict(), 'out/last.pt')"
#: What the loop does rarely, and an ending that needs it or all the steps.
CORRECT = {
    "a variable": ("mark = step", "print(mark)"),
    "an attribute": ("state.mark = step", "print(state.mark)"),
    "an attribute set by a method": ("keeper.keep()", "print(keeper.last)"),
    "None": ("best = model.state_dict()", "best.keys()"),
    "None in an attribute": ("keeper.keep()", "keeper.best.keys()"),
    "None that the step itself replaces": ("pass", "keeper.late.keys()"),
    "None that is passed on": ("best = {}", "def show(writer):\n    writer.keys()\nshow(best)"),
    "a key": ("history['val'] = 1", "print(history['val'])"),
    "a key that a function sets": ("note(history, 'val')", "print(history['val'])"),
    "a key that is put together": ("note(history, f'at_{step}')", "print(history['at_50'])"),
    "an empty list": ("scores.append(loss.detach())", "print(torch.stack(scores).max())"),
    "a short list": ("pass", "curve = torch.tensor(losses)\nprint(curve.view(-1, 20))"),
    "a folder": (f"os.makedirs('out'); {SAVE}", SAVE),
    "a folder for a text": (f"os.makedirs('out'); {SAVE}", "open('out/done', 'w').close()"),
    "an empty state": ("kept = model.state_dict()", "model.load_state_dict(kept)"),
    "checkpoints to average": (
        "torch.save(model.state_dict(), f'{step}.ckpt')",
        "states = [torch.load(e) for e in glob.glob('*.ckpt')]\n"
        "torch.stack([e['bias'] for e in states])",
    ),
    "its own exception": (
        "torch.save(step, 'a.ckpt')",
        "files = glob.glob('*.ckpt')\nif not files:\n    raise RuntimeError('none')",
    ),
    "its own exception about a count": ("pass", "if len(losses) < 60:\n    raise OSError('few')"),
    "a sum of nothing": ("scores.append(loss.detach())", "sum(scores).div(2)"),
    "nothing to reduce": ("scores.append(1)", "functools.reduce(max, scores)"),
    "a logger's folder": ("pathlib.Path('logs').mkdir()", "open('logs/done', 'w').close()"),
    "a folder above": ("os.makedirs('out/a')", SAVE),
    "a computed attribute": ("put(state, mark=1)", "print(state.mark)"),
    "an object's dict": ("vars(state).update(mark=1)", "print(state.mark)"),
    "a second name": ("entries = history; entries['val'] = 1", "print(history['val'])"),
    "a function's result": ("best = 1.0", "print(f\"{summary()['best']:.2f}\")"),
    "a way that the cut takes": ("best = 1", "if best is None:\n    model(torch.ones(5))"),
    "a heap": ("heapq.heappush(scores, loss.detach())", "torch.stack(scores)"),
    "another program": ("torch.save(1, 'a.pt')", "subprocess.run(['cp', 'a.pt', 'b'], check=True)"),
    "a pickle's file": ("torch.save(1, 'a.pickle')", "open('a.pickle').close()"),
    "a wrapped exception": (
        "torch.save(1, 'a.pt')",
        "try:\n    torch.load('a.pt')\nexcept OSError as e:\n    raise TypeError from e",
    ),
    "a folder by its start": ("os.makedirs(os.path.join('out', f'at_{step}'))", SAVE),
    "a property": ("keeper.keep()", "torch.save(keeper.kept.keys().isdisjoint([]), 'a.pt')"),
    "a save that is handed on": (
        "list(map(torch.save, [1], ['often.bin']))",
        "torch.load('often.bin')",
    ),
    "a folder that a hook makes": (
        "def on_save():\n    os.makedirs('hooked')\nfor hook in [on_save]:\n    hook()",
        "torch.save(1, 'hooked/a.pt')",
    ),
    "a late entry": ("pass", "losses[58]"),
    "a converted checkpoint": (
        "dcp.save(model.state_dict(), checkpoint_id='best')",
        "from torch.distributed.checkpoint.format_utils import dcp_to_torch_save\n"
        "dcp_to_torch_save('best', 'best.pt')",
    ),
    "a distributed checkpoint": (
        "dcp.save(model.state_dict(), checkpoint_id='best')",
        "dcp.load(model.state_dict(), checkpoint_id='best')",
    ),
}
WRONG = {
    "a misspelt variable": ("pass", "torch.save({'step': step, 'model': modle}, 'last.pt')"),
    "a missing import": ("pass", "def end():\n    shutil.copy('a', 'b')\nend()"),
    "a variable that is set on a condition": ("pass", "logger(step)"),
    "a misspelt key": ("history['val'] = 1", "torch.save(step, config['output'])"),
    "a variable of the environment": ("pass", "torch.save(step, os.environ['NO_SUCH_FOLDER'])"),
    "None": ("best = 1", "writer.close()"),
    "None in an attribute": ("keeper.keep()", "keeper.file.close()"),
    "a misspelt attribute": ("state.mark = step", "print(state.marks)"),
    "a folder": ("torch.save(model.state_dict(), 'last.pt')", SAVE),
    "a folder for a text": ("pass", "json.dump(losses, open('out/losses.json', 'w'))"),
    "a list of the ending's own": (
        "pass",
        "outputs = []\nfor n in 2, 3:\n    outputs.append(torch.ones(n))\ntorch.stack(outputs)",
    ),
    "another folder": ("os.makedirs('ckpt')", SAVE),
    "a checkpoint's key": ("best = 1", "torch.load('often.pt')['state_dict']"),
    "a misspelt file": ("best = 1", "torch.load('often.pth')"),
    "a key of a history": ("curves['train'].append(1)", "min(curves['training'])"),
    "a key that is read twice": ("pass", "print(config['output'], config['output'])"),
    "too many results": ("best = 1", "(only,) = summary().values()"),
    "no result": ("best = 1", "print(f'{finish():.2f}')"),
    "a wrong keyword": ("best = {}", "torch.save(best, 'a.pt', safe=True)"),
    "a variable that is set anew": ("best = {'a': 1}", "best = {}\nprint(best['b'])"),
    "a shape from the options": ("best = 1", "model(torch.ones(2, options.width))"),
    "numbers that cannot be joined": ("pass", "torch.cat([model.bias.sum(), model.bias])"),
    "a folder beside a numbered one": ("os.makedirs(os.path.join('ckpt', f'at_{step}'))", SAVE),
    "a key, though later saves are skipped": (
        "torch.save({'model': 1}, 'often.pt')",
        "if os.path.exists('often.pt'):\n    torch.load('often.pt')['state_dict']",
    ),
    "a prefix in a state": (
        "kept = {'module.bias': 1}",
        "model.load_state_dict(kept or {'module.bias': 1})",
    ),
    "a prefix in a key": ("curves[str(step)] = 1", "name = 'module.train'\ncurves[name]"),
    "a tensor in JSON": (
        "torch.save(1, 'a.pt')",
        "with open('a.json', 'w') as file:\n    json.dump(model.bias, file)",
    ),
    "a variable that only a peer sets": ("if config['out'] == 'logs': mark = 1", "print(mark)"),
    "a wrong shape": ("scores.append(1)", "model(torch.ones(2, 5))"),
}
CASES = [pytest.param(*case, cases is WRONG, id=name)
         for cases in (CORRECT, WRONG) for name, case in cases.items()]  # fmt: skip


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("rare", "ending", "is_wrong"), CASES)
def test_it_is_reported_if_the_whole_job_raises(traced, tmp_path, rare, ending, is_wrong):
    text = JOB.format(rare=textwrap.indent(rare, " " * 8), ending=ending)
    trace = traced(text, "--nproc-per-node 1", until=7)
    assert codes(trace) == ["rank-failed"] * is_wrong and not trace.reached.ended
    assert is_wrong or trace.stopped_by.startswith(
        "without the steps that were left out, train.py:"
    )

    (whole := tmp_path / "whole.py").write_text(text)
    try:
        with torch.random.fork_rng():
            runpy.run_path(str(whole))
    except Exception:
        assert is_wrong
    else:
        assert not is_wrong


def test_a_rank_knows_of_the_save_that_only_its_peer_skips(traced):
    text = """
        for step, loss in zip(range(1, 61), losses(steps=60)):
            if rank == 0 and step % 50 == 0:
                torch.save(step, "best.pt")
        dist.barrier()
        torch.load("best.pt")
    """
    assert codes(traced(text, until=7)) == []
    assert codes(
        traced(text.replace("% 50", "% 5").replace('load("best.pt', 'load("best.pth'), until=7)
    ) == ["rank-failed"]
