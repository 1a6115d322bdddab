"""Hashes of what a DataLoader fetches. What has no true values has no hash."""

import zlib
from collections.abc import Callable, Mapping

import numpy
import torch

from meshtrace._torch.dispatch import hidden_from_modes, is_plain, tree_leaves
from meshtrace._torch.storages import has_data
from meshtrace.capture.provenance.contents import digest_of_values

Digest = Callable[[torch.Tensor], int | None]
_MAX_ITEMS = 64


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


def is_counted_off(tensor: torch.Tensor) -> bool:
    """Return whether its values follow a pattern such as ``i % 10``, which fits any samples."""
    if tensor.layout is not torch.strided or tensor.is_nested or not has_data(tensor):
        return False
    with hidden_from_modes():
        values = tensor.detach().flatten()[:4096].cpu()
        return not values.is_complex() and len(values.double().diff().unique()) <= 2
