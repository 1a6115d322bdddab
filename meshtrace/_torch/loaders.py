"""What a DataLoader's iterator works with, and how far it has come."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from torch.utils.data._utils.worker import _generate_state
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind

LoaderIterator = _BaseDataLoaderIter
#: Gives NumPy's seed in a worker, for the iterator's seed and the worker's number.
numpy_seed_for = _generate_state


def batches_left(iterator: LoaderIterator) -> int | None:
    """Return None for a sampler of the user's, whose length may be slow to find, or wrong."""
    sampler = iterator._index_sampler
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    is_known = type(sampler).__module__.startswith(("torch.", "accelerate."))
    if not is_known or isinstance(iterator._dataset, IterableDataset):
        return None
    return len(iterator) - iterator._num_yielded


def dataset_of(iterator: LoaderIterator) -> object:
    return iterator._dataset


def fetcher_of(iterator: Any) -> Any:
    return iterator._dataset_fetcher


def sampler_of(iterator: LoaderIterator) -> object:
    """Return the sampler that chooses the samples, inside any that only batch or share them out."""
    sampler = iterator._index_sampler
    for name in ("batch_sampler", "batch_sampler", "sampler"):
        sampler = getattr(sampler, "__dict__", {}).get(name, sampler)
    return sampler


def batches_given(iterator: LoaderIterator) -> int:
    return iterator._num_yielded


def skip_indices(iterator: LoaderIterator) -> object:
    """Take the next batch's indices from the sampler, and count that batch as given."""
    assert iterator._sampler_iter is not None
    indices = next(iterator._sampler_iter)
    iterator._num_yielded += 1
    return indices


def with_own_fetcher(
    start: Callable[[DataLoader[Any]], Any],
    loader: DataLoader[Any],
    fetcher: Callable[[int, Callable[[Any], Any]], object],
) -> object:
    """Start a copy of a loader, and let ``fetcher`` make what fetches its batches.

    That gets the workers' seed, and a function that makes torch's fetcher for a data set.
    """
    # A fetcher for a stream would begin to iterate over it at once.
    kind, vars(loader)["_dataset_kind"] = loader._dataset_kind, _DatasetKind.Map
    iterator = start(loader)
    options = (iterator._auto_collation, iterator._collate_fn, iterator._drop_last)
    iterator._dataset_kind = kind
    iterator._dataset_fetcher = fetcher(
        iterator._base_seed, lambda dataset: _DatasetKind.create_fetcher(kind, dataset, *options)
    )
    return iterator
