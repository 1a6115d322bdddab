"""Putting in place what lets packages do without a GPU, and without weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from meshtrace._torch.patch_stack import wrapped_attribute
from meshtrace.machine.packages.bitsandbytes import bitsandbytes_without_its_library
from meshtrace.machine.packages.extensions import never_compiling
from meshtrace.machine.packages.finder import standing_in
from meshtrace.machine.packages.launches import Launches
from meshtrace.machine.packages.pretrained import without_weights
from meshtrace.machine.packages.triton import triton_kernels
from meshtrace.machine.specs import Machine


@contextmanager
def gpu_packages(machine: Machine) -> Iterator[None]:
    with ExitStack() as stack:
        if machine.has_gpus:
            is_real = machine.peers == "gloo"
            stack.enter_context(wrapped_attribute(Launches, "are_refused", lambda _: is_real))
            stack.enter_context(triton_kernels())
            stack.enter_context(standing_in(machine.packages))
            stack.enter_context(never_compiling())
            stack.enter_context(bitsandbytes_without_its_library())
        if not machine.has_data:
            stack.enter_context(without_weights())
        yield
