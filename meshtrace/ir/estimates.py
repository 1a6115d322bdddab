"""What a step is estimated to need on some hardware."""

from typing import Annotated, Literal

import msgspec

from meshtrace.ir.collective import Phase

Bytes = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]

Use = Literal["weights", "gradients", "optimizer", "activations", "communication"]


class Holder(msgspec.Struct, frozen=True):
    """The tensors that one line has made, and that are alive at the peak."""

    bytes: Bytes
    use: Use
    module: str | None
    source: str | None


class Exposure(msgspec.Struct, frozen=True):
    """How long the compute stream waits for the runs of one collective."""

    seconds: Amount
    calls: int
    phase: Phase
    call: str
    module: str | None
    source: str | None


class Span(msgspec.Struct, frozen=True, array_like=True):
    """A stream is busy. Times are seconds from the start of the step."""

    stream: str
    start: Amount
    end: Amount
    name: str
    phase: Phase
    source: str | None


class RankEstimate(msgspec.Struct, frozen=True, kw_only=True):
    """The figures of ``Estimate`` for one kind of rank, and what they are made of."""

    ranks: tuple[int, ...]
    peak_bytes: Bytes
    reserved_bytes: Bytes
    peak_phase: Phase
    uses: dict[Use, Bytes]
    holders: tuple[Holder, ...]
    compute_seconds: Amount
    #: The part of the wait in which a pipeline's other stages have not yet sent or asked.
    bubble_seconds: Amount
    communication_seconds: Amount
    flops: Amount
    exposures: tuple[Exposure, ...]
    spans: tuple[Span, ...]
    #: Live bytes over the step: the most in each of equally long slices.
    memory: tuple[Bytes, ...]


class Estimate(msgspec.Struct, frozen=True, kw_only=True):
    """The memory and the time of a steady step. Each figure is that of the worst rank.

    Attributes:
        hardware: The name of the GPU.
        capacity_bytes: Its memory.
        peak_bytes: The most that live tensors take.
        reserved_bytes: The most that the caching allocator holds. Above the capacity, the least
            that it would need.
        step_seconds: The time of a step.
        compute_seconds: The part of it in which the compute stream is busy.
        exposed_seconds: The rest, in which it waits for communication or for other stages.
        accuracy: The error that was measured on published runs.
        caveats: The ways in which this job is unlike those runs.
        ranks: For each kind of rank, its own figures, its peak by ``uses`` and by ``holders``, and
            its waits by ``exposures``.

    Example:
        >>> estimate = meshtrace.estimate(tp_mlp, "h100-sxm").estimate
        >>> estimate.fits, sum(estimate.ranks[0].uses.values()) == estimate.peak_bytes
        (True, True)
    """

    hardware: str
    capacity_bytes: Bytes
    peak_bytes: Bytes
    reserved_bytes: Bytes
    step_seconds: Amount
    compute_seconds: Amount
    exposed_seconds: Amount
    accuracy: str
    caveats: tuple[str, ...]
    ranks: Annotated[tuple[RankEstimate, ...], msgspec.Meta(min_length=1)]

    @property
    def fits(self) -> bool:
        """Whether every rank has the memory that it needs."""
        return self.reserved_bytes <= self.capacity_bytes
