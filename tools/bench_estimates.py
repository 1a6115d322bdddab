"""Hold estimates against published runs, leaving each source out of the fit in turn.

Each run is rebuilt as a job. Our own jobs on one H100 are a further source for the fit, which is
least squares on the logarithms of the times, with the same weight for each source. A weak pull
towards usual values keeps a constant in place where the runs say nothing about it. --write keeps
the fit of all sources.
"""

import argparse
import functools
import itertools
import json
import math
import statistics
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec
import numpy
from gpu.jobs import HELD_OUT
from least_squares import slopes_at
from taping import GPU, Taped, recorded, taped, taped_probe

import meshtrace
from meshtrace.api.settings import Given
from meshtrace.estimating.allocator import reserved_for
from meshtrace.estimating.calibration import Calibration, Constants, Errors
from meshtrace.estimating.estimator import Timing, step_seconds
from meshtrace.estimating.hardware import find_hardware
from meshtrace.estimating.taping.tape import MemoryEntry

FOLDER = Path(__file__).parent / "published"
USUAL = {
    "matmul": 0.9,
    "attention": 0.85,
    "memory": 0.75,
    "nvlink": 0.9,
    "network": 0.8,
    "overlap": 0.2,
    "host": 1.0,
}
#: GPUs lose more or less to their power limit in a long run, and two have no curves of their own.
#: The MI300X's best matmul reaches 0.64 of the share that an H100's does, by ml-engineering.
OWN_FACTOR = {"h100-hbm2e": 1.0, "mi300x": 0.64, "b200 gb200": 1.0}
#: A constant that is off its usual value by a factor of e costs as much as a source off by this.
PULL, PULL_ON_A_GPU = 0.08, 0.02
ONLY_RANKED, OUR_OWN = "Playbook", "one H100"


class Rebuilt:
    """A step of many microbatches is worked out from two steps of a few."""

    def __init__(self, source: str, job: str, run: Mapping[str, Any]) -> None:
        self.source, self.job, self.run = source, job, run
        self.count, stages = run.get("accumulation", 1), run.get("pp", 1)
        self.counts = [1, stages, stages + 1] if self.count > stages + 1 else [1, self.count]
        self.is_exact = not run.get("inexact")

    def trace(self) -> Taped:
        run, gpus, results = self.run, self.run["gpus"], ("seconds", "allocated", "reserved")
        settings = {name: value for name, value in run.items() if name not in results}
        launch = ["torchrun", f"--nnodes={-(-gpus // 8)}", f"--nproc-per-node={min(gpus, 8)}"]
        command = [*launch, self.job, json.dumps(settings | {"microbatches": self.counts})]
        job = meshtrace.job(command, cwd=FOLDER, steps=len(self.counts), until=0)
        given = Given(hardware=run["gpu"], ranks=list(range(0, gpus, gpus // run.get("pp", 1))))
        return taped(job, given)

    @functools.cached_property
    def measured(self) -> tuple[Timing, dict[str, float]]:
        trace, tapes = self.trace()
        sizes = reserved_for(tapes[0])
        for rank, tape in tapes.items():
            timed = [each for each in tape.entries if not isinstance(each, MemoryEntry)]
            tapes[rank] = msgspec.structs.replace(tape, entries=timed)
        memory = {"allocated": sizes.allocated / 2**30, "reserved": sizes.bytes / 2**30}
        return Timing(trace, tapes, find_hardware(self.run["gpu"])), memory

    def seconds(self, constants: Constants) -> float:
        played = self.measured[0].play(constants)
        last, before = step_seconds(played), max(each.earlier[-1] for each in played.values())
        return last + (self.count - self.counts[-1]) * (last - before)

    def memory_error(self, name: str) -> float | None:
        return self.measured[1][name] / self.run[name] - 1 if name in self.run else None

    @property
    def is_fitted(self) -> bool:
        """Some runs are only judged, since they tell more of their own kernels than of ours."""
        has_old_attention = self.source == "llm-foundry" and self.run["length"] > 4096
        return not has_old_attention and (self.is_exact or self.source != "torchtitan")

    @property
    def parallelism(self) -> str:
        kinds = (("cp", "context"), ("pp", "pipeline"), ("tp", "tensor"))
        return next((kind for name, kind in kinds if name in self.run), "data")


class Measured(Rebuilt):
    """A job of gpu/jobs.py. It is fitted, and bench_gpu.py judges it."""

    def trace(self) -> Taped:
        return taped_probe("jobs.py", self.job, steps=len(self.counts))


def measured_runs() -> Iterator[Rebuilt]:
    for name, real in recorded("jobs").items():
        if name not in HELD_OUT:
            yield Measured(OUR_OWN, name, {"job": name, "gpu": GPU, "seconds": real["seconds"]})


def published_runs() -> Iterator[Rebuilt]:
    for source, table in tomllib.loads((FOLDER / "runs.toml").read_text()).items():
        yield from (Rebuilt(source, table["job"], run) for run in table["runs"])


def constants_at(logs: numpy.ndarray) -> Constants:
    """Each unknown is the logarithm of a factor: of a usual value, or on one GPU."""
    factors = dict(zip((*USUAL, *OWN_FACTOR), map(math.exp, logs), strict=True))
    usual = {name: round(value * factors[name], 3) for name, value in USUAL.items()}
    own = {gpus: round(value * factors[gpus], 3) for gpus, value in OWN_FACTOR.items()}
    return Constants(**usual, arithmetic_on={g: own[gpus] for gpus in own for g in gpus.split()})


class Fit:
    """By Gauss-Newton. The slopes hardly change, so the whole fit's serve each part of it."""

    def __init__(self, runs: Sequence[Rebuilt]) -> None:
        self.runs, sizes = runs, Counter(each.source for each in runs)
        self.weights = numpy.array([sizes[each.source] ** -0.5 for each in runs])
        self.pulls = numpy.array([PULL] * len(USUAL) + [PULL_ON_A_GPU] * len(OWN_FACTOR))
        self.logs = numpy.zeros(len(self.pulls))
        self.slopes = slopes_at(self.residuals, self.logs, 0.05)
        self.logs = self.solved()

    def residuals(self, logs: numpy.ndarray) -> numpy.ndarray:
        constants = constants_at(logs)
        errors = [math.log(each.seconds(constants) / each.run["seconds"]) for each in self.runs]
        return numpy.array([*(errors * self.weights), *(logs * self.pulls)])

    def solved(self, left_out: str | None = None) -> numpy.ndarray:
        rows = [each.source != left_out for each in self.runs] + [True] * len(self.pulls)
        logs = numpy.zeros(len(self.pulls))
        for _ in range(2):
            logs = logs - numpy.linalg.lstsq(self.slopes[rows], self.residuals(logs)[rows])[0]
        return logs


def errors_of(errors: Mapping[Rebuilt, float]) -> Errors:
    by_source = defaultdict(list)
    for each, error in errors.items():
        by_source[each.source].append(abs(error))
    mean = statistics.mean(map(statistics.mean, by_source.values()))
    return Errors(
        len(errors), len(by_source), round(mean, 3), round(max(map(abs, errors.values())), 3)
    )


def show_ranking(layouts: Sequence[Rebuilt], constants: Constants) -> None:
    ours, real = [each.seconds(constants) for each in layouts], [e.run["seconds"] for e in layouts]
    ranks = [numpy.argsort(numpy.argsort(each)) for each in (ours, real)]
    error = statistics.mean(abs(a / b - 1) for a, b in zip(ours, real, strict=True))
    print(
        f"{len(layouts)} layouts of width {layouts[0].run['width']}: rank correlation "
        f"{numpy.corrcoef(ranks)[0, 1]:.2f}; our first choice takes "
        f"{real[numpy.argmin(ours)] / min(real):.2f} times the best; off by {error:.0%} on average"
    )


def calibrate(everything: Sequence[Rebuilt]) -> Calibration:
    runs = [each for each in everything if each.source != ONLY_RANKED]
    fit = Fit([each for each in runs if each.is_fitted])
    runs = [each for each in runs if each.source != OUR_OWN]
    times: dict[Rebuilt, float] = {}
    for source, own in itertools.groupby(runs, lambda each: each.source):
        constants = constants_at(fit.solved(source))
        errors = {each: each.seconds(constants) / each.run["seconds"] - 1 for each in own}
        print(source, errors_of({e: n for e, n in errors.items() if e.is_exact} or errors))
        for each, error in errors.items():
            sizes = ((name, each.memory_error(name)) for name in ("allocated", "reserved"))
            memory = "".join(f", {name} {off:+.1%}" for name, off in sizes if off is not None)
            print(f"  time {error:+6.1%}{memory}:", *each.run.values())
        times |= errors
    ranked = (each for each in everything if each.source == ONLY_RANKED)
    for _, layouts in itertools.groupby(ranked, lambda each: each.run["width"]):
        show_ranking(list(layouts), constants_at(fit.logs))
    if reserved := {e: off for e in runs if (off := e.memory_error("reserved")) is not None}:
        print("reserved memory", errors_of(reserved))
    kinds = sorted({each.parallelism for each in runs})
    return Calibration(
        constants=constants_at(fit.logs),
        time=errors_of({each: error for each, error in times.items() if each.is_exact}),
        time_with={k: errors_of({e: times[e] for e in runs if e.parallelism == k}) for k in kinds},
        allocated=errors_of({e: e.memory_error("allocated") for e in runs if "allocated" in e.run}),
        gpus=sorted({each.run["gpu"] for each in runs}),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="only see that it runs")
    options, runs = parser.parse_args(), [*published_runs(), *measured_runs()]
    if options.tiny:
        runs = [each for each in runs if each.run.get("width") == 512][:1]
    text = msgspec.json.format(msgspec.json.encode(calibrate(runs))) + b"\n"
    print(text.decode())
    if options.write and not options.tiny:
        Path(str(files("meshtrace.estimating") / "calibration.json")).write_bytes(text)


if __name__ == "__main__":
    main()
