"""How far a DataLoader's iterator has come."""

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
