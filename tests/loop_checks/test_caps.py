"""Piles that the script stops, and training that it starts, only after the followed steps."""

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
class Base(metaclass=Unhashable):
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


LATE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x, is_late):
        return self.head(self.body(x) if {uses_body} else x)
net, step = Net().cuda(), 0
optimizer = torch.optim.SGD({held}.parameters())
other = {other}
for epoch in range(100):
    {before}
    for _ in range(8):
        net(torch.randn(2, 4).cuda(), {is_late}).sum().backward()
        {between}
        optimizer.step()
        {after}
        step += 1
"""
PLAIN = {"uses_body": "True", "held": "net.head", "other": None, "is_late": False}
ADD = "optimizer.add_param_group(dict(params=net.body.parameters()))"
RESTING = {"other": "torch.optim.SGD(net.body.parameters())"}
SWITCHED = {"uses_body": "is_late", "held": "net"}
#: Each late start, and a twin whose weight never trains.
STARTS = {
    "a new group": ({"before": f"if epoch == 50: {ADD}"}, {"before": "if epoch == 50: print(net)"}),
    "a second optimizer": (
        RESTING | {"after": "if 400 < step < 500: other.step()"},
        RESTING | {"after": "if step > 400: net.zero_grad()"},
    ),
    "at a milestone": (
        {"before": "if epoch in (50, 70): optimizer = torch.optim.SGD(net.parameters())"},
        {"before": "if epoch % 50 == 49: torch.save(net.body.state_dict(), 'body.pt')"},
    ),
    "held back": (
        {"held": "net", "uses_body": "True", "between": "if epoch < 90: net.body.zero_grad()"},
        {"held": "net", "uses_body": "True", "between": "if epoch >= 0: net.body.zero_grad()"},
    ),
    "only evaluated": (
        SWITCHED | {"after": "if step == 500: net(torch.ones(4).cuda(), True).sum().backward()"},
        SWITCHED
        | {
            "after": "if step == 500:\n            with torch.no_grad(): net(torch.ones(4).cuda(), True)"
        },
    ),
    "behind a flag": (
        SWITCHED | {"is_late": "world > 0 and epoch == 50"},
        SWITCHED | {"is_late": "world < 0 and epoch == 50"},
    ),
    "a flag that is set": (
        SWITCHED
        | {
            "is_late": "net.is_late",
            "other": "net.is_late = False",
            "before": "if epoch == 50: net.is_late = True",
        },
        SWITCHED | {"is_late": "net.is_late", "other": "net.is_late = False"},
    ),
    "a key that is set": (
        SWITCHED
        | {
            "is_late": "other['late']",
            "other": "{'late': False}",
            "before": "if epoch == 50: other['late'] = True",
        },
        SWITCHED | {"is_late": "other.get('late')", "other": "{}"},
    ),
    "detached at first": (
        {"held": "net", "uses_body": "True", "between": "if step < 500: net.body.zero_grad()"},
        SWITCHED | {"between": "if step < 500: print(net.head.bias.detach())"},
    ),
    "a switch": (SWITCHED | {"is_late": "epoch == 50"}, SWITCHED | {"is_late": "epoch < 0"}),
}


@pytest.mark.parametrize("name", STARTS)
def test_a_weight_whose_training_starts_later(traced, name):
    for parts, codes in zip(STARTS[name], ([], ["untrained"]), strict=True):
        text = LATE.format(**PLAIN | {"before": "", "between": "", "after": ""} | parts)
        assert [e.code for e in traced(text, "--nproc-per-node 1", until=120).findings] == codes


STAGED = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.is_late = nn.Linear(4, 4), False
        self.heads = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    def forward(self, x, is_late=False, head=0, frozen=False):
        x = self.body(x).detach() if frozen else self.body(x)
        return self.heads[head](x) + (self.heads[1](x) if is_late or self.is_late else 0)
def by_the_global(x):
    return net(x, stage["late"])
net = Net().cuda()
optimizer = torch.optim.SGD(net.parameters())
STAGES = [dict(late=False, head=0), dict(late=False, head=0), dict(late={is_late}, head={is_late:d})]
for {loop}:
    {before}
    for _ in range(5000):
        {forward}.sum().backward()
        optimizer.step()
"""
X = "torch.randn(2, 4).cuda()"
IN_STAGES = {
    "settings": ("stage in STAGES", "", f"net({X}, stage['late'])"),
    "a global": ("n, stage in enumerate(STAGES)", "", f"by_the_global({X})"),
    "by number": ("n in range(3)", "late = STAGES[n].get('late')", f"net({X}, late)"),
    "a head": ("_, stage in dict(enumerate(STAGES)).items()", "", f"net({X}, head=stage['head'])"),
    "an attribute": (
        "n, stage in zip([1, 2, 3], STAGES)",
        "net.is_late = stage['late']",
        f"net({X})",
    ),
    "frozen at first": ("stage in STAGES", "", f"net({X}, True, frozen=not stage['late'])"),
}


@pytest.mark.parametrize("name", IN_STAGES)
def test_a_weight_whose_training_starts_in_a_later_stage(traced, name):
    parts = dict(zip(("loop", "before", "forward"), IN_STAGES[name], strict=True))
    for is_late, codes in ((True, []), (False, ["untrained"])):
        trace = traced(STAGED.format(is_late=is_late, **parts), "--nproc-per-node 1", until=12)
        assert [each.code for each in trace.findings] == codes


GROWING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.depth = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), 1
    def forward(self, x):
        for block in self.blocks[: self.depth]:
            x = block(x)
        return x
net, heads = Net().cuda(), [nn.Linear(4, 4).cuda(), nn.Linear(4, 4).cuda()]
first, second = heads
for seed, share in enumerate([first, {later}]):
    optimizer = torch.optim.SGD([*net.parameters(), *{held}])
    for step in range(1, 5000):
        if step % 2000 == 0: {change}
        first({second}(net(torch.randn(2, 4).cuda()))).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("parts", "idle"),
    [
        ({}, None),
        ({"change": "print(net.depth)"}, "blocks.1.weight"),
        ({"held": "nn.ModuleList(heads).parameters()"}, "second.weight"),
        ({"second": "second", "held": "share.parameters()", "later": "second"}, None),
        ({"second": "second", "held": "share.parameters()"}, "weight"),
    ],
)
def test_a_network_that_grows_and_an_optimizer_for_each_stage(traced, parts, idle):
    usual = {
        "later": "first",
        "held": "first.parameters()",
        "change": "net.depth += 1",
        "second": "",
    }
    findings = traced(GROWING.format(**usual | parts), "--nproc-per-node 1", until=12).findings
    assert [each.code for each in findings] == ["untrained"] * bool(idle)
    assert all(each.message.split()[0].endswith(idle) for each in findings)


LOOSE = """
net, scale = nn.Linear(4, 4).cuda(), torch.zeros(4).cuda().requires_grad_()
heads = {{name: nn.Linear(4, 4).cuda() for name in "ab"}}
heads["a"].requires_grad_(False)
optimizer = torch.optim.SGD([*net.parameters(), *{held}])
for step in range(10**4):
    name, y = "b" if step == 5000 else "a", net(torch.randn(2, 4).cuda())
    {line}
    y.sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("held", "line", "twin"),
    [
        ("[scale]", "if step == 5000: y = y * scale.exp()", "if step == 5000: print(scale)"),
        ("heads['b'].parameters()", "y = heads[name](y)", "y = heads['a'](y)"),
    ],
)
def test_a_weight_outside_the_model_that_is_used_later(traced, held, line, twin):
    for each, codes in ((line, []), (twin, ["untrained"])):
        text = LOOSE.format(held=held, line=each)
        assert [e.code for e in traced(text, "--nproc-per-node 1", until=12).findings] == codes


STRAY = """
net, heat = nn.Linear(4, 4).cuda(), nn.Parameter(torch.ones([]).cuda())
optimizer, other = torch.optim.SGD(net.parameters()), {other}
for step in range(40):
    {before}
    (net(torch.randn(2, 4).cuda()) * heat).sum().backward()
    optimizer.step()
    {after}
"""
STRAYS = {
    "forgotten": {},
    "with its own optimizer": {"other": "torch.optim.SGD([heat])", "after": "other.step()"},
    "updated by hand": {"after": "step % 20 == 19 and heat.data.sub_(heat.grad)"},
    "new in each step": {"before": "heat = nn.Parameter(torch.ones([]).cuda())"},
}


@pytest.mark.parametrize("name", STRAYS)
def test_a_parameter_in_no_module(traced, name):
    text = STRAY.format(**{"other": None, "before": "", "after": ""} | STRAYS[name])
    said = [each.message.split("\n")[0] for each in traced(text, "--nproc-per-node 1").findings]
    assert said == ["heat does not change in 40 steps"] * (name == "forgotten")
