"""Tapes made by hand, on hardware whose numbers are round."""

from meshtrace.estimating.calibration import Constants
from meshtrace.estimating.hardware import Hardware
from meshtrace.estimating.taping.tape import Allocate, Boundary, Kernel, Place, Tape, Work

HERE = Place("forward", "layers.0", "model.py:1")
PEAKS = Constants(
    matmul=1, matmul_on={}, attention=1, memory=1, nvlink=1, nvlink_on={}, network=1, overlap=0
)
ROUND = Hardware(
    name="round",
    dense_bf16_tflop_per_s=1,
    memory_gib=1,
    memory_gb_per_s=1000,
    nvlink_gb_per_s_one_way=4,
    network_gb_per_s_per_gpu=1,
    gpus_per_host=2,
)


def computing(seconds, stream=0, place=HERE):
    return Kernel(stream, Work(0, int(seconds * 1e12)), place)


def allocating(buffer, size, stream=0, use="activations"):
    return Allocate(buffer, size, stream, HERE, use)


def tape_of(entries, expandable=False):
    return Tape(
        entries=[Boundary(), *entries, Boundary()], has_gpus=True, expandable_segments=expandable
    )
