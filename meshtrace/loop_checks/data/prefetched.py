"""Finds the step that uses a batch which a helper thread has fetched."""

from collections import deque
from typing import NamedTuple

import torch

from meshtrace.loop_checks.data.batches import Fetch
from meshtrace.loop_checks.data.digests import Digest

#: How far a helper thread may be ahead of the loop, in batches.
_MAX_AHEAD = 1024


class _Waiting(NamedTuple):
    key: int
    fetch: Fetch
    #: Of the batch's largest tensor.
    digest: int | None


class Ahead:
    """A batch is known by its values, since the thread may have moved it to the GPU."""

    def __init__(self, digest: Digest) -> None:
        self._digest = digest
        self._waiting = deque[_Waiting](maxlen=_MAX_AHEAD)
        self._shapes = set[torch.Size]()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, key: int, fetch: Fetch, tensors: list[torch.Tensor]) -> None:
        if (largest := max(tensors, key=torch.numel, default=None)) is not None:
            self._shapes.add(largest.shape)
            self._waiting.append(_Waiting(key, fetch, self._digest(largest)))

    def take(self, tensor: torch.Tensor) -> dict[int, Fetch]:
        """Return the fetch of a tensor that the main thread uses, if it is from exactly one."""
        digest = (
            None if tensor.is_nested or tensor.shape not in self._shapes else self._digest(tensor)
        )
        found = [each for each in list(self._waiting) if each.digest == digest] if digest else []
        if len({(each.fetch.samples, *each.fetch.parts) for each in found}) != 1:
            return {}
        self._waiting.remove(first := found[0])
        return {first.key: first.fetch}
