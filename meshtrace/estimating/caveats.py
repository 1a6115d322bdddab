"""What is known of an estimate's error, and where a job lies outside what was checked."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

from meshtrace.estimating.allocator_options import options_in
from meshtrace.estimating.calibration import calibration
from meshtrace.estimating.hardware import Hardware, known_hardware
from meshtrace.estimating.replay import Played
from meshtrace.estimating.taping.tape import Kernel, Tape
from meshtrace.ir import Trace
from meshtrace.ir.cost import bytes_sent
from meshtrace.ir.estimates import Estimate
from meshtrace.ir.words import plural


def accuracy() -> str:
    time, memory = calibration().time, calibration().allocated
    return (
        f"This is an estimate. On {time.runs} published runs, each from a source that was left "
        f"out of the fit, step time was off by {time.mean:.0%} on average and {time.worst:.0%} at "
        f"worst. Allocated memory was off by {memory.mean:.1%} on average and "
        f"{memory.worst:.1%} at worst."
    )


def about_hardware(hardware: Hardware) -> Iterator[str]:
    if hardware.name not in calibration().gpus or hardware != known_hardware()[hardware.name]:
        yield f"no run on {hardware.name} was checked"


def about_memory(estimate: Estimate, tape: Tape, *, was_flushed: bool) -> Iterator[str]:
    if estimate.fits and was_flushed:
        yield "it fits only if the allocator gives its cache back, which stalls a step"
    if ignored := options_in(tape.allocator_options).ignored:
        yield f"these options of the allocator were ignored: {', '.join(ignored)}"


def _about_parallelism(kind: str) -> Iterator[str]:
    if errors := calibration().time_with.get(kind):
        yield (
            f"with {kind} parallelism, step time was off by {errors.mean:.0%} on average and "
            f"{errors.worst:.0%} at worst"
        )


def about_job(
    trace: Trace, tapes: Mapping[int, Tape], played: Mapping[int, Played], estimate: Estimate
) -> Iterator[str]:
    calls = {call for each in played.values() for call, _ in each.calls}
    libraries = {call.cause.by for call in calls if call.cause}
    kernels = [kernel for each in played.values() for kernel, _, _ in each.kernels]
    has_rings = "context_parallel" in libraries
    is_routed = any(c.kind == "all_to_all" and c.cause and c.cause.kind == "direct" for c in calls)
    if trace.stand_ins or (is_routed and not has_rings):
        yield "experts were not checked; their loads are taken to be balanced"
    if has_rings:
        yield from _about_parallelism("context")
    elif any(call.peer is not None for call in calls):
        yield from _about_parallelism("pipeline")
        if played[min(played)].lacks_a_peer:
            yield "a stage's neighbour was not traced, so the bubble is too small"
    if estimate.host_seconds > estimate.step_seconds / 4:
        yield "the host decides much of this step, and hosts differ in speed by a factor of two"
    if trace.reached and not trace.reached.ended:
        yield f"memory is known only up to step {trace.reached.step:,}, and not for the ending"
    flops = Counter[bool]()
    for work in (kernel.work for kernel in kernels):
        flops[work.precision.endswith("-bit") and work.kind != "convolution"] += work.flops
    if flops[False] > flops[True] / 100:
        yield "times of convolutions and 32-bit matmuls were checked on one H100 alone"
    phases = {kernel.place.phase for kernel in kernels}
    if "backward" not in phases:
        yield "no backward ran, so there are no gradients and no saved activations"
    elif "update" not in phases:
        yield "no optimizer ran, so its state is not counted"
    if any(bytes_sent(call, trace.mesh) is None for call in calls):
        yield "a collective whose size depends on data is counted as empty"
    yield from _about_tapes(list(tapes.values()))


def _about_tapes(tapes: list[Tape]) -> Iterator[str]:
    if not tapes[0].has_gpus:
        yield 'these are the CPU\'s kernels, which keep other tensors; set device="cuda"'
    if any(len(tape.boundaries) < 3 for tape in tapes):
        yield "only the first step was traced, and a later one may need more"
    steps = (tapes[0].entries[a:b] for a, b in itertools.pairwise(tapes[0].boundaries))
    flops = [sum(each.work.flops for each in step if type(each) is Kernel) for step in steps]
    if max(flops[-2:]) > 1.1 * min(flops[-2:]):
        yield ("the last two steps differ, as a GAN's do, and the time is the last one's")
    if unknown := list(dict.fromkeys(op for tape in tapes for op in tape.unknown_ops)):
        names = ", ".join(unknown[:3]) + f" and {plural(len(unknown) - 3, 'other op')}" * (
            len(unknown) > 3
        )
        yield f"the arithmetic of {names} is guessed or left out"
