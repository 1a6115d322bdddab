"""Hold the simulated GPU against the answers of a real H100, which gpu/record.py has written.

Each probe in gpu/ runs in a trace as it ran on that GPU. --all also lists each call that differs.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpu.jobs import HELD_OUT
from taping import GPU, recorded, taped_probe

from meshtrace.estimating.allocator import reserved_for
from meshtrace.estimating.calibration import calibration
from meshtrace.estimating.durations import Durations
from meshtrace.estimating.estimator import estimate_of
from meshtrace.estimating.hardware import find_hardware
from meshtrace.estimating.taping.tape import HOST, Allocate, EmptyCache, Free, Kernel

#: A job that makes no update is stopped after 1,024 backwards, so the ops are traced in shares.
SHARES = 8
KINDS = ("attention", "layer", "property")


def layers() -> Iterator[dict[str, Any]]:
    """Yield each case's figures, as `measured` in gpu/layers.py gives them."""
    durations = Durations(find_hardware(GPU), calibration().constants)
    sizes, marks = {}, []
    live = peak = seconds = 0
    for entry in taped_probe("layers.py", "--traced", steps=1)[1][0].entries:
        if type(entry) is Allocate and entry.stream != HOST:
            sizes[entry.buffer] = entry.bytes
            live += entry.bytes
            peak = max(peak, live)
        elif type(entry) is Free:
            live -= sizes.pop(entry.buffer, 0)
        elif type(entry) is Kernel and entry.stream != HOST:
            seconds += durations.of_kernel(entry.work)
        elif type(entry) is EmptyCache:
            marks.append((live, peak, seconds * 1e6))
            peak, seconds = live, 0
    for (start, _, _), (kept, first, there), (_, second, back) in zip(
        *[iter(marks)] * 3, strict=True
    ):
        yield {
            "forward": first - start,
            "kept": kept - start,
            "backward": second - start,
            "microseconds": [there, back],
        }


def job(name: str) -> dict[str, float]:
    trace, tapes = taped_probe("jobs.py", name, steps=3)
    estimate = estimate_of(trace, tapes, find_hardware(GPU))
    return {
        "allocated": reserved_for(tapes[0]).allocated,
        "reserved": estimate.reserved_bytes,
        "outside": estimate.outside_bytes,
        "seconds": estimate.step_seconds,
    }


def printed_by(*command: str) -> dict[str, str]:
    """Return the answers that a probe prints. A rank's output goes to this process's stderr."""
    with tempfile.TemporaryFile("w+") as file:
        stderr = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            taped_probe(*command, steps=10_000)
        finally:
            os.dup2(stderr, 2)
        file.seek(0)
        return dict(json.loads(line) for line in file if line.startswith('["'))


def verdict(real: str, ours: str) -> str:
    """Any two errors agree, whatever their words."""
    match real.startswith("="), ours.startswith("="):
        case True, True:
            return "same result" if real == ours else "other result"
        case False, False:
            return "both refuse"
        case True, False:
            return "only we refuse"
    return "only the GPU refuses"


def show_calls(real: Mapping[str, str], ours: Mapping[str, str], *, lists_all: bool) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for call in sorted(real.keys() & ours.keys()):
        kind, found = call.partition(" | ")[0], verdict(real[call], ours[call])
        counts["float8" if call.endswith("| float8") else kind if kind in KINDS else "others"][
            found
        ] += 1
        if lists_all and found not in ("same result", "both refuse"):
            print(f"  {call}\n    GPU:  {real[call]}\n    ours: {ours[call]}")
    for kind, own in counts.items():
        print(
            f"  {kind}, {own.total():,} calls:",
            ", ".join(f"{k} {n:,}" for k, n in own.most_common()),
        )


def summary(errors: Sequence[float]) -> str:
    sizes = sorted(map(abs, errors))
    return (
        f"mean {statistics.mean(sizes):.1%}, median {statistics.median(sizes):.1%}, "
        f"from {min(errors):+.1%} to {max(errors):+.1%}"
    )


def show_layers() -> None:
    times, sizes = defaultdict(list), []
    for (name, real), ours in zip(recorded("layers").items(), layers(), strict=True):
        times[name.partition(" | ")[0]].append(
            sum(ours["microseconds"]) / sum(real["microseconds"]) - 1
        )
        sizes.append(
            max(ours["forward"], ours["backward"]) / max(real["forward"], real["backward"]) - 1
        )
    for kind, errors in times.items():
        print(f"  time of {len(errors)} cases of {kind}: {summary(errors)}")
    print(f"  peak memory of all {len(sizes)}: {summary(sizes)}")


def show_jobs(names: Sequence[str]) -> None:
    real, errors = recorded("jobs"), defaultdict(list)
    for name in names:
        own = {figure: value / real[name][figure] - 1 for figure, value in job(name).items()}
        print(f"  {name}:", ", ".join(f"{figure} {off:+.1%}" for figure, off in own.items()))
        for figure, off in own.items():
            errors[figure].append(off)
    for figure, own_errors in errors.items():
        print(f"  {figure} of {len(names)} jobs: {summary(own_errors)}")


def main() -> None:
    parts = ["ops", "calls", "layers", "jobs"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="only see that it runs")
    options = parser.parse_args()
    if options.tiny:
        show_jobs(["gpt_small_batch"])
        return
    if "ops" in options.only:
        print("torch's samples of ops")
        shares = (
            printed_by("ops.py", "--weights", "--share", str(n), str(SHARES)) for n in range(SHARES)
        )
        ours = {call: answer for share in shares for call, answer in share.items()}
        show_calls(recorded("ops"), ours, lists_all=options.all)
    if "calls" in options.only:
        print("other calls")
        # What NCCL refuses is a finding in a trace, and no exception.
        real = {
            call: answer
            for call, answer in recorded("calls").items()
            if not call.startswith("nccl")
        }
        show_calls(real, printed_by("calls.py"), lists_all=options.all)
    if "layers" in options.only:
        print("layers")
        show_layers()
    if "jobs" in options.only:
        print("jobs that the costs of kernels were chosen with")
        show_jobs([name for name in recorded("jobs") if name not in HELD_OUT])
        print("jobs that were held out")
        show_jobs(list(HELD_OUT))


if __name__ == "__main__":
    main()
