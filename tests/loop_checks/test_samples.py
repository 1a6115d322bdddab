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
    assert ["starts over" in each for each in errors_of_a_resume(tmp_path)] == [True] * is_wrong


def read_ahead(source):
    source = source.replace(
        "enumerate(itertools.islice(loader,", "enumerate(ahead(itertools.islice(loader,"
    )
    return AHEAD + source.replace("None), done", "None)), done").replace(
        "(), 4,", "(), 4, num_workers=1,"
    )


@pytest.mark.parametrize("name", ["augmented", "augmented, with a sampler"])
@pytest.mark.extra
def test_the_samples_that_a_helper_thread_fetches(traced, name):
    source, is_wrong = SAME[name]
    assert [each.code for each in traced(read_ahead(source)).findings] == ["same-data"] * is_wrong


@pytest.mark.parametrize("name", ["augmented", "augmented, and goes on"])
def test_a_restart_whose_helper_thread_fetches(script, tmp_path, name):
    source, is_wrong = RESUMES[name]
    script(read_ahead(source))
    assert ["starts over" in each for each in errors_of_a_resume(tmp_path)] == [True] * is_wrong


def test_without_its_patch_augmentation_hides_the_same_samples(traced):
    assert not traced(SAME["augmented"][0], env={"MESHTRACE_SKIP_PATCHES": "fetches"}).findings
