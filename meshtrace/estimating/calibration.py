"""The constants that tools/bench_estimates.py has fitted to published runs, and their errors."""

from functools import cache
from importlib.resources import files

import msgspec


class Constants(msgspec.Struct, frozen=True, kw_only=True):
    """All but the last are the share of a peak rate that a job keeps up."""

    #: Of large matmuls, on a GPU of which no run is known.
    matmul: float
    #: The same for each GPU that has runs. Power limits make most of the difference.
    matmul_on: dict[str, float]
    #: Of fused attention, against a matmul's.
    attention: float
    #: Of the bandwidth of the memory, of NVLink and of the network.
    memory: float
    nvlink: float
    network: float
    #: The same as ``nvlink``, for a GPU whose rate is only a guess.
    nvlink_on: dict[str, float]
    #: What a kernel loses for each second that it shares the GPU with a collective.
    overlap: float


class Errors(msgspec.Struct, frozen=True):
    """Relative errors, each of a run that was left out of the fit."""

    runs: int
    mean: float
    worst: float


class Calibration(msgspec.Struct, frozen=True, kw_only=True):
    constants: Constants
    time: Errors
    memory: Errors
    #: The errors in time of each GPU's own runs.
    time_on: dict[str, Errors]
    shortest_seconds: float


@cache
def calibration() -> Calibration:
    text = files(__package__).joinpath("calibration.json").read_bytes()
    return msgspec.json.decode(text, type=Calibration)
