"""Piles of tensors that the script stops only after the followed steps, and those it never does."""

import re

import pytest

import meshtrace
from meshtrace.ir.cost import format_bytes

#: Each way to keep 1 MiB a step: its set-up, and its line in the loop.
CAPPED = {
    "popped": ("[]", "@.append(NEW); len(@) > CAP and @.pop(0)"),
    "until_full": ("[]", "if len(@) < CAP: @.append(NEW)"),
    "sliced": ("[]", "@ = (@ + [NEW])[-CAP:]"),
    "deleted": ("[]", "@.append(NEW); del @[:-CAP]"),
    "ring": ("[None] * CAP", "@[step % CAP] = NEW"),
    "keyed": ("{}", "@[step % CAP] = NEW"),
    "flushed": ("[]", "@.append(NEW); (step + 1) % CAP or @.clear()"),
    "helped": ("[]", "push(@, NEW, limit=CAP)"),
    "queue": ("torch.ones(0, 4, 2**16).cuda()", "@ = torch.cat([@, NEW[None]])[-CAP:]"),
    "buffer": ("Buffer(CAP)", "@.add(NEW)"),
    "heap": ("[]", "heapq.heappush(@, (step, NEW)); len(@) > CAP and heapq.heappop(@)"),
    "meters": (
        "{'a': Meter()}",
        "@['a'].add(NEW); (step + 1) % CAP or [m.reset() for m in @.values()]",
    ),
    "returned": ("[]", "@ = Tools.newest(@, NEW)"),
    "window": ("collections.deque(maxlen=CAP)", "@.append((NEW, 1))"),
    "bounded_queue": ("Queue(CAP)", "@.full() and @.get(); @.put(NEW)"),
    "drained_queue": ("LifoQueue()", "@.put(NEW); @.qsize() > CAP and @.get_nowait()"),
    "cached": ("functools.lru_cache(CAP)(lambda n: NEW)", "@(step)"),
    "cached_ring": ("functools.cache(lambda n, on: NEW)", "@(step % CAP, on=out.device)"),
    "subclass": ("Recent()", "@[step] = NEW"),
    "switched_off": (
        "[]; fills = True",
        "fills and @.append(NEW)\n        if len(@) >= CAP: fills = False",
    ),
}
#: It cannot be read when these stop.
CAPPED_SOMETIME = {
    "in_two_lines": ("torch.ones(0, 2**16).cuda()", "both = torch.cat([@, NEW]); @ = both[-9999:]"),
    "narrowed": (
        "torch.ones(0, 2**16).cuda()",
        "@ = torch.cat([@, NEW]); @ = @.narrow(0, 0, min(len(@), 9999))",
    ),
    "wrapping": ("[]; at = 0", "at >= len(@) and @.append(NEW); at = (at + 1) % CAP"),
    "by_a_flag": ("[]; is_on = True", "is_on and @.append(NEW); is_on = bool(min(CAP - step, 1))"),
    "taken": ("{'a': []}", "@.setdefault('a', []).append(NEW); (step + 1) % CAP or @.pop('a')"),
    "aged_out": ("{}", "@[step] = NEW; @.pop(step - CAP, None)"),
    "filtered": ("[]", "@.append((step, NEW)); @ = [e for e in @ if step - e[0] < CAP]"),
    "shelved": (
        "[]; SHELF = {}",
        "@.append(NEW)\n        if (step + 1) % CAP == 0: SHELF[__name__] = @; @ = []",
    ),
    "by_length": ("{}", "n = min(step, CAP)\n        if n not in @: @[n] = NEW"),
}
#: These only look as if they were.
LEAKING = {
    "logged": ("[]", "@.append(NEW); len(@) > CAP and print(len(@))"),
    "read": ("[]", "@.append(NEW); last = @[-CAP:]"),
    "by_step": ("{}", "@[step] = NEW"),
    "never_reset": ("Meter()", "@.add(NEW)"),
    "both_ways": ("[]", "@.append(NEW) if step < CAP else @.append(NEW)"),
    "flag_off": ("[]", "@.append(NEW); FLUSHES and step % CAP == 9 and @.clear()"),
    "no_cap": ("[]", "@.append(NEW); FLUSHES is not None and len(@) > CAP and @.pop(0)"),
    "lazy": ("None", "if @ is None: @ = []\n        @.append(NEW)"),
    "other_key": (
        "{'a': [], 'b': []}",
        "@['a'].append(NEW); step % CAP or [@[k].clear() for k in ['b']]",
    ),
    "archived": (
        "[]; ARCHIVE = []",
        "@.append(NEW); (step + 1) % CAP or (ARCHIVE.extend(@), @.clear())",
    ),
    "warmed_up": ("[]", "if step >= 1: @.append(NEW)"),
    "by_name": ("{}", "name = f'step {step}'\n        if name not in @: @[name] = NEW"),
    "all_shelved": (
        "[]; SHELVES = {}",
        "@.append(NEW)\n        if (step + 1) % CAP == 0: SHELVES[step] = @; @ = []",
    ),
    "by_format": ("{}", "@['%d' % step + '{}'.format(step)] = NEW"),
    "set_off": (
        "[]; SETTINGS = {'keep': 0}",
        "@.append(NEW); keep = SETTINGS['keep']; SETTINGS['keep'] and @.clear()",
    ),
    "if_finite": ("[]", "is_fine = bool(out.isfinite().all()); is_fine and @.append(NEW)"),
    "unless_skipped": (
        "[]",
        "skips = False\n        if out.isnan().any(): skips = True\n        skips or @.append(NEW)",
    ),
    "endless_queue": ("Queue()", "@.put(NEW)"),
    "cached_by_step": ("functools.cache(lambda n: NEW)", "@(step)"),
    "cached_by_tensor": ("functools.cache(lambda x: NEW)", "key = torch.ones(1); @(key)"),
}
JOB = """
import collections, functools, heapq
from queue import LifoQueue, Queue
CAP, FLUSHES = {cap}, None
def push(items, item, limit):
    items.append(item)
    while len(items) > limit:
        items.pop(0)
class Buffer:
    def __init__(self, capacity):
        self.capacity, self.items, self.at = capacity, [], 0
    def __len__(self):
        return len(self.items)
    @property
    def is_full(self):
        return len(self) == self.capacity
    def add(self, item):
        if self.is_full:
            self.items[self.at], self.at = item, (self.at + 1) % self.capacity
            return
        self.items.append(item)
class Recent(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        if len(self) > CAP:
            self.popitem(last=False)
class Tools:
    @staticmethod
    def newest(items, item):
        return (items + [item])[-CAP:]
class Meter:
    def __init__(self):
        self.reset()
    def reset(self):
        self.items = []
    def add(self, item):
        self.items.append(item)
def main():
    model = nn.Linear(4, 2**16).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    {set_up}
    for step in range(10**6):
        out = model(torch.randn(4, 4).cuda())
        out.sum().backward()
        optimizer.step()
        {lines}
        if step >= 10**6: break
main()
"""


def keeping(ways, cap):
    lines = (line.replace("@", name) for name, (_, line) in ways.items())
    set_up = "\n    ".join(f"{name} = {start}" for name, (start, _) in ways.items())
    text = JOB.format(cap=cap, set_up=set_up, lines="\n        ".join(lines))
    return text.replace("NEW", "(out.detach() * 2)")


def limits_in(trace):
    assert {each.code for each in trace.findings} <= {"memory-grows"}
    pattern = r"(?s).*pile up in (\w+).*?(?:about (.*)\.)?$"
    return dict(re.match(pattern, each.message).groups() for each in trace.findings)


def test_a_pile_with_a_cap_is_quiet_and_its_twins_are_not(traced):
    trace = traced(
        keeping(CAPPED | CAPPED_SOMETIME | LEAKING, 2000), "--nproc-per-node 1", until=30
    )
    assert limits_in(trace) == dict.fromkeys(LEAKING)


@pytest.mark.parametrize("until", [4, 30])
def test_a_cap_that_takes_much_of_the_gpu_is_named(traced, until):
    trace = traced(keeping(CAPPED, 40_000), "--nproc-per-node 1", until=until)
    # Four steps are too few to doubt one tensor, or to see how a counter is offset.
    ways = CAPPED.keys() - ({"queue", "flushed", "meters"} if until == 4 else set())
    found = limits_in(trace)
    assert {name: found[name] for name in ways} == dict.fromkeys(ways, format_bytes(40_000 << 20))


@pytest.mark.parametrize(("cap", "fails"), [(70_000, False), (90_000, True)])
def test_an_estimate_runs_out_only_before_the_cap(script, tmp_path, cap, fails):
    script(keeping({"popped": CAPPED["popped"]}, cap))
    job = meshtrace.job("torchrun --nproc-per-node 1 train.py", cwd=tmp_path, until=20)
    assert [e.code for e in meshtrace.estimate(job, "h100-sxm").errors] == ["out-of-memory"] * fails


CACHES = """
import random, time
from torch.utils.data import DataLoader
model, numbers, run = nn.Linear(4, 4).cuda(), random.Random(0), random.Random()
optimizer = torch.optim.SGD(model.parameters())
by_length, by_sample, by_time, by_name = {{}}, {{}}, {{}}, {{}}
def train(sample):
    model(torch.ones(4, 4).cuda()).sum().backward()
    optimizer.step()
    if (length := numbers.randrange(2000)) not in by_length:
        by_length[length] = torch.empty(2**21, device="cuda")
    {lines}
{loop}
"""
BY_NAME = "by_name[os.urandom(8).hex()] = torch.empty(2**15, device='cuda')"
BY_TIME = "by_time[time.time_ns()] = torch.empty(2**15, device='cuda')"
BY_SAMPLE = "by_sample[int(sample)] = torch.empty(2**21, device='cuda').half()"
BY_EPOCH = "by_sample[run.epoch, int(sample)] = torch.empty(2**15, device='cuda')"
BY_TENSOR = "for each in sample: by_name[each] = torch.empty(2**15, device='cuda')"
BY_HAND = "order = torch.randperm(3000)\nfor step in range(10**6): train(order[step % len(order)])"
IN_EPOCHS = "for epoch in range(999):\n    run.epoch = epoch\n"
IN_EPOCHS += "    for each in DataLoader(range({})): train(each)"
CYCLING = "def cycle(items):\n    while True: yield from items\n"
CYCLING += "batches = cycle(DataLoader(range({})))\nwhile True: train(next(batches))"


@pytest.mark.parametrize(
    ("loop", "lines", "growing"),
    [
        ("for step in range(10**6): train(0)", [BY_NAME, BY_TIME], {"by_name", "by_time"}),
        (IN_EPOCHS.format(300), [BY_NAME, BY_SAMPLE], {"by_name"}),
        (IN_EPOCHS.format(3000), [BY_SAMPLE], set()),
        (IN_EPOCHS.format(3000), [BY_EPOCH, BY_TENSOR], {"by_sample", "by_name"}),
        (BY_HAND, [BY_SAMPLE], set()),
        (CYCLING.format(3000), [BY_SAMPLE], set()),
        (IN_EPOCHS.format(9000), [BY_SAMPLE], {"by_sample"}),
    ],
)
def test_a_cache_is_judged_by_whether_its_keys_come_again(traced, loop, lines, growing):
    text = CACHES.format(loop=loop, lines="\n    ".join(lines))
    assert limits_in(traced(text, "--nproc-per-node 1", until=520)).keys() == growing


EPOCHS = """
from torch.utils.data import DataLoader
model, kept, archive = nn.Linear(4, 2**16).cuda(), [], []
optimizer = torch.optim.SGD(model.parameters())
def train_one_epoch(loader):
    {inside}
    for number, x in enumerate(loader):
        (out := model(x.cuda())).sum().backward()
        optimizer.step()
        kept.append(out.detach())
    return kept
for epoch in range({epochs}):
    {result}(train_one_epoch(DataLoader(torch.randn(4 * {batches}, 4), 4)))
    {after}
"""


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ({"inside": "kept = []"}, []),
        ({"after": "kept.clear()", "batches": 90_000}, ["memory-grows", "out-of-memory"]),
        ({"after": "kept.clear()"}, []),
        ({}, ["memory-grows", "out-of-memory"]),
        ({"inside": "kept = []", "result": "archive.append"}, ["memory-grows", "out-of-memory"]),
        ({"epochs": 10}, ["memory-grows"]),
    ],
)
def test_a_pile_in_epochs_that_are_longer_than_the_followed_steps(script, tmp_path, parts, said):
    usual = {"inside": "", "result": "len", "after": "", "epochs": 20, "batches": 5000}
    script(EPOCHS.format(**usual | parts))
    job = meshtrace.job("torchrun --nproc-per-node 1 train.py", cwd=tmp_path, until=20)
    assert sorted(each.code for each in meshtrace.estimate(job, "h100-sxm").findings) == said


COUNTED = """
model, kept, step = nn.Linear(4, 2**16).cuda(), [], 0
optimizer = torch.optim.SGD(model.parameters())
{loop}:
    (out := model(torch.randn(4, 4).cuda())).sum().backward()
    optimizer.step()
    kept.append(out.detach())
    step += 1
    {last}
"""


@pytest.mark.parametrize(
    ("loop", "last"),
    [
        ("while step < N", ""),
        ("for _ in zip(range(N), itertools.count())", ""),
        ("for _ in itertools.islice(itertools.count(), N)", ""),
        ("for _ in range(10**9)", "if step % 500 == 0 and step * 4 >= N * 4: break"),
    ],
)
def test_a_job_that_a_count_ends_before_the_gpu_is_full(script, tmp_path, loop, last):
    for steps, codes in ((70_000, []), (90_000, ["out-of-memory"])):
        script(f"import itertools; N = {steps}" + COUNTED.format(loop=loop, last=last))
        job = meshtrace.job("torchrun --nproc-per-node 1 train.py", cwd=tmp_path, until=12)
        found = meshtrace.estimate(job, "h100-sxm").findings
        assert sorted(each.code for each in found) == ["memory-grows", *codes]


UNNAMED = """
model, archive = nn.Linear(4, 2**16).cuda(), []
optimizer = torch.optim.SGD(model.parameters())
def train(_=None):
    (out := model(torch.randn(4, 4).cuda())).sum().backward()
    optimizer.step()
    return out.detach()
def one_epoch():
    for _ in range({batches}):
        yield train()
def keeper(most):
    items = []
    def keep(item):
        items.append(item)
        if most and len(items) > most:
            items.pop(0)
    return keep
capped, endless, unread = keeper({batches}), keeper(None), [].append
for epoch in range(10**6):
    {line}
"""
RUNS_OUT = ["memory-grows", "out-of-memory"]


@pytest.mark.parametrize(
    ("line", "batches", "said"),
    [
        ("outs = [train() for _ in range(3000)]", 0, []),
        ("outs = [train() for _ in range(90_000)]", 0, RUNS_OUT),
        ("print(torch.cat(list(one_epoch())).mean())", 3000, []),
        ("outs = tuple((each, 1) for each in one_epoch())", 3000, []),
        ("outs = dict(enumerate(one_epoch()))", 3000, []),
        ("archive.append(list(one_epoch()))", 3000, RUNS_OUT),
        ("archive.append(torch.cat(list(one_epoch())).mean().item())", 3000, []),
        ("capped(train())", 3000, []),
        ("endless(train())", 3000, RUNS_OUT),
        ("unread(train())", 3000, ["memory-grows"]),
    ],
)
def test_a_pile_that_no_variable_holds(script, tmp_path, line, batches, said):
    script(UNNAMED.format(line=line, batches=batches))
    job = meshtrace.job("torchrun --nproc-per-node 1 train.py", cwd=tmp_path, until=12)
    assert sorted(each.code for each in meshtrace.estimate(job, "h100-sxm").findings) == said


def test_a_drop_at_an_unknown_time_is_no_error(script, tmp_path):
    script(
        keeping(
            {"kept": ("[]", "@.append(NEW.repeat(4, 1)); os.path.exists('flush') and @.clear()")}, 0
        )
    )
    job = meshtrace.job("torchrun --nproc-per-node 1 train.py", cwd=tmp_path, until=20)
    (finding,) = meshtrace.estimate(job, "h100-sxm").findings
    assert finding.code == "memory-grows"
    assert f"at {finding.source} may limit that" in finding.message


ODD = """
import argparse
class Unhashable(type):
    def __eq__(self, other):
        return self is other
odd = Unhashable("Odd", (), {})()
class Base:
    def end_epoch(self):
        self.kept.clear()
class Child(Base):
    def end_epoch(self):
        super().end_epoch()
    def on_epoch_end(self):
        self.fired = []
child, stop, args = Child(), argparse.Namespace(step=float("inf")), argparse.Namespace()
child.kept, child.fired, until_the_end, store, leak = [], [], [], {"out": []}, []
model, batches = nn.Linear(4, 2**16).cuda(), iter(range(3000))
optimizer = torch.optim.SGD(model.parameters())
for step in range(10**6):
    (out := model(torch.randn(4, 4).cuda())).sum().backward()
    optimizer.step()
    child.kept.append(out.detach() * 2)
    child.fired.append(out.detach() * 2)
    until_the_end.append(out.detach() * 2)
    store["out"].append(out.detach() * 2)
    leak.append(out.detach() * 2)
    if getattr(args, "most", None) and len(leak) > args.most:
        leak.pop()
    if step >= stop.step:
        break
    try:
        next(batches)
    except StopIteration:
        until_the_end = []
        child.end_epoch()
        getattr(child, "on_" + "epoch_end")()
        store.update(out=[])
    except MemoryError:
        leak.clear()
"""


def test_caps_that_are_reached_in_roundabout_ways(traced):
    assert limits_in(traced(ODD, "--nproc-per-node 1", until=12)) == {"leak": None}


def test_a_leak_on_the_line_that_makes_the_gradients(traced):
    text = """
        model, kept = nn.Linear(256, 256).cuda(), []
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(40):
            model.zero_grad(); (out := model(torch.randn(128, 256).cuda())).sum().backward()
            optimizer.step()
            kept.append(out.detach())
        """
    assert limits_in(traced(text, "--nproc-per-node 1")) == {"kept": None}


LIGHTNING = """
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.outputs = nn.Linear(4, 2**18), []
    def training_step(self, batch):
        self.outputs.append((out := self.net(batch)).detach())
        return out.sum()
    def {hook}(self):
        self.outputs.clear()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
trainer = L.Trainer(max_epochs=99, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(4 * 3000, 4), 4))
"""


@pytest.mark.stacks
@pytest.mark.parametrize(("hook", "leaks"), [("on_train_epoch_end", False), ("on_train_end", True)])
def test_a_list_that_lightnings_hook_clears(script, tmp_path, hook, leaks):
    script(LIGHTNING.format(hook=hook), header="import torch\nfrom torch import nn\n")
    trace = meshtrace.estimate(meshtrace.job("python train.py", cwd=tmp_path, until=20), "h100-sxm")
    assert sorted(e.code for e in trace.findings) == ["memory-grows", "out-of-memory"] * leaks


@pytest.mark.parametrize("length", ["max_epochs=6", "max_epochs=7", "max_steps=18_000"])
@pytest.mark.every(3)
def test_lightning_tells_whether_the_job_ends_first(script, tmp_path, length):
    text = LIGHTNING.format(hook="on_train_end").replace("max_epochs=99", length)
    script(text, header="import torch\nfrom torch import nn\n")
    trace = meshtrace.estimate(meshtrace.job("python train.py", cwd=tmp_path, until=20), "h100-sxm")
    said = [each.message.endswith("The job has about 21,000 steps.") for each in trace.errors]
    assert said == [True] * (length == "max_epochs=7")


def test_a_cap_in_an_installed_package_counts_too(traced, installed):
    trace = traced(installed(keeping(CAPPED | LEAKING, 2000)), "--nproc-per-node 1", until=30)
    assert limits_in(trace) == dict.fromkeys(LEAKING)


def test_a_package_may_import_only_a_name_from_torch(traced, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "banks.py").write_text(
        "from torch import Tensor\nitems = []\ndef push(x: Tensor):\n"
        "    items.append(x)\n    if len(items) > 2000: items.pop(0)\n"
    )
    text = keeping({"name": ("__import__('banks').items", "banks.push(NEW)")}, 0)
    env = {"PYTHONPATH": str(folder)}
    assert not traced(f"import banks{text}", "--nproc-per-node 1", until=30, env=env).findings
