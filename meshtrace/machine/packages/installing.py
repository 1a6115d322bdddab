"""Putting in place what lets packages do without a GPU."""

from contextlib import AbstractContextManager, nullcontext

from meshtrace.machine.packages.triton import triton_kernels
from meshtrace.machine.specs import Machine


def gpu_packages(machine: Machine) -> AbstractContextManager[None]:
    return triton_kernels(are_needed=machine.peers == "gloo") if machine.has_gpus else nullcontext()
