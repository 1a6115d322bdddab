"""How much of a value is rounding noise, measured by running the reference with other rounding.

A gradient that is zero in theory comes out as noise, with no digit that two right runs share. No
fixed floor tells that from a value that is small and exact. So, as in stochastic arithmetic, each
op's result is moved by a few random units in its last place, to see how far each value follows.
"""

from collections.abc import Iterable

import torch

from meshtrace._torch.dispatch import (
    OpOverload,
    fake_mode_is_on,
    in_backward,
    storage_of,
    tree_map_only,
)
from meshtrace._torch.modes import Args, Kwargs, LocalMode, operands

#: By how many times a dtype's epsilon results are moved, at most. 16 bits have none to spare.
_SHAKE = {2: 1, 4: 8, 8: 8}
#: A value may be off by so many times what the shaking moved it.
_MARGIN = 6
#: A value counts as noise if it moved by this share of itself.
_NOISY = 0.25
#: If this share of a tensor is noise, the others of that size count as noise too.
_NOISY_SHARE = 0.1


class OtherRounding(LocalMode):
    """It moves nothing until it knows which weights to ``spare``."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(seed)
        self._weights: set[object] | None = None
        #: The largest epsilon among the dtypes that the step computed in.
        self.epsilon = 0.0

    def spare(self, weights: Iterable[torch.Tensor]) -> None:
        self._weights = {storage_of(getattr(each, "_local_tensor", each)) for each in weights}

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        result = op(*args, **kwargs)
        if op.namespace != "aten" or op.is_view or op._schema.is_mutable or fake_mode_is_on():
            return result
        if self._weights is None or self._is_update(operands(args, kwargs), result):
            return result
        return tree_map_only(torch.Tensor, self._shaken, result)

    def _is_update(self, inputs: list[torch.Tensor], result: object) -> bool:
        """Return whether an op computes a new weight.

        Moving a new weight by its last place would drown an update of that size.
        """
        if torch.is_grad_enabled() or in_backward() or not isinstance(result, torch.Tensor):
            return False
        alike = (each for each in inputs if each.shape == result.shape and not each.is_sparse)
        return any(storage_of(each) in (self._weights or ()) for each in alike)

    def _shaken(self, tensor: torch.Tensor) -> torch.Tensor:
        is_real = (
            tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_meta
        )
        if not is_real or tensor.itemsize not in _SHAKE:
            return tensor
        epsilon = torch.finfo(tensor.dtype).eps
        self.epsilon = max(self.epsilon, epsilon)
        wide = torch.promote_types(tensor.dtype, torch.float32)
        draw = torch.rand(tensor.shape, generator=self._random, dtype=wide, device="cpu") * 2 - 1
        return tensor.clone().mul_((1 + draw * _SHAKE[tensor.itemsize] * epsilon).to(tensor.device))


def allowance(size: torch.Tensor, moved: torch.Tensor, *, only_noise: bool) -> torch.Tensor:
    """Return how far each value of this ``size`` may be off, given how far shaking has ``moved``
    it.

    ``only_noise`` allows nothing for values that kept some digits.
    """
    is_noise = (moved > 0) & (moved >= _NOISY * size)
    allowed = _MARGIN * (moved * is_noise if only_noise else moved)
    if is_noise.numel() and is_noise.sum() >= _NOISY_SHARE * is_noise.numel():
        # By chance a few of many such values hardly move.
        level = _MARGIN * moved[is_noise].median()
        allowed = torch.maximum(allowed, level * (size <= level))
    return allowed
