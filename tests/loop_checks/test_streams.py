"""Which samples a job gets from an IterableDataset, among ranks, workers and restarts."""

import pytest

from tests.loop_checks.test_samples import AHEAD, AT_RANDOM, FLIPPED, errors_of_a_resume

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
@pytest.mark.every(5)
def test_an_augmented_stream_must_find_its_place(script, tmp_path, name):
    parts, said = STREAMS[name]
    usual = {"sample": NOISY, "offset": 0, "skip": 0, "workers": 0, "restores": False}
    usual |= {"reader": "iter", "collate": None, "size": 2, "steps": 9}
    script(AHEAD + STREAM.format(**usual | parts))
    assert [each.startswith(said or "?") for each in errors_of_a_resume(tmp_path)] == [True] * bool(
        said
    )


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


@pytest.mark.long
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
        ("rows[i], get_worker_info().seed % 1", BY_RANK, 3, [WORKERS]),
        ("rows[i], os.getpid()", BY_RANK, 3, []),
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


def test_tasks_on_one_schedule_are_not_the_same_samples(traced):
    source = SHARED_OUT.format(sample="torch.randint(99, (4,)), i", share="", workers=3)
    assert not traced(source.replace("[0].cuda()", "[0].cuda().float()")).findings


@pytest.mark.parametrize(
    ("order", "is_wrong"),
    [
        ("torch.randperm(40)", True),
        ("torch.randperm(20) + 20 * get_worker_info().id", False),
        ("torch.randint(40, (120,))", False),
    ],
)
def test_workers_that_each_shuffle_the_whole_stream(traced, order, is_wrong):
    trace = traced(f"""
        from torch.utils.data import *
        rows = torch.randn(40, 4) + rank
        class Stream(IterableDataset):
            def __iter__(self): return iter(rows[{order}])
        optimizer = torch.optim.SGD((model := DDP(nn.Linear(4, 4).cuda())).parameters())
        for x in DataLoader(Stream(), 8, num_workers=2):
            model(x.cuda()).sum().backward()
            optimizer.step()
        """)
    assert ["2 workers" in each.message for each in trace.findings] == [True] * is_wrong
