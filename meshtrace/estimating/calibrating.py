"""Taking an estimate's rates from a profile of the user's own cluster."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import msgspec

from meshtrace.errors import UsageError
from meshtrace.estimating.calibration import calibration
from meshtrace.estimating.durations import Durations
from meshtrace.estimating.estimator import Timing, estimate_of, step_seconds
from meshtrace.estimating.hardware import Hardware, known_hardware
from meshtrace.estimating.replay import Played
from meshtrace.estimating.taping.tape import Precision, Tape, Work
from meshtrace.ir import Trace
from meshtrace.ir.cost import itemsize, total_bytes
from meshtrace.ir.estimates import Estimate
from meshtrace.ir.layout import WORLD_AXIS, Layout
from meshtrace.ir.profiles import Profile, TimedOp, as_in, is_rotation, outline_of

#: Which constant an op's time goes by, from its name or else from its kernel's.
_CONSTANTS = {
    "attention": re.compile(r"attention|attn|flash|fmha|sdpa"),
    "convolution": re.compile(r"convolution"),
    "matmul": re.compile(r"mm(_|$)|gemm|nvjet|matmul"),
}
_NAMES = {
    "matmul": "matmuls",
    "attention": "attention",
    "convolution": "convolutions",
    "memory": "other kernels",
    "nvlink": "collectives on NVLink",
    "network": "collectives between hosts",
}
_SIGN = " (+ is too long)"
#: Smaller calls take as long as their latency, and tell nothing of a link's rate.
_LEAST_BYTES = 1 << 20
#: For each constant: the seconds that we would estimate, and those that were measured.
_Times = dict[str, tuple[float, float]]


def hardware_for(profile: Profile, given: Hardware | None) -> Hardware:
    """Return the hardware that was given, or else the built-in one that the profile ran on."""
    if (gpu := profile.gpu) is None or not profile.ops:
        raise UsageError(
            f"{profile.name} has no kernels to take rates from; profile a job on GPUs, with "
            "ProfilerActivity.CUDA"
        )
    offered = [given] if given else known_hardware().values()
    alike = [each for each in offered if abs(each.compute_capability - gpu.capability) < 0.05]
    best = min(alike, key=lambda each: abs(each.capacity - gpu.memory), default=None)
    if best and (given or abs(best.capacity - gpu.memory) < gpu.memory / 50):
        return best
    other = f"and not on {given.name}" if given else "which is not built in; give --hardware"
    raise UsageError(f"{profile.name} was taken on {gpu.name!r}, {other}")


def calibrated(
    trace: Trace, tapes: Mapping[int, Tape], hardware: Hardware, profile: Profile
) -> Estimate:
    """Return the estimate with the profile's rates. Its ``accuracy`` says how far off ours were."""
    usual, timing = calibration().constants, Timing(trace, tapes, hardware)
    played, durations = timing.play(usual), timing.durations(usual)
    rank = profile.rank if profile.rank in played else min(played)
    # The profile may be of another job, whose hosts are taken to be full.
    is_of_the_job = _is_of_the_job(profile, trace, timing.layout, rank, played[rank])
    links = durations if is_of_the_job else Durations(hardware, usual)
    times = _matmul_times(profile, durations) | _link_times(profile, links)
    if is_of_the_job:
        times |= _kernel_times(profile, played[rank])
    ratios = {name: ours / real for name, (ours, real) in times.items() if ours and real}
    changed = {name: getattr(usual, name) * ratio for name, ratio in ratios.items()}
    estimate = estimate_of(trace, tapes, hardware, msgspec.structs.replace(usual, **changed))
    off = ", ".join(f"{ratio - 1:+.0%} for {_NAMES[name]}" for name, ratio in ratios.items())
    words = [f"Against {profile.name}, the built-in times were off by {off}{_SIGN}." if off else ""]
    words.append(
        "This estimate uses the profile's rates." if off else f"{profile.name} gave no rate."
    )
    if is_of_the_job:
        real = statistics.median(profile.steps)
        words.append(
            f"Its step took {real * 1e3:,.1f} ms. The estimate of that was off by "
            f"{step_seconds(played) / real - 1:+.0%}, and is now off by "
            f"{estimate.step_seconds / real - 1:+.0%}."
        )
    else:
        words.append("Its steps are not this job's, so their times are not compared.")
    return msgspec.structs.replace(estimate, accuracy=" ".join(filter(None, words)))


def _constant_of(op: TimedOp) -> str:
    found = (
        name
        for text in (op.name, op.kernel.lower())
        for name, words in _CONSTANTS.items()
        if words.search(text)
    )
    return next(found, "memory")


def _matmuls(profile: Profile) -> Iterator[tuple[Work, float]]:
    """Yield each matmul whose shapes were recorded, and its seconds."""
    for op in profile.ops:
        first = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "addmm": 1, "baddbmm": 1}.get(op.name[6:])
        shapes = [] if first is None else op.shapes[first : first + 2]
        if len(shapes) == 2 and all(len(each) > 1 for each in shapes) and len(op.dtypes) > 1:
            (*rows, depth), columns, width = shapes[0], shapes[1][-1], itemsize(op.dtypes[1])
            is_tf32 = re.search("tf32|tensorop_s", op.kernel)
            wide: Precision = "tf32" if is_tf32 else "full"
            precision: Precision = "8-bit" if width == 1 else "16-bit" if width == 2 else wide
            results = math.prod(rows) * columns
            size = (results + sum(map(math.prod, shapes))) * width
            alignment = math.gcd(16, *(each * width for each in (rows[-1], depth, columns)))
            work = Work(size, 2 * results * depth, precision, "matmul", depth, alignment=alignment)
            yield work, op.seconds


def _matmul_times(profile: Profile, durations: Durations) -> _Times:
    """Odd sizes are left out. Whether they are slow depends on strides, and on padding."""
    usual = (each for each in _matmuls(profile) if each[0].alignment == 16)
    pairs = [(durations.of_kernel(work), seconds) for work, seconds in usual]
    return {"matmul": (sum(ours for ours, _ in pairs), sum(real for _, real in pairs))}


def _link_times(profile: Profile, durations: Durations) -> _Times:
    """A kernel also waits for its slowest peer, so the fastest run of each call counts."""
    layout, runs = Layout({WORLD_AXIS: profile.world_size}), defaultdict(list)
    for call, seconds in profile.calls:
        size = max(total_bytes(call.inputs) or 0, total_bytes(call.outputs) or 0)
        if seconds and size >= _LEAST_BYTES and call.kind not in ("send", "recv"):
            runs[msgspec.structs.replace(call, step=1, phase="forward")].append(seconds)
    times: _Times = {}
    for call, seen in runs.items():
        if len(members := layout.members(call, profile.rank)) > 1:
            link = "nvlink" if durations.spread(members)[0] == 1 else "network"
            ours, real = times.get(link, (0, 0))
            estimated = durations.of_call(call, members, layout.mesh)
            times[link] = ours + estimated * len(seen), real + min(seen) * len(seen)
    return times


def _kernel_times(profile: Profile, played: Played) -> _Times:
    ours, real = defaultdict[str, float](float), defaultdict[str, float](float)
    for kernel, start, end in played.kernels:
        if (kind := kernel.work.kind) != "host copy":
            ours[kind if kind in _CONSTANTS else "memory"] += end - start
    for op in profile.ops:
        if not re.search("HtoD|DtoH", op.kernel):
            real[_constant_of(op)] += op.seconds / len(profile.steps)
    return {name: (seconds, real[name]) for name, seconds in ours.items() if name in real}


def _is_of_the_job(
    profile: Profile, trace: Trace, layout: Layout, rank: int, played: Played
) -> bool:
    """Return whether a step of the profile makes this job's calls, and has its matmuls' FLOPs.

    Without shapes, a profile cannot tell one value of ``--vary`` from another.
    """
    if profile.world_size != trace.world_size:
        return False
    real = sum(work.flops for work, _ in _matmuls(profile)) / len(profile.steps)
    flops = Counter[str]()
    for kernel, _, _ in played.kernels:
        flops[kernel.work.kind] += kernel.work.flops
    if abs(flops["matmul"] - real) > real / 20 if real else trace.varied:
        return False
    ours = [outline_of(call, layout, rank) for call, _ in played.calls]
    world, steps = Layout({WORLD_AXIS: profile.world_size}), defaultdict(list)
    for call, _ in profile.calls:
        steps[call.step].append(outline_of(call, world, profile.rank))
    if not (ours or steps):
        return bool(real)
    return any(is_rotation(ours, as_in(ours, step)) for step in steps.values())
