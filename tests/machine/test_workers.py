"""What a DataLoader's simulated workers fetch, held against what real ones do."""

import subprocess
import sys

import pytest

WORKERS = """
import random, numpy
class Noise(torch.utils.data.Dataset):
    def __len__(self): return 2
    def __getitem__(self, i): return torch.rand(1).item(), random.random(), numpy.random.rand()
def drawn():
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    seeding = lambda worker: random.seed(torch.initial_seed() + 7)
    loader = torch.utils.data.DataLoader(Noise(), None, num_workers=1, worker_init_fn=seeding)
    return [*loader, *loader, Noise()[0]]
"""


#: The main thread draws all the while.
ON_A_THREAD = """
import concurrent.futures, time
Noise.__len__ = lambda self: 30
def drawn():
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    batches = iter(torch.utils.data.DataLoader(Noise(), None, num_workers=1))
    fetched, own = concurrent.futures.ThreadPoolExecutor().submit(list, batches), []
    while len(own) < 300 or not fetched.done():
        own.append(Noise()[0])
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0), torch.empty((), dtype=int).random_()
    return fetched.result(), own == [Noise()[0] for _ in own]
"""


#: Its workers' shares are of different lengths.
STREAM = """
import random, numpy
class Reader:
    def __init__(self): self.state = {"place": 0}
class Stream(torch.utils.data.IterableDataset):
    def __init__(self): self.readers = [Reader()]
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        for _ in range([3, 8, 1][info.id]):
            (state := self.readers[0].state)["place"] += info.num_workers
            yield info.id, state["place"], torch.rand(1).item(), random.random(), numpy.random.rand()
def drawn():
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(Stream() + Stream(), 2, num_workers=3, collate_fn=list)
    return [*loader, *loader]
"""


#: Each worker leaves its number in every place that a fork would keep apart.
PLACES = """
import argparse, concurrent.futures, numpy, os
number, table, args, rng = None, {}, argparse.Namespace(number=None), numpy.random.default_rng(0)
class Stream(torch.utils.data.IterableDataset):
    kinds, own, closed = None, None, []
    def __del__(self): self.closed.append(1)
    def start(self, worker):
        global number
        number = table["id"] = args.number = Stream.kinds = self.own = worker
        os.environ["WORKER_NUMBER"] = str(worker)
    def seen(self):
        return number, table.get("id"), args.number, self.kinds, self.own, os.getenv("WORKER_NUMBER")
    def __iter__(self):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for _ in range(2):
                asked = pool.submit(lambda: torch.utils.data.get_worker_info().id).result()
                yield self.seen(), asked, rng.random()
def drawn():
    stream = Stream()
    loader = torch.utils.data.DataLoader(stream, None, num_workers=3, worker_init_fn=stream.start)
    return [*loader, stream.seen(), rng.random(), *loader, len(stream.closed)]
"""
CLOSURE = """
def drawn():
    shards = list(range(6))
    def start(worker):
        nonlocal shards
        shards = shards[worker::2]
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self): return iter(shards)
    loader = torch.utils.data.DataLoader(Stream(), None, num_workers=2, worker_init_fn=start)
    return [*loader, *loader, shards]
"""
HUGGING_FACE = """
import datasets
def drawn():
    stream = datasets.Dataset.from_dict({"x": range(40)}).to_iterable_dataset(5)
    stream = stream.shuffle(0, buffer_size=4).map(lambda row: {"y": row["x"] + 1})
    loader = torch.utils.data.DataLoader(stream, None, num_workers=2, persistent_workers=True)
    first = [row["y"] for row in loader]
    stream.set_epoch(1)
    return first, [row["y"] for row in loader], stream.state_dict()
"""
WEBDATASET = """
import webdataset as wds
def drawn():
    shards = wds.SimpleShardList([f"{n}.tar" for n in range(9)])
    stream = wds.DataPipeline(shards, wds.detshuffle(4, 4), wds.split_by_worker)
    loader = torch.utils.data.DataLoader(stream, None, num_workers=2)
    return [*loader, *loader]
"""


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(WORKERS, id="main"),
        pytest.param(WORKERS + ON_A_THREAD, id="helper"),
        pytest.param(STREAM, id="stream"),
        pytest.param(PLACES, id="places"),
        pytest.param(CLOSURE, id="closure"),
        pytest.param(HUGGING_FACE, id="datasets", marks=pytest.mark.stacks),
        pytest.param(WEBDATASET, id="webdataset", marks=pytest.mark.stacks),
    ],
)
def test_a_loader_fetches_what_real_workers_do(traced, source):
    code = f"import torch{source}print(drawn())"
    real = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not traced(f"{source}assert drawn() == {real.stdout}list(losses())").findings
