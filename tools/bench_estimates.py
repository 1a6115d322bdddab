"""Hold estimates against published runs, each left out of the fit. --write keeps the whole fit.

The fit is least squares on the logarithms of the times. A weak pull towards usual values keeps a
constant in place where the runs say nothing about it.
"""

import argparse
import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import msgspec
import numpy
from published_runs import Run, published_runs

from meshtrace.api.running import Runner
from meshtrace.api.settings import Given, resolve
from meshtrace.estimating.allocator import reserved_for
from meshtrace.estimating.calibration import Calibration, Constants, Errors
from meshtrace.estimating.durations import Durations
from meshtrace.estimating.hardware import find_hardware
from meshtrace.estimating.peaks import peak_of
from meshtrace.estimating.replay import replay
from meshtrace.estimating.taping.tape import Allocate, Free, Tape
from meshtrace.ir.layout import Layout

USUAL = {
    "matmul": 0.75,
    "attention": 0.7,
    "memory": 0.8,
    "nvlink": 0.7,
    "network": 0.8,
    "overlap": 0.2,
}
#: A constant that is off its usual value by a factor of e costs as much as a run off by this.
PULL, PULL_ON_A_GPU = 0.1, 0.02
NVLINK_UNKNOWN = ("h100-hbm2e",)


@dataclass(frozen=True, eq=False)
class Rebuilt:
    run: Run
    tape: Tape

    @functools.cached_property
    def timed(self) -> Tape:
        entries = [each for each in self.tape.entries if not isinstance(each, Allocate | Free)]
        return msgspec.structs.replace(self.tape, entries=entries)

    def seconds(self, constants: Constants) -> float:
        layout = Layout({"dp": self.run.dp, "tp": self.run.tp})
        durations = Durations(find_hardware(self.run.gpu), constants)
        played = replay({0: self.timed}, layout, durations)[0]
        return played.end - played.start


def rebuild(run: Run) -> Rebuilt:
    settings = resolve(Given(hardware=run.gpu, ranks=[0]))
    traced = Runner(settings, lambda text: None).run_of(run.program())
    if not (tapes := traced.reports(Tape)):
        raise SystemExit(f"{run.source}: {traced.problems}")
    return Rebuilt(run, tapes[0])


def constants_at(logs: Mapping[tuple[str, str], float]) -> Constants:
    """Each unknown is the logarithm of a factor: of a usual value, or of that on one GPU."""

    def share(name: str, gpu: str = "") -> float:
        factor = math.exp(logs[name, ""] + (logs[name, gpu] if gpu else 0))
        return round(min(USUAL[name] * factor, 1), 4)

    def on_gpus(wanted: str) -> dict[str, float]:
        return {gpu: share(name, gpu) for name, gpu in logs if gpu and name == wanted}

    shares = {name: share(name) for name in USUAL}
    return Constants(**shares, matmul_on=on_gpus("matmul"), nvlink_on=on_gpus("nvlink"))


class Fit:
    """By Gauss-Newton. The slopes hardly change, so the whole fit's serve each part of it."""

    def __init__(self, runs: Sequence[Rebuilt]) -> None:
        gpus = sorted({each.run.gpu for each in runs})
        self.unknowns = [(name, "") for name in USUAL] + [("matmul", gpu) for gpu in gpus]
        self.unknowns += [("nvlink", gpu) for gpu in gpus if gpu in NVLINK_UNKNOWN]
        self.runs, self.logs = runs, numpy.zeros(len(self.unknowns))
        for _ in range(2):
            now, units = self.residuals(self.logs), numpy.eye(len(self.logs)) * 0.02
            self.slopes = numpy.array([now - self.residuals(self.logs - u) for u in units]).T / 0.02
            self.logs = self.solved()

    def constants(self, logs: numpy.ndarray) -> Constants:
        return constants_at(dict(zip(self.unknowns, logs, strict=True)))

    def residuals(self, logs: numpy.ndarray) -> numpy.ndarray:
        constants = self.constants(logs)
        errors = [math.log(each.seconds(constants) / each.run.seconds) for each in self.runs]
        pulls = [PULL_ON_A_GPU if gpu else PULL for _, gpu in self.unknowns]
        return numpy.array([*errors, *(logs * pulls)])

    def solved(self, left_out: Rebuilt | None = None) -> numpy.ndarray:
        rows = [each is not left_out for each in self.runs] + [True] * len(self.unknowns)
        logs = self.logs
        for _ in range(2):
            logs = logs - numpy.linalg.lstsq(self.slopes[rows], self.residuals(logs)[rows])[0]
        return logs


def errors_of(errors: Sequence[float]) -> Errors:
    sizes = list(map(abs, errors))
    return Errors(len(sizes), round(statistics.mean(sizes), 3), round(max(sizes), 3))


def calibrate(runs: Sequence[Rebuilt]) -> Calibration:
    fit, times, memories = Fit(runs), {}, []
    print("GPU, dp, tp: measured s, error left out; live GiB, reserved GiB, error; source")
    for each in runs:
        run = each.run
        times[run] = each.seconds(fit.constants(fit.solved(each))) / run.seconds - 1
        live, reserved = peak_of(each.tape).bytes / 2**30, reserved_for(each.tape).bytes / 2**30
        memories += [reserved / run.reserved_gib - 1] if run.reserved_gib else []
        off = f"{memories[-1]:+.1%}" if run.reserved_gib else ""
        print(
            f"{run.gpu:<10} {run.dp:>3} {run.tp}: {run.seconds:5.2f} {times[run]:+6.1%}; "
            f"{live:5.1f} {reserved:5.1f} {off:>6}; {run.source}"
        )
    return Calibration(
        constants=fit.constants(fit.logs),
        time=errors_of(list(times.values())),
        memory=errors_of(memories),
        time_on={
            gpu: errors_of([error for run, error in times.items() if run.gpu == gpu])
            for gpu in sorted({run.gpu for run in times})
        },
        shortest_seconds=round(min(run.seconds for run in times), 2),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    calibration = calibrate(list(map(rebuild, published_runs())))
    text = msgspec.json.format(msgspec.json.encode(calibration)) + b"\n"
    print(text.decode())
    if options.write:
        Path(str(files("meshtrace.estimating") / "calibration.json")).write_bytes(text)


if __name__ == "__main__":
    main()
