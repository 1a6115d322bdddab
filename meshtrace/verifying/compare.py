"""Compare one rank's part of a tensor with the same part of the reference.

Shards are never gathered: the gather is among the things that might be wrong.
"""

from dataclasses import dataclass

import torch

from meshtrace.verifying.parts import Part
from meshtrace.verifying.quantities import Difference, Tolerance
from meshtrace.verifying.rounding import allowance

#: By dtype: rtol, and the share of the reference's scale that is atol.
TOLERANCES = {
    torch.float64: (1e-9, 1e-10),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (5e-3, 2e-3),
    torch.bfloat16: (3e-2, 1.6e-2),
}
_NARROW = (0.25, 0.125)
#: A weight is stored with so many times its epsilon in error, however small its update.
_STORAGE_ERROR = 2
_NOISE_MARGIN = 2.5


@dataclass
class Expected:
    value: object
    #: For a weight or a buffer that the step changed: what it was before.
    before: torch.Tensor | None = None
    #: How far other rounding has moved each element, once that has been measured.
    moved: torch.Tensor | None = None
    #: Whether the reference computed in 16 bits, where even sound values move by percents.
    is_coarse: bool = False
    #: How much further each element may be off, for the steps that came before.
    drift: torch.Tensor | None = None
    #: The norm of an error that is noise, wherever it falls.
    noise: float = 0.0


def as_tensor(value: object) -> torch.Tensor | None:
    """Return floating-point values in a dtype that is wide enough to subtract them, or None for
    others.
    """
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        return value.float() if value.itemsize < 4 else value
    return None


def shows_nothing(expected: Expected) -> bool:
    """Return whether equal values would prove nothing.

    NaN equals NaN whatever went before. Some infinities, as in a mask, are values like any.
    """
    values = as_tensor(expected.value)
    if values is None or not values.numel():
        return False
    return bool(values.isnan().any() or not values.isfinite().any())


def _scale(sizes: torch.Tensor) -> float:
    """Return the usual size of a tensor's values.

    A few huge values, such as those of a mask, must not excuse an error in the rest.
    """
    sizes = sizes[sizes > 0]
    if not len(sizes):
        return 0.0
    return float(min(sizes.max(), 100 * sizes.kthvalue(len(sizes) // 8 + 1).values))


def _has_16_bit_error(expected: Expected, sizes: torch.Tensor) -> bool:
    """Return whether a float32 value is only as exact as 16 bits.

    Under mixed precision a float32 gradient has only the digits that it was computed with.
    """
    if not expected.is_coarse or expected.moved is None or not sizes.numel():
        return False
    before = as_tensor(expected.before)
    if before is not None and before.shape == sizes.shape:
        sizes = (sizes - before.abs()).abs()
    return bool(expected.moved.max() > TOLERANCES[torch.float32][0] * sizes.max())


def limits_of(
    expected: Expected, values: torch.Tensor, given: Tolerance
) -> tuple[torch.Tensor, Tolerance]:
    """Return how far each element may be off, and the tolerance to tell the user."""
    # A Python float most likely came out of a float32 tensor.
    dtype = getattr(expected.value, "dtype", torch.float32).to_real()
    relative, share = TOLERANCES.get(dtype, _NARROW)
    sizes, info = values.abs().nan_to_num(0, 0, 0), torch.finfo(dtype)
    if _has_16_bit_error(expected, sizes) and dtype.itemsize > 2:
        relative, share = TOLERANCES[torch.bfloat16]
    extra = torch.zeros_like(sizes)
    before = as_tensor(expected.before)
    is_update = before is not None and before.shape == values.shape and given.atol is None
    if before is not None and is_update:
        extra, sizes = (
            _STORAGE_ERROR * info.eps * sizes,
            (values - before).abs().nan_to_num(0, 0, 0),
        )
    rtol = relative if given.rtol is None else given.rtol
    # Below the smallest normal number, a dtype has only whole steps of one size.
    atol = share * _scale(sizes) + 4 * info.tiny * info.eps if given.atol is None else given.atol
    if expected.moved is not None and given.atol is None:
        only_noise = expected.is_coarse and not is_update
        extra = extra + allowance(sizes, expected.moved, only_noise=only_noise)
    if expected.drift is not None and given.atol is None:
        extra = extra + expected.drift
    return rtol * sizes + atol + extra, Tolerance(rtol, atol)


def _type(value: object) -> str:
    if not isinstance(value, torch.Tensor | Part):
        return repr(value)
    dtype = value.values.dtype if isinstance(value, Part) else value.dtype
    return f"{str(dtype).removeprefix('torch.')}{list(value.shape)}"


def compare(got: object, expected: Expected, given: Tolerance, *, mixed: bool) -> Difference | None:
    """Return how a rank's value differs, if it does.

    ``mixed`` says that the step computed in 16 bits somewhere.
    """
    wanted = expected.value
    if isinstance(got, float) and isinstance(wanted, float):
        got, wanted = as_tensor(got), as_tensor(wanted)
    if _type(got) != _type(wanted):
        return Difference(None if got is None else _type(got), _type(wanted))
    if not (isinstance(got, torch.Tensor | Part) and isinstance(wanted, torch.Tensor)):
        return None
    if (values := as_tensor(wanted)) is not None:
        limits, tolerance = limits_of(expected, values, given)
    else:
        tolerance = Tolerance(given.rtol or 0.0, given.atol or 0.0)
        limits = (given.rtol or 0.0) * wanted.double().abs() + (given.atol or 0.0)
    shape, numbers = wanted.shape, torch.arange(wanted.numel()).view(wanted.shape)
    before = expected.before if _type(expected.before) == _type(wanted) else None
    start = torch.zeros_like(wanted) if before is None else before
    part = got if isinstance(got, Part) else Part(got, got.shape)
    got = part.values
    if not got.numel() and part.home is not None:  # The rank holds none of a DTensor.
        return None
    wanted, limits, places, start = map(part.cut_from, (wanted, limits, numbers, start))
    if got.numel() == wanted.numel() == 0:
        return None
    if got.shape != wanted.shape:
        return Difference(f"a shard {_type(got)}", f"a shard {_type(wanted)}")
    wide = torch.complex128 if got.is_complex() else torch.float64
    a, b = got.to(wide), wanted.to(wide)
    is_equal = (a == b) | (a.isnan() & b.isnan()) if values is not None else got == wanted
    wrong = ~(is_equal | ((limits > 0) & ((a - b).abs() <= limits)))
    if not wrong.any() or _is_noise(a - b, b - start.to(wide), expected.noise):
        return None
    first = places[wrong].argmin()
    index = tuple(int(i) for i in torch.unravel_index(places[wrong][first], shape)) if shape else ()
    pair = (each[wrong][first].item() for each in ((got, wanted) if values is None else (a, b)))
    ours, theirs = (f"{value:.7g}" if isinstance(value, float) else str(value) for value in pair)
    is_near = bool((a - b).abs().max() < 0.02 * b.abs().max())
    may_be_rounding = mixed and got.itemsize <= 4 and values is not None and is_near
    counts = (int(wrong.sum()), wrong.numel())
    return Difference(ours, theirs, index, *counts, tolerance, may_be_rounding, *_overall(a, b))


def _is_noise(error: torch.Tensor, signal: torch.Tensor, noise: float) -> bool:
    """Return whether an error is only rounding noise.

    Noise points anywhere, so that little of it lies along the signal. A wrong scale does.
    """
    along = (error * signal.conj()).sum().abs()
    return bool(error.norm() < _NOISE_MARGIN * noise and along <= noise * signal.norm())


def _overall(got: torch.Tensor, wanted: torch.Tensor) -> tuple[float | None, float | None]:
    """Return the fields ``error`` and ``factor`` of a difference."""
    size = float(wanted.norm())
    if not 0 < size < torch.inf or wanted.numel() < 2 or not got.isfinite().all():
        return None, None
    factor = float((got * wanted.conj()).sum().real) / size**2
    is_multiple = (got - factor * wanted).norm() < 0.01 * min(abs(factor), abs(factor - 1)) * size
    return round(float((got - wanted).norm()) / size, 2), round(factor, 3) if is_multiple else None
