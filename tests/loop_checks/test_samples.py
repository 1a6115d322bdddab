"""Which samples a job trains on, where random numbers make each batch another."""

import subprocess
import sys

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
    "a default generator's order": (text(FLIPPED, "RandomSampler(Images())", skip="0"), False),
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


def test_without_its_patch_augmentation_hides_the_same_samples(traced):
    assert not traced(SAME["augmented"][0], env={"MESHTRACE_SKIP_PATCHES": "fetches"}).findings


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


def test_a_loader_draws_what_a_real_worker_does(traced):
    code = f"import torch{WORKERS}print(drawn())"
    real = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not traced(f"{WORKERS}assert drawn() == {real.stdout}list(losses())").findings
