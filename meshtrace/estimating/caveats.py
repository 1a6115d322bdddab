"""What is known of an estimate's error, and where a job lies outside what was checked."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

from meshtrace.estimating.calibration import calibration
from meshtrace.estimating.hardware import Hardware, known_hardware
from meshtrace.estimating.replay import Played
from meshtrace.estimating.taping.tape import Kernel, Tape
from meshtrace.ir import Trace
from meshtrace.ir.cost import bytes_sent, format_bytes
from meshtrace.ir.words import plural

#: The CUDA context and NCCL's buffers are outside the allocator, and may not fit into less.
_LEAST_ROOM = 2 << 30


def accuracy() -> str:
    time, memory = calibration().time, calibration().memory
    return (
        f"This is an estimate. On {time.runs} published runs of dense Llama models, each left out "
        f"of the fit, its time was off by {time.mean:.0%} on average and {time.worst:.0%} at "
        f"worst; on the {memory.runs} that give reserved memory, that was off by "
        f"{memory.mean:.0%} and {memory.worst:.0%}."
    )


def about_hardware(hardware: Hardware) -> Iterator[str]:
    errors = calibration().time_on.get(hardware.name)
    if errors is None or hardware != known_hardware().get(hardware.name):
        yield f"no run on {hardware.name} was checked"
    elif errors.runs == 1:
        yield (
            f"the speed of {hardware.name} is fitted to one run, on GPUs with a power limit; "
            f"without it, that run's time was off by {errors.worst:.0%}"
        )


def about_memory(reserved: int, hardware: Hardware, *, was_flushed: bool) -> Iterator[str]:
    if reserved > hardware.capacity:
        return
    if was_flushed:
        yield "it fits only if the allocator gives its cache back, which stalls a step"
    if hardware.capacity - reserved < _LEAST_ROOM < hardware.capacity:
        room = format_bytes(hardware.capacity - reserved)
        yield f"only {room} is left for the CUDA context and NCCL's buffers, which are not counted"


def about_job(
    trace: Trace, tapes: Mapping[int, Tape], played: Mapping[int, Played], seconds: float
) -> Iterator[str]:
    calls = {call for each in played.values() for call, _ in each.calls}
    libraries = {call.cause.by for call in calls if call.cause}
    kernels = [kernel for each in played.values() for kernel, _, _ in each.kernels]
    has_rings = "context_parallel" in libraries
    is_routed = any(c.kind == "all_to_all" and c.cause and c.cause.kind == "direct" for c in calls)
    if trace.stand_ins or (is_routed and not has_rings):
        yield "experts were not checked; their loads are taken to be balanced"
    if has_rings:
        yield "context parallelism was not checked"
    elif any(call.peer is not None for call in calls):
        yield "the time of a pipeline was not checked against a published run"
        if played[min(played)].lacks_a_peer:
            yield "a stage's neighbour was not traced, so the bubble is too small"
    if seconds < (shortest := calibration().shortest_seconds) / 2:
        yield (
            f"no very short step was checked (the shortest took {shortest:.1f} s), and "
            "Python's own time, which is not counted, may decide one"
        )
    flops = Counter[bool]()
    for kernel in kernels:
        flops[kernel.work.precision == "16-bit"] += kernel.work.flops
    if flops[False] > flops[True] / 100:
        yield "only matmuls in 16 bits were checked"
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
        yield (
            "the last two steps differ, as a GAN's do. The figures are the last one's, except that "
            "reserved memory covers all"
        )
    if unknown := list(dict.fromkeys(op for tape in tapes for op in tape.unknown_ops)):
        names = ", ".join(unknown[:3]) + f" and {plural(len(unknown) - 3, 'other op')}" * (
            len(unknown) > 3
        )
        yield f"the arithmetic of {names} is guessed or left out"
