"""Hashes of what a DataLoader fetches. What has no true values has no hash."""

import itertools
import zlib
from collections.abc import Callable, Mapping

import numpy
import torch

from meshtrace._torch.dispatch import hidden_from_modes, is_plain, tree_leaves
from meshtrace._torch.storages import has_data
from meshtrace.capture.provenance.contents import digest_of_values

Digest = Callable[[torch.Tensor], int | None]
_MAX_ITEMS = 64
_IDS = (torch.int32, torch.int64)


def tensors_of(batch: object) -> list[torch.Tensor]:
    parts = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [each for each in parts if isinstance(each, torch.Tensor) and is_plain(each)]


def true_digest(is_made_up: Callable[[torch.Tensor], object], tensor: torch.Tensor) -> int | None:
    return None if is_made_up(tensor) else digest_of_values(tensor)


def digest_of_sample(sample: object, digest: Digest) -> int | None:
    """A single number may be only an index, and so does not count."""
    if isinstance(sample, torch.Tensor):
        return digest(sample) if is_plain(sample) and sample.dim() else None
    if isinstance(sample, numpy.ndarray):
        return None if sample.dtype.hasobject else zlib.crc32(sample.tobytes())
    if isinstance(sample, str | bytes):
        return hash(sample)
    items = list(sample.values()) if isinstance(sample, Mapping) else sample
    if not isinstance(items, list | tuple):
        return None
    if all(type(each) is int for each in items):
        return hash(tuple(items))
    parts = tuple(digest_of_sample(each, digest) for each in items[:_MAX_ITEMS])
    # A part without a hash may be all that tells two samples apart.
    is_known = all(part or type(each) is int for part, each in zip(parts, items, strict=False))
    return hash(tuple(filter(None, parts))) if is_known and any(parts) else None


def is_telling(tensor: torch.Tensor, batch: list[torch.Tensor]) -> bool:
    """Return whether two batches have the same samples if this tensor is equal in both.

    A label beside token ids may be only a task's number, since other ids are other samples.
    """
    largest = max(batch, key=torch.numel)
    is_beside_ids = largest.dtype in _IDS and 2 * tensor.numel() < largest.numel()
    return not (is_beside_ids or _is_counted_off(tensor))


def is_uniform(tensor: torch.Tensor) -> bool:
    """Return whether it has several values and all are equal, as a worker's number would be."""
    values = _first_values(tensor)
    return len(values) > 1 and len(set(values)) == 1


def _is_counted_off(tensor: torch.Tensor) -> bool:
    """Return whether its values follow a pattern such as ``i % 10``, which fits any samples."""
    values = _first_values(tensor)
    return bool(values) and len({b - a for a, b in itertools.pairwise(values)}) <= 2


def _first_values(tensor: torch.Tensor) -> list[float]:
    if tensor.layout is not torch.strided or tensor.is_nested or not has_data(tensor):
        return []
    with hidden_from_modes():
        return tensor.detach().flatten()[:4096].cpu().tolist()
