"""The constants that tools/bench_estimates.py has fitted to published runs, and their errors."""

from functools import cache
from importlib.resources import files

import msgspec


class Constants(msgspec.Struct, frozen=True, kw_only=True):
    """How a real job differs from the short benchmarks that the curves come from."""

    #: The share of the curves' rates that a job keeps up.
    matmul: float = 1.0
    attention: float = 1.0
    convolution: float = 1.0
    nvlink: float = 1.0
    #: The share of the peak bandwidths.
    memory: float = 1.0
    network: float = 1.0
    #: What a kernel loses for each second that it shares the GPU with a collective.
    overlap: float = 0.0
    #: The factor on all of ``host_costs``.
    host: float = 1.0
    #: A further factor on the arithmetic of some GPUs, from their own runs.
    arithmetic_on: dict[str, float] = {}


class Errors(msgspec.Struct, frozen=True):
    """Relative errors. The mean gives each source the same weight."""

    runs: int
    sources: int
    mean: float
    worst: float


class Calibration(msgspec.Struct, frozen=True, kw_only=True):
    constants: Constants
    #: The errors in time, each from a fit without the run's source: of the runs whose settings are
    #: all known, and of those with each kind of parallelism.
    time: Errors
    time_with: dict[str, Errors]
    allocated: Errors
    #: The GPUs on which there are runs.
    gpus: list[str]


@cache
def calibration() -> Calibration:
    text = files(__package__).joinpath("calibration.json").read_bytes()
    return msgspec.json.decode(text, type=Calibration)
