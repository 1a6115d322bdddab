"""What a run is estimated to need on some hardware."""

from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from meshtrace.ir.collective import Phase

Bytes = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]

Use = Literal[
    "weights", "gradients", "optimizer", "activations", "communication", "workspace", "other"
]
#: The parts of a run outside its steps.
Occasion = Literal["set-up", "load", "evaluation", "save", "between steps"]


class Peak(msgspec.Struct, frozen=True):
    """The most that live tensors take in one part of the run, and the line that adds most."""

    phase: Phase | Occasion
    #: The step that it is in or comes after. None before the loop, and after it.
    step: int | None
    bytes: Bytes
    source: str | None

    @property
    def when(self) -> str:
        if self.phase in ("set-up", "load"):
            return f"in the {self.phase}"
        after = "after the loop" if self.step is None else f"after step {self.step:,}"
        if self.phase in ("evaluation", "save"):
            return f"in the {self.phase} {after if self.step != 0 else 'before step 1'}"
        return after if self.phase == "between steps" else f"in {self.phase}"


class Share(msgspec.Struct, frozen=True):
    """The seconds or the bytes that go to a module, or to a kind of kernel."""

    name: str
    amount: Amount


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


class Growth(msgspec.Struct, frozen=True):
    """Tensors that pile up, and fill the GPU before the job ends."""

    bytes_a_step: Bytes
    #: The step in which the GPU is full, and the line that makes most of them.
    full_at: int
    source: str | None
    #: The job's last step, if that is known.
    last_step: int | None
    #: False if that step lies in stages of training whose lengths could not be read.
    is_sure: bool = True


class Uncounted(msgspec.Struct, frozen=True):
    """Something that the skipped steps of a loop would do, and that may change its memory."""

    #: They take a branch that was never taken, or change a count by a rule, or their number is
    #: not known. ``source`` is the test, the assignment, or the loop.
    cause: Literal["branch", "count", "length"]
    source: str | None
    #: The step near which a branch is first taken, if that is known.
    step: int | None = None
    #: What later training has needed without that, if it is more than all that was counted.
    needed_bytes: Bytes | None = None

    @property
    def reason(self) -> str:
        when = f"near step {self.step:,}" if self.step else "in a skipped step"
        return {
            "branch": f"the code at {self.source} goes another way {when}",
            "count": f"a number at {self.source} goes on changing in the skipped steps",
            "length": f"the length of the loop at {self.source} is not known",
        }[self.cause]

    @property
    def advice(self) -> str:
        return {
            "branch": "Raise --until past that step, or make the change earlier for one estimate.",
            "count": "Estimate the job with that number at its largest.",
            "length": "Give that loop a limit.",
        }[self.cause]


class RankEstimate(msgspec.Struct, frozen=True, kw_only=True):
    """The figures of ``Estimate`` for one kind of rank, and what they are made of."""

    ranks: tuple[int, ...]
    peak_bytes: Bytes
    reserved_bytes: Bytes
    peak_phase: Phase | Occasion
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
    #: The peak of each part of the run, in order. The steps count as one part.
    peaks: tuple[Peak, ...] = ()
    outside_bytes: Bytes = 0
    #: The most that this rank's own tensors take in its host's memory.
    host_peak: Peak | None = None
    host_seconds: Amount = 0
    seconds_by_kernel: tuple[Share, ...] = ()
    seconds_by_module: tuple[Share, ...] = ()
    bytes_by_module: tuple[Share, ...] = ()
    growth: Growth | None = None

    @property
    def needed_bytes(self) -> int:
        return self.reserved_bytes + self.outside_bytes

    @property
    def host_bytes(self) -> int:
        return self.host_peak.bytes if self.host_peak else 0

    @property
    def peak(self) -> Peak:
        alone = Peak(self.peak_phase, None, self.peak_bytes, None)
        return next((each for each in self.peaks if each.phase == self.peak_phase), alone)


class Estimate(msgspec.Struct, frozen=True, kw_only=True):
    """The memory of a whole run, and the time of a steady step. Each figure is the worst rank's.

    Attributes:
        hardware: The name of the GPU.
        capacity_bytes: Its memory.
        peak_bytes: The most that live tensors take, at any time of the run.
        step_bytes: The same within the steps alone.
        reserved_bytes: The most that the caching allocator holds. If that does not fit, the least
            that it would need.
        outside_bytes: What the CUDA context and NCCL's buffers take besides.
        host_bytes: What the tensors of all ranks take in the memory of the fullest host.
        host_capacity_bytes: That host's memory, or None if the hardware does not say.
        step_seconds: The time of a step.
        compute_seconds: The part of it in which the GPU computes, or waits for its next kernel.
        host_seconds: The part of ``compute_seconds`` in which it waits for that.
        exposed_seconds: The rest, in which it waits for communication, copies or other stages.
        tokens_per_second: For each GPU. None unless the model looks tokens up in an embedding.
        samples_per_second: For each GPU, by the first size of the model's first argument.
        mfu: The model's FLOPs without recomputation, as a share of the GPU's peak in bf16.
        accuracy: The error that was measured on published runs, or against a profile.
        caveats: The ways in which this job is unlike those runs.
        uncounted: Set if the skipped steps of a loop would do something that no step which ran has
            done, with its ``cause``, ``source`` and ``step``. Later training is then left out of
            the figures, and is in ``needed_bytes`` if it needs more.
        ranks: For each kind of rank, its own figures. Its peak is split up in ``uses``,
            ``holders`` and ``bytes_by_module``, and its time in ``seconds_by_kernel``,
            ``seconds_by_module`` and ``exposures``. ``peaks`` has each part of the run,
            and ``growth`` the step at which a leak fills the GPU.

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
    step_bytes: Bytes | None = None
    outside_bytes: Bytes = 0
    host_bytes: Bytes = 0
    host_capacity_bytes: Bytes | None = None
    host_seconds: Amount = 0
    tokens_per_second: Amount | None = None
    samples_per_second: Amount | None = None
    mfu: Amount | None = None
    uncounted: Uncounted | None = None

    @property
    def fits(self) -> bool:
        """Whether every GPU and every host has the memory that it needs."""
        fit = all(each.needed_bytes <= self.capacity_bytes for each in self.ranks)
        return fit and self.host_bytes <= (self.host_capacity_bytes or self.host_bytes)


def fullest(ranks: Iterable[RankEstimate]) -> RankEstimate:
    return max(ranks, key=lambda each: each.needed_bytes)
