"""The random numbers of a DataLoader's worker, held against those of a real one."""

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


@pytest.mark.parametrize(
    "source", [WORKERS, WORKERS + ON_A_THREAD, STREAM], ids=["main", "helper", "stream"]
)
def test_a_loader_draws_what_a_real_worker_does(traced, source):
    code = f"import torch{source}print(drawn())"
    real = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not traced(f"{source}assert drawn() == {real.stdout}list(losses())").findings
