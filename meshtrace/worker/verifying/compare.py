"""Compare one rank's part of a tensor with the same part of the reference.

Shards are never gathered: the gather is among the things that might be wrong.
"""

import numpy
import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from meshtrace.worker.verifying.tasks import Difference, Tolerance

#: By dtype: rtol, the share of the reference's scale that is added to atol, and atol.
TOLERANCES = {
    torch.float64: (1e-9, 1e-10, 1e-12),
    torch.float32: (1e-4, 1e-5, 1e-6),
    torch.float16: (5e-3, 2e-3, 1e-5),
    torch.bfloat16: (3e-2, 1.6e-2, 1e-5),
}
_NARROW = (0.25, 0.125, 1e-5)


def without_partials(tensor: DTensor) -> DTensor:
    """One axis at a time, which keeps to the plainest all_reduce."""
    for dim, placement in enumerate(tensor.placements):
        if placement.is_partial():
            placements = [*tensor.placements[:dim], Replicate(), *tensor.placements[dim + 1 :]]
            tensor = tensor.redistribute(placements=placements)
    return tensor


def random_gradient(output: torch.Tensor) -> torch.Tensor:
    """All ones would hide shards in the wrong order, and any error before a softmax."""
    whole = (
        torch.rand(output.shape, generator=torch.Generator().manual_seed(0))
        .add(0.5)
        .to(output.dtype)
    )
    if not isinstance(output, DTensor):
        return whole
    placements = [Replicate() if each.is_partial() else each for each in output.placements]
    return distribute_tensor(whole, output.device_mesh, placements, src_data_rank=None)


def plain(value: object) -> object:
    """A reference's value, in a form that another process can load."""
    if isinstance(value, numpy.ndarray | numpy.number) and value.dtype.kind in "biufc":
        return torch.as_tensor(value)
    if not torch.is_tensor(value):
        return value if isinstance(value, bool | int | float | str | None) else NotImplemented
    return _plain_tensor(value)


def _plain_tensor(value: torch.Tensor) -> torch.Tensor:
    value = value.full_tensor() if isinstance(value, DTensor) else value
    value = value.wait() if hasattr(value, "wait") else value
    return value.detach().to_dense().clone()


def _tolerance(
    expected: torch.Tensor, rtol: float | None, atol: float | None
) -> tuple[float, float]:
    if not (expected.is_floating_point() or expected.is_complex()):
        return rtol or 0.0, atol or 0.0
    relative, share, floor = TOLERANCES.get(expected.dtype.to_real(), _NARROW)
    sizes = _widened(expected).abs().nan_to_num(0, 0, 0)
    sizes = sizes[sizes > 0]
    # A few huge values, such as those of a mask, must not excuse an error in the rest.
    scale = (
        float(min(sizes.max(), 100 * sizes.kthvalue(len(sizes) // 8 + 1).values))
        if len(sizes)
        else 0.0
    )
    return relative if rtol is None else rtol, floor + share * scale if atol is None else atol


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _type(value: object) -> str:
    if not torch.is_tensor(value):
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def compare(
    got: object, expected: object, tolerance: Tolerance, *, mixed: bool = False
) -> Difference | None:
    """``mixed`` says that the step computed in 16 bits or fewer somewhere."""
    rtol, atol = tolerance.rtol, tolerance.atol
    if isinstance(got, float) and isinstance(expected, float):
        # It most likely came out of a float32 tensor.
        rtol = TOLERANCES[torch.float32][0] if rtol is None else rtol
        got, expected = torch.tensor([got, expected], dtype=torch.float64)
    elif not torch.is_tensor(got):
        got = plain(got)
    if _type(got) != _type(expected):
        return Difference(None if got is None else _type(got), _type(expected))
    if not (isinstance(got, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return None
    rtol, atol = _tolerance(expected, rtol, atol)
    shape, places = expected.shape, torch.arange(expected.numel()).view(expected.shape)
    if isinstance(got, DTensor):
        got = without_partials(got)
        if got._spec.shard_order and not got._spec.is_default_device_order(got._spec.shard_order):
            got = got.full_tensor()
        else:
            expected, places = (
                distribute_tensor(
                    whole, got.device_mesh, got.placements, src_data_rank=None
                ).to_local()
                for whole in (expected, places)
            )
            got = got.to_local()
    got = _plain_tensor(got)
    if got.numel() == expected.numel() == 0:
        return None
    if got.shape != expected.shape:
        return Difference(f"a shard {_type(got)}", f"a shard {_type(expected)}")
    got, expected = _widened(got), _widened(expected)
    if got.is_floating_point() or got.is_complex() or rtol or atol:
        wrong = ~torch.isclose(got, expected, rtol=rtol, atol=atol, equal_nan=True)
    else:
        wrong = got != expected
    if not wrong.any():
        return None
    first = places[wrong].argmin()
    index = tuple(int(i) for i in torch.unravel_index(places[wrong][first], shape)) if shape else ()
    values = (each[wrong][first].item() for each in (got, expected))
    shown = [f"{value:.7g}" if isinstance(value, float) else str(value) for value in values]
    may_be_rounding = (
        mixed
        and got.dtype is torch.float32
        and bool((got - expected).abs().max() < 0.02 * expected.abs().max())
    )
    return Difference(
        shown[0],
        shown[1],
        index,
        int(wrong.sum()),
        wrong.numel(),
        Tolerance(rtol, atol),
        may_be_rounding,
    )
