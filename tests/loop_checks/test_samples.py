"""Which samples a job trains on, where random numbers make each batch another."""

import pytest

import meshtrace

DATA = """
import itertools
from torch.utils.data import *
class Images(Dataset):
    def __len__(self): return 80
    def __getitem__(self, i): return SAMPLE
rows = torch.randn(80, 4, generator=torch.Generator().manual_seed(SEED))
torch.manual_seed(rank)
model, done = DDP(nn.Linear(4, 4).cuda()), 0
optimizer = torch.optim.SGD(model.parameters())
if os.path.exists("last.pt"):
    done, weights = torch.load("last.pt")
    model.load_state_dict(weights)
loader = DataLoader(Images(), 4, sampler=SAMPLER)
for step, (x, label) in enumerate(itertools.islice(loader, SKIP, None), done + 1):
    model(INPUT.cuda()).sum().backward()
    optimizer.step()
    rank or step != 5 or torch.save((step, model.state_dict()), "last.pt")
"""
PLAIN, FLIPPED = "rows[i], i % 10", "rows[i] + torch.rand(1), i % 10"
AT_RANDOM = "rows[n := int(torch.randint(80, ()))], n % 10"
SHARED = "DistributedSampler(Images())"


def text(sample, sampler, given="x", seed="0", skip="done"):
    parts = {"SAMPLER": sampler, "SAMPLE": sample, "INPUT": given, "SEED": seed, "SKIP": skip}
    filled = DATA
    for name, part in parts.items():
        filled = filled.replace(name, part)
    return filled


SAME = {
    "augmented": (text(FLIPPED, "None"), True),
    "augmented, with a sampler": (text(FLIPPED, SHARED), False),
    "noise": (text(PLAIN, "None", "(x + torch.randn_like(x))"), True),
    "each rank takes its share": (text(PLAIN, "None", "x.chunk(world)[rank]"), False),
    "each rank has its own rows": (text(PLAIN, "None", seed="rank"), False),
    "the index is ignored": (text(AT_RANDOM, "None"), False),
    "own rows, and equal labels": (text(FLIPPED, "None", seed="rank"), False),
    "two views, and no labels": (
        text("rows[i] + torch.rand(1), 0", "None", "x.repeat(2, 1)"),
        True,
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_ranks_that_fetch_the_same_samples(traced, name):
    script, is_wrong = SAME[name]
    said = [each.message.partition(",")[0] for each in traced(script).findings]
    assert said == ["ranks 0 and 1 train on the same samples"] * is_wrong


RESUMES = {
    "augmented": (text(FLIPPED, SHARED, skip="0"), True),
    "augmented, and goes on": (text(FLIPPED, SHARED), False),
    "noise": (text(PLAIN, SHARED, "(x + torch.randn_like(x))", skip="0"), True),
    "the index is ignored": (text(AT_RANDOM, "None", skip="0"), False),
    "the data set skips": (
        text("rows[n := (i + done * 4) % 80] + torch.rand(1), n % 10", "None", skip="0"),
        False,
    ),
    "a default generator's order": (text(FLIPPED, "RandomSampler(Images())", skip="0"), True),
    "a default generator's order, and goes on": (text(FLIPPED, "RandomSampler(Images())"), False),
    "a list of indices": (text(FLIPPED, "[*range(rank, 80, 2)]", skip="0"), True),
    "indices that are drawn one by one": (
        text(FLIPPED, "(int(torch.randint(80, ())) for _ in range(80))", skip="0"),
        False,
    ),
}


def errors_of_a_resume(folder, then=None):
    job = meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=folder)
    trace = meshtrace.resume(job, then and f"torchrun --nproc-per-node {then} train.py")
    return [each.message.splitlines()[0] for each in trace.errors]


@pytest.mark.parametrize("name", RESUMES)
def test_a_restart_that_fetches_other_samples(script, tmp_path, name):
    source, is_wrong = RESUMES[name]
    script(source)
    said = "the data starts over: step 6 gets the batch of step 1 after the restart"
    assert errors_of_a_resume(tmp_path) == [said] * is_wrong


AHEAD = """
import queue, threading
def ahead(loader):
    waiting = queue.Queue(2)
    threading.Thread(target=lambda: [waiting.put(each) for each in loader], daemon=True).start()
    return (waiting.get() for _ in range(9 - done))
"""
STREAM = """
import itertools, random
from torch.utils.data import *
rows = torch.randn(400, 4)
class Stream(IterableDataset):
    def __iter__(self):
        own = random.Random(done * 2 + rank)
        for i in range(rank + 2 * {offset}, 400, 2):
            yield {sample}
torch.manual_seed(rank)
model, done = DDP(nn.Linear(4, 4).cuda()), 0
if os.path.exists(f"{{rank}}.pt"):
    done, weights, state = torch.load(f"{{rank}}.pt")
    model.load_state_dict(weights)
batches = {reader}(DataLoader(Stream(), {size}, num_workers={workers}, collate_fn={collate}))
list(itertools.islice(batches, {skip}))
done and {restores} and torch.set_rng_state(state)
for step, _ in enumerate(losses(model, {steps} - done, lambda: next(batches)[0].cuda() / 2), done + 1):
    step != 5 or torch.save((step, model.state_dict(), torch.get_rng_state()), f"{{rank}}.pt")
"""
NOISY = "rows[i] + torch.rand(1), 0"
STARTS_OVER, OTHER = "the data starts over", "step 6 gets another batch"
MASKED = {"sample": "rows[i], 0", "collate": "lambda b: [default_collate(b)[0] * torch.rand(1)]"}
STREAMS = {
    "starts over": ({}, STARTS_OVER),
    "skips": ({"skip": "done"}, None),
    "is told its place": ({"offset": "done * 2"}, None),
    "draws each sample": ({"sample": AT_RANDOM}, None),
    "in a worker": ({"workers": 1}, STARTS_OVER),
    "in a worker, is told its place": ({"workers": 1, "offset": "done * 2"}, None),
    "in a worker, draws each sample": ({"workers": 1, "sample": AT_RANDOM}, None),
    "one too few": ({"sample": FLIPPED, "offset": "max(done - 1, 0) * 2"}, OTHER),
    "masked as it is collated": (MASKED | {"restores": True}, STARTS_OVER),
    "masked as it is collated, and goes on": (MASKED | {"workers": 1, "offset": "done * 2"}, None),
    "with its random state, draws each sample": ({"restores": True, "sample": AT_RANDOM}, None),
    "far ahead": (
        {"sample": "rows[i] + torch.rand(1), i", "offset": "done * 8", "size": 4, "steps": 30},
        OTHER,
    ),
    "on a helper thread": ({"reader": "ahead"}, STARTS_OVER),
    "on a helper thread, is told its place": ({"reader": "ahead", "offset": "done * 2"}, None),
    "its own generator draws each sample": ({"sample": "rows[own.randrange(80)], 0"}, None),
}


@pytest.mark.parametrize("name", STREAMS)
def test_an_augmented_stream_must_find_its_place(script, tmp_path, name):
    parts, said = STREAMS[name]
    usual = {"sample": NOISY, "offset": 0, "skip": 0, "workers": 0, "restores": False}
    usual |= {"reader": "iter", "collate": None, "size": 2, "steps": 9}
    script(AHEAD + STREAM.format(**usual | parts))
    assert [each.startswith(said or "?") for each in errors_of_a_resume(tmp_path)] == [True] * bool(
        said
    )


EPOCHS = """
from torch.utils.data import *
class Images(Dataset):
    def __len__(self): return 10
    def __getitem__(self, i): return torch.rand(4) + i
torch.manual_seed(rank)
model, done, own = DDP(nn.Linear(4, 4).cuda()), 0, torch.Generator().manual_seed(rank)
if os.path.exists(f"{{rank}}.pt"):
    done, weights, state = torch.load(f"{{rank}}.pt")
    model.load_state_dict(weights)
    {restores} and own.set_state(state)
for epoch in range(done, 3):
    batches = iter(DataLoader(Images(), 2, sampler={sampler}))
    list(losses(model, 5, lambda: next(batches).cuda()))
    epoch or torch.save((epoch + 1, model.state_dict(), own.get_state()), f"{{rank}}.pt")
"""


@pytest.mark.parametrize(
    ("sampler", "restores", "is_wrong"),
    [
        ("torch.randperm(10, generator=own).tolist()", False, True),
        ("torch.randperm(10, generator=own).tolist()", True, False),
        ("torch.randperm(10).tolist()", False, False),
    ],
)
def test_a_new_epoch_needs_the_generator_of_its_order(
    script, tmp_path, sampler, restores, is_wrong
):
    script(EPOCHS.format(sampler=sampler, restores=restores))
    assert [STARTS_OVER in each for each in errors_of_a_resume(tmp_path)] == [True] * is_wrong


def read_ahead(source):
    source = source.replace(
        "enumerate(itertools.islice(loader,", "enumerate(ahead(itertools.islice(loader,"
    )
    return AHEAD + source.replace("None), done", "None)), done").replace(
        "(), 4,", "(), 4, num_workers=1,"
    )


@pytest.mark.parametrize("name", ["augmented", "augmented, with a sampler"])
def test_the_samples_that_a_helper_thread_fetches(traced, name):
    source, is_wrong = SAME[name]
    assert [each.code for each in traced(read_ahead(source)).findings] == ["same-data"] * is_wrong


@pytest.mark.parametrize("name", ["augmented", "augmented, and goes on"])
def test_a_restart_whose_helper_thread_fetches(script, tmp_path, name):
    source, is_wrong = RESUMES[name]
    script(read_ahead(source))
    assert [STARTS_OVER in each for each in errors_of_a_resume(tmp_path)] == [True] * is_wrong


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_moves_on_only_in_its_worker(script, tmp_path, workers):
    source = f"""
        class Stream(torch.utils.data.IterableDataset):
            place = 0
            def __iter__(self):
                while True:
                    self.place += 1
                    yield torch.full((2, 4), self.place + rank / 2)
        stream, model = Stream(), DDP(nn.Linear(4, 4).cuda())
        if os.path.exists("last.pt"):
            stream.place, weights = torch.load("last.pt")
            model.load_state_dict(weights)
        batches = iter(torch.utils.data.DataLoader(stream, None, num_workers={workers}))
        for n, _ in enumerate(losses(model, batch=lambda: next(batches).cuda())):
            rank or n != 3 or torch.save((stream.place, model.state_dict()), "last.pt")
        """
    script(source)
    assert ["starts over" in each for each in errors_of_a_resume(tmp_path)] == [True] * workers


@pytest.mark.parametrize("persists", [False, True])
def test_a_persistent_worker_does_not_see_the_new_epoch(traced, persists):
    trace = traced(f"""
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                order = torch.randperm(9, generator=torch.Generator().manual_seed(self.epoch))
                return (torch.full((4,), each + rank / 2) for each in order.tolist())
        loader = torch.utils.data.DataLoader(Stream(), num_workers=1, persistent_workers={persists})
        model = DDP(nn.Linear(4, 4).cuda())
        for loader.dataset.epoch in range(2):
            batches = iter(loader)
            list(losses(model, batch=lambda: next(batches).cuda()))
        """)
    assert ["persistent worker" in each.message for each in trace.findings] == [True] * persists


def test_without_its_patch_augmentation_hides_the_same_samples(traced):
    assert not traced(SAME["augmented"][0], env={"MESHTRACE_SKIP_PATCHES": "fetches"}).findings


def test_a_stream_that_waits_for_the_loop_does_not_hang_the_restart(script, tmp_path):
    script("""
        import queue
        waiting = queue.Queue()
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self): return (waiting.get() + torch.rand(1) for _ in range(99))
        model, done, batches = DDP(nn.Linear(4, 4).cuda()), 0, iter(torch.utils.data.DataLoader(Stream()))
        if os.path.exists("last.pt"):
            done, weights = torch.load("last.pt")
            model.load_state_dict(weights)
        batch = lambda: waiting.put(torch.ones(4)) or next(batches).cuda()
        for step, _ in enumerate(losses(model, batch=batch), done + 1):
            rank or step != 5 or torch.save((step, model.state_dict()), "last.pt")
        """)
    assert not errors_of_a_resume(tmp_path)


SHARED_OUT = """
from torch.utils.data import *
rows = torch.randn(400, 4)
class Stream(IterableDataset):
    def __iter__(self):
        order = torch.randperm(400, generator=torch.Generator().manual_seed(0)).tolist()
        for n, i in enumerate(order{share}):
            yield {sample}
torch.manual_seed(rank)
batches = iter(DataLoader(Stream(), 4, num_workers={workers}))
list(losses(batch=lambda: next(batches)[0].cuda()))
"""
LABELLED, BY_RANK = "rows[i] + torch.rand(1), i", "[rank::2]"
BY_WORKER = "[get_worker_info().id::3]"
RANKS, WORKERS = "ranks 0 and 1 train on the same samples", "the 3 workers of a DataLoader"


@pytest.mark.parametrize(
    ("sample", "share", "workers", "said"),
    [
        (LABELLED, "", 0, [RANKS]),
        (LABELLED, BY_RANK, 0, []),
        (LABELLED, BY_RANK, 3, [WORKERS]),
        (LABELLED, BY_RANK + BY_WORKER, 3, []),
        (LABELLED, BY_WORKER, 3, [RANKS]),
        ("torch.randn(4), n % 10", "", 3, []),
        ("torch.ones(4), 0", "", 3, []),
    ],
)
def test_a_stream_is_shared_out_among_ranks_and_workers(traced, sample, share, workers, said):
    trace = traced(SHARED_OUT.format(sample=sample, share=share, workers=workers))
    assert len(trace.findings) == len(said)
    assert all(map(str.startswith, (each.message for each in trace.findings), said))


def test_workers_that_keep_their_number_in_a_global(traced):
    source = SHARED_OUT.format(
        sample=LABELLED, share=f"{BY_RANK}[ID::3]", workers="3, worker_init_fn=start"
    )
    assert not traced(f"def start(number):\n    global ID\n    ID = number{source}").findings
