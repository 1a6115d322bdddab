"""A restart in the middle of an epoch must skip batches in that epoch alone."""

import pytest

import meshtrace

#: It saves after 5 of an epoch's 2,000 batches, which are far more than either run takes.
JOB = """
import itertools
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler, Subset
model, done = DDP(nn.Linear(4, 4).cuda()), 0
optimizer, rows = torch.optim.SGD(model.parameters()), torch.randn({size} * 4, 4)
loader = DataLoader(rows, 2, sampler=(sampler := DistributedSampler(rows)))
if os.path.exists("last.pt"):
    done, weights = torch.load("last.pt", "cpu")
    model.load_state_dict(weights)
first, skip = divmod(done, {size})
def train(x):
    global done
    model(x.cuda()).sum().backward()
    optimizer.step()
    if (done := done + 1) == 5 and rank == 0:
        torch.save((done, model.state_dict()), "last.pt")
"""
EPOCHS = "for epoch in range(first, 3):\n    sampler.set_epoch(epoch)\n"
SKIPS, OTHER = "skips its first 5 batches too", "begins with the wrong batches"
LEFT_OUT = "the next one is not compared"
#: For each loop: its text, what mends it in the place of MEND, and the error without that.
LOOPS = {
    "continue": (
        EPOCHS
        + """\
    for i, x in enumerate(loader):
        if i >= skip: train(x)
    MEND""",
        "skip = 0",
        SKIPS,
    ),
    "a range": (
        EPOCHS
        + """\
    torch.manual_seed(epoch)
    order = torch.randperm(len(rows)).view(-1, 2, 2)
    for i in range(skip, len(order)):
        train(rows[order[i, rank]])
    MEND""",
        "skip = 0",
        SKIPS,
    ),
    "a sampler that forgets at its end": (
        """
class From(Sampler):
    start = 2 * skip
    def __iter__(self):
        yield from range(2 * self.start + rank, len(rows), 2)
        MEND
loader = DataLoader(rows, 2, sampler=From())
for epoch in range(first, 3):
    for x in loader: train(x)""",
        "self.start = 0",
        OTHER,
    ),
    "a reset in the last round": (
        EPOCHS
        + """\
    for i, x in enumerate(loader):
        if i >= skip: train(x)
        if i == len(loader) - 1: MEND""",
        "skip = 0",
        SKIPS,
    ),
    "a skip that follows from the step": (
        EPOCHS
        + """\
    MEND
    for x in itertools.islice(loader, skip, None): train(x)""",
        "skip = done % len(loader)",
        SKIPS,
    ),
    "next": (
        EPOCHS
        + """\
    batches = iter(loader)
    for _ in range(skip): next(batches)
    for _ in range(skip, len(loader)): train(next(batches))
    MEND""",
        "skip = 0",
        SKIPS,
    ),
    "a cycle": (
        """
def cycle(skip):
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from itertools.islice(loader, skip, None)
        MEND
batches = cycle(skip)
while done < 9000: train(next(batches))""",
        "skip = 0",
        SKIPS,
    ),
    "a generator": (
        """
def batches(start):
    yield from rows.view(-1, 2, 2, 4)[start:, rank].unbind()
for epoch in range(first, 3):
    for x in batches(skip): train(x)
    MEND""",
        "skip = 0",
        OTHER,
    ),
    "a stream": (
        """
class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows[rank:400:2].unbind())
for epoch in range(first, 3):
    for i, x in enumerate(DataLoader(Stream(), 2)):
        if i >= skip: train(x)
    MEND""",
        "skip = 0",
        SKIPS,
    ),
    "a subset": (
        """
for epoch in range(first, 3):
    own = Subset(rows, range(4 * skip + rank, len(rows), 2))
    for x in DataLoader(own, 2): train(x)
    MEND""",
        "skip = 0",
        SKIPS,
    ),
}
QUICK = ("continue", "a sampler that forgets at its end")


def findings(script, loop, size=2000, then=None):
    path = script(JOB.format(size=size) + loop)
    job = meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=path.parent)
    trace = meshtrace.resume(job, then)
    assert trace.resumed.step == 5
    return [f"{each.severity} {each.message.splitlines()[0]}" for each in trace.findings]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in LOOPS]
)
def test_the_next_epoch_starts_at_its_first_batch(script, capfd, name):
    loop, mend, error = LOOPS[name]
    assert findings(script, loop.replace("MEND", mend)) == []
    (found,) = findings(script, loop.replace("MEND", "pass"))
    assert found.startswith("error") and error in found
    assert LEFT_OUT not in capfd.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize(
    ("size", "test", "is_wrong"),
    [(12, "True", True), (12, "epoch == first", False), (2000, "epoch == first", False)],
)
def test_an_epoch_that_follows_from_the_step(script, capfd, size, test, is_wrong):
    loop = f"""
while done < 3 * len(loader):
    sampler.set_epoch(epoch := done // len(loader))
    for i, x in enumerate(loader):
        if not ({test} and i < skip): train(x)"""
    assert [SKIPS in each for each in findings(script, loop, size)] == [True] * is_wrong
    assert (f"{LEFT_OUT}: its epoch's number" in capfd.readouterr().err) == (size == 2000)


@pytest.mark.long
@pytest.mark.parametrize("has_a_length", [False, True])
def test_a_slow_sampler(script, capfd, has_a_length):
    loop = f"""
from time import process_time as now
class Slow(Sampler):
    def __iter__(self):
        for index in range(rank, 4000, 2):
            yield index
            end = now() + 0.0005
            while now() < end: pass
    if {has_a_length}:
        def __len__(self): return 2000
for epoch in range(first, 3):
    for i, x in enumerate(DataLoader(rows, 2, sampler=Slow())):
        if i >= skip: train(x)"""
    assert [SKIPS in each for each in findings(script, loop)] == [True] * has_a_length
    assert (f"{LEFT_OUT}: it takes too long" in capfd.readouterr().err) != has_a_length


@pytest.mark.long
@pytest.mark.parametrize("mend", ["skip = 0", "pass"])
def test_on_more_ranks(script, mend):
    loop = LOOPS["continue"][0].replace("MEND", mend)
    found = findings(script, loop, then="torchrun --nproc-per-node 4 train.py")
    assert [SKIPS in each for each in found] == [True] * (mend == "pass")


@pytest.mark.long
def test_rounds_between_evaluations_are_no_epochs(script):
    loop = """
for _ in range(9):
    for _ in range(12): train(rows[4 * done + rank])"""
    assert findings(script, loop) == []


#: It saves in shard SHARD of 40, after BATCH of its 500 batches.
SHARDS = """
from torch.utils.data import DataLoader
model, rows = DDP(nn.Linear(4, 4).cuda()), torch.randn(40, 2, 1000, 4)
optimizer, first, shard, skip = torch.optim.SGD(model.parameters()), 0, 0, 0
if os.path.exists("last.pt"):
    first, shard, skip, weights = torch.load("last.pt", "cpu")
    model.load_state_dict(weights)
def train(epoch, k):
    for i, x in enumerate(DataLoader(rows[k, rank, : 4 if k < SHARD else 1000], 2)):
        if i >= skip:
            model(x.cuda()).sum().backward()
            optimizer.step()
            if (epoch, k, i + 1, rank) == (0, SHARD, BATCH, 0):
                torch.save((epoch, k, i + 1, model.state_dict()), "last.pt")
"""
OVER_SHARDS = {
    "a range": "for k in range(shard, 40):\n        train(epoch, k); SKIP",
    "a generator": "for k in (n for n in range(shard, 40)):\n        train(epoch, k); SKIP",
    "continue": "for k, _ in enumerate(list(rows)):\n        if k >= shard: train(epoch, k); SKIP",
}


def over_shards(script, loop, mends, shard=2, batch=5, name="epoch"):
    text = f"{SHARDS}for epoch in range(first, 3):\n    {loop}\n    RESET"
    changes = {"SHARD": shard, "BATCH": batch, "SKIP": "pass", "RESET": "pass", "epoch": name}
    for old, new in (changes | mends).items():
        text = text.replace(old, str(new))
    job = meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=script(text).parent)
    return [each.message.splitlines()[0] for each in meshtrace.resume(job).findings]


@pytest.mark.long
@pytest.mark.parametrize(
    ("loop", "place"),
    [
        ("a range", {}),
        ("continue", {"name": "e"}),
        ("a range", {"shard": 39}),
        ("a generator", {}),
        ("a range", {"batch": 500}),
    ],
)
def test_an_epoch_over_several_loaders(script, capfd, loop, place):
    def found(**mends):
        return over_shards(script, OVER_SHARDS[loop], mends, **place)

    assert found(SKIP="skip = 0", RESET="shard = 0") == []
    (error,) = found(SKIP="skip = 0")
    is_counted = loop != "a generator" and "batch" not in place
    assert (
        f"skips its first {place.get('shard', 2)} rounds again" if is_counted else OTHER
    ) in error
    assert LEFT_OUT not in capfd.readouterr().err


@pytest.mark.long
def test_the_next_loader_starts_at_its_first_batch(script):
    (error,) = over_shards(script, OVER_SHARDS["a range"], {"RESET": "skip = shard = 0"})
    assert "the next loader skips its first 5 batches too" in error


@pytest.mark.long
@pytest.mark.parametrize("count", [4, 40])
def test_loops_that_follow_one_another_in_an_epoch(script, capfd, count):
    loop = "\n    ".join(f"if shard <= {k}: train(epoch, {k}); SKIP" for k in range(count))
    assert over_shards(script, loop, {"SKIP": "skip = 0", "RESET": "shard = 0"}) == []
    assert len(over_shards(script, loop, {"SKIP": "skip = 0"})) == (count == 4)
    note = f"{LEFT_OUT}: it has too many training loops in a row"
    assert (note in capfd.readouterr().err) == (count == 40)


@pytest.mark.long
def test_a_while_loop_over_loaders_is_named(script, capfd):
    loop = "k = shard\n    while k < 40:\n        train(epoch, k); k += 1; skip = 0"
    assert over_shards(script, loop, {"RESET": "shard = 0"}) == []
    assert f"{LEFT_OUT}: a while loop goes over its loaders" in capfd.readouterr().err
