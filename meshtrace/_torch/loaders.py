"""What a DataLoader's iterator works with, and how far it has come."""

from torch.utils.data import BatchSampler, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

LoaderIterator = _BaseDataLoaderIter


def batches_left(iterator: LoaderIterator) -> int | None:
    """Return None for a sampler of the user's, whose length may be slow to find, or wrong."""
    sampler = iterator._index_sampler
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    is_known = type(sampler).__module__.startswith(("torch.", "accelerate."))
    if not is_known or isinstance(iterator._dataset, IterableDataset):
        return None
    return len(iterator) - iterator._num_yielded


def indexed_dataset_of(iterator: LoaderIterator) -> object | None:
    return None if isinstance(iterator._dataset, IterableDataset) else iterator._dataset


def sampler_of(iterator: LoaderIterator) -> object:
    """Return the sampler that chooses the samples, inside any that only batch or share them out."""
    sampler = iterator._index_sampler
    for name in ("batch_sampler", "batch_sampler", "sampler"):
        sampler = getattr(sampler, "__dict__", {}).get(name, sampler)
    return sampler
