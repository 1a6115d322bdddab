"""Epochs that repeat the last, however they are shuffled, and twins that only seem to."""

import pytest

EPOCHS = """
import random, numpy
from torch.utils.data import *
shards = torch.randn(3, 12, 4) + rank
def by_python(seed, n=12):
    random.Random(seed).shuffle(order := list(range(n)))
    return order
def by_numpy(seed, n=12): return numpy.random.default_rng(seed).permutation(n).tolist()
def by_torch(seed): return torch.randperm(12, generator=torch.Generator().manual_seed(seed)).tolist()
def by_weights(seed):
    return WeightedRandomSampler([1, 2] * 6, 12, generator=torch.Generator().manual_seed(seed))
def by_default(seed, module):
    module.seed(seed)
    module.shuffle(order := list(range(12)))
    return order
def noisy(x): return x + torch.rand(1)
def by_hand(order, rows=shards[0], n=2): return rows[order].split(n)
class Rows(Dataset):
    def __init__(self, change=lambda x: x): self.rows, self.change = shards[0], change
    def __len__(self): return 12
    def __getitem__(self, i): return self.change(self.rows[i])
    def holding(self, rows):
        self.rows = rows
        return self
class Buffered(IterableDataset):
    def __init__(self, seed): self.seed = seed
    def __iter__(self):
        own = random.Random(self.seed)
        for part in shards[0].split(4):
            own.shuffle(part := list(part))
            yield from part
def shared(data): return DataLoader(data, 2, sampler=DistributedSampler(data))
own, fixed = random.Random(rank), list(range(12))
plain, augmented, unseen = Rows(), Rows(noisy), Rows(lambda x: x + own.random())
model = DDP(nn.Linear(4, 4).cuda())
optimizer = torch.optim.SGD(model.parameters())
for epoch in range(2):
    for x in BATCHES:
        model(x.cuda()).sum().backward()
        optimizer.step()
"""
SEEDED = {
    "Python's": "by_hand(by_python({}))",
    "NumPy's": "by_hand(by_numpy({}))",
    "Python's default": "by_hand(by_default({}, random))",
    "NumPy's default": "by_hand(by_default({}, numpy.random))",
    "torch's, with noise": "map(noisy, by_hand(by_torch({})))",
    "a sampler, augmented": "DataLoader(augmented, 2, sampler=by_numpy({}))",
    "a sampler with weights": "DataLoader(augmented, 2, sampler=by_weights({}))",
    "a stream's buffer": "DataLoader(Buffered({}), 2)",
    "a worker's buffer": "DataLoader(Buffered({}), 2, num_workers=1)",
}


def findings(traced, batches, **options):
    return [each.message for each in traced(EPOCHS.replace("BATCHES", batches), **options).findings]


@pytest.mark.parametrize("name", SEEDED)
def test_a_shuffle_needs_the_epoch_in_its_seed(traced, name):
    (said,) = findings(traced, SEEDED[name].format(0))
    assert said.startswith("two epochs in a row have the same order; the first starts at step 1\n")
    assert not findings(traced, SEEDED[name].format("epoch"))


NEW_SAMPLES = {
    "another shard": "by_hand(by_torch(0), shards[epoch])",
    "one split, drawn from": "(x[torch.randint(6, (2,))] for x in by_hand(by_torch(0) * 4, n=6))",
    "one split, drawn from by Python": "(x[random.sample(range(6), 2)] for x in by_hand(by_torch(0) * 4, n=6))",
    "another shard, by NumPy": "map(noisy, by_hand(by_numpy(0), shards[epoch]))",
    "a data set for each shard": "shared(Rows(noisy).holding(shards[epoch]))",
    "a data set that loads a shard": "shared(plain.holding(shards[epoch]))",
    "a data set that shuffles itself": "shared(augmented.holding(shards[0][by_python(epoch)]))",
    "one split, and a new order": "map(noisy, by_hand(by_python(epoch, 8), shards[0][by_torch(0)]))",
    "one list, shuffled again": "random.Random(0).shuffle(fixed) or by_hand(fixed)",
    "a batch's rows": "(x[by_python(0, 2)] for x in by_hand(fixed))",
    "a sample's parts": "DataLoader(Rows(lambda x: x[by_python(0, 4)]), 2)",
}


@pytest.mark.parametrize("name", NEW_SAMPLES)
def test_an_equal_shuffle_may_give_other_batches(traced, name):
    assert not findings(traced, NEW_SAMPLES[name])


@pytest.mark.parametrize("data", ["unseen", "Rows(lambda x: x[torch.randperm(16) % 4][:4])"])
def test_augmentation_does_not_hide_a_missing_set_epoch(traced, data):
    (said,) = findings(traced, f"shared({data})")
    assert "Call the sampler's set_epoch" in said


ACCUMULATING = """
from torch.utils.data import *
data, held_out = torch.randn(44, 4), torch.randn(12, 4)
model, sampler = DDP(nn.Linear(4, 4).cuda()), DistributedSampler(data, shuffle={shuffles})
optimizer = torch.optim.SGD(model.parameters())
for epoch in range(3):
    sampler.set_epoch({epoch})
    for n, x in enumerate(DataLoader(data, 2, sampler=sampler), 1):
        model(x.cuda()).sum().backward()
        n % 3 or optimizer.step()
    with torch.no_grad():
        [model(x.cuda()) for x in DataLoader(held_out, 2, sampler=DistributedSampler(held_out))]
"""


@pytest.mark.parametrize(
    ("shuffles", "epoch", "is_wrong"), [(True, 0, True), (True, "epoch", False), (False, 0, False)]
)
def test_an_epoch_that_begins_inside_a_step(traced, shuffles, epoch, is_wrong):
    trace = traced(ACCUMULATING.format(shuffles=shuffles, epoch=epoch))
    assert [each.code for each in trace.findings] == ["same-data"] * is_wrong


def test_without_its_patch_only_torchs_shuffles_are_heard(traced):
    assert not findings(traced, "by_hand(by_python(0))", env={"MESHTRACE_SKIP_PATCHES": "shuffles"})


def test_a_data_set_on_the_gpu_is_not_kept_alive(traced):
    trace = traced("""
        import weakref
        from torch.utils.data import *
        model, alive = DDP(nn.Linear(4, 4).cuda()), weakref.WeakSet()
        for epoch in range(5):
            alive.add(data := TensorDataset(torch.randn(8, 4).cuda() + rank))
            batches = iter(DataLoader(data, 2, shuffle=True))
            list(losses(model, 4, lambda: next(batches)[0]))
        assert len(alive) == 1
        """)
    assert not trace.findings


@pytest.mark.stacks
@pytest.mark.parametrize("epoch", ["0", "epoch"])
def test_a_hugging_face_stream(traced, epoch):
    trace = traced(f"""
        import datasets
        rows = datasets.Dataset.from_dict({{"x": (torch.randn(48, 4) + rank).tolist()}})
        stream = rows.to_iterable_dataset(4).shuffle(1, buffer_size=16).with_format("torch")
        model = DDP(nn.Linear(4, 4).cuda())
        for epoch in range(2):
            stream.set_epoch({epoch})
            batches = iter(torch.utils.data.DataLoader(stream, 2))
            list(losses(model, 24, lambda: next(batches)["x"].cuda()))
        """)
    assert [each.code for each in trace.findings] == ["same-data"] * (epoch == "0")
