"""Tapes made by hand, on hardware whose numbers are round."""

from meshtrace.estimating.calibration import Constants
from meshtrace.estimating.curves import AttentionCurve, Curves, LinkCurve, MatmulCurve
from meshtrace.estimating.hardware import Hardware
from meshtrace.estimating.taping.tape import Allocate, Boundary, Kernel, Place, Tape, Work

HERE = Place("forward", "layers.0", "model.py:1")
PEAKS = Constants()
FLAT = Curves(
    MatmulCurve(0, 1, 1, 0, 0, 0),
    AttentionCurve(0, 1, 0, 0, 1),
    {"all_gather": {8: LinkCurve(0, 1, 0)}},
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


def tape_of(entries, expandable=False, options=""):
    options = f"expandable_segments:{expandable},{options}"
    return Tape(
        entries=[Boundary(), *entries, Boundary()], has_gpus=True, allocator_options=options
    )
