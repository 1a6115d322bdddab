"""Running a job's leading imports once for all its ranks, to the same effect as on each.

Packages ask at import whether there is a GPU, so the imports run with the rank's device. They
also copy names, as in ``from safetensors.torch import save_file``. Each rank points those copies at
its own patches.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from meshtrace._torch import frames, patches
from meshtrace._torch.patch_stack import patched_functions, wrapped_attribute
from meshtrace.machine.gpu.device import plug_in
from meshtrace.machine.network.groups import LaunchedGroups, Place
from meshtrace.machine.packages.installing import gpu_packages
from meshtrace.machine.specs import GPUS_PER_HOST, Machine
from meshtrace.tracing.launches import is_of_a_launcher

#: By the id of a function or a class: the namespaces of the imported modules that hold it.
_copies: dict[int, list[tuple[dict[str, Any], str]]] = defaultdict(list)


@contextmanager
def as_on_a_rank(*, machine: Machine, own_variables: Sequence[str]) -> Iterator[None]:
    """Run imports as a rank would.

    If an import reads a launcher's variable or another of a rank's ``own_variables``, or counts the
    GPUs, this ends the process, and no rank starts warm.
    """

    def ending_at_a_read(original: Callable[[object, object], str]) -> object:
        def __getitem__(environment: object, key: str | bytes) -> str:
            if is_of_a_launcher(name := os.fsdecode(key)) or name in own_variables:
                os._exit(0)  # The import could catch an exception.
            return original(environment, key)

        return __getitem__

    def ending_at_a_count(original: Callable[[], int]) -> object:
        # torch.cuda counts the GPUs to check an index, and tells the caller nothing by that.
        return lambda: original() if frames.is_called_by_torch() else os._exit(0)

    before = set(sys.modules)
    with ExitStack() as stack:
        groups = LaunchedGroups("fake", dist.HashStore, Place(0, 1), has_gpus=machine.has_gpus)
        stack.enter_context(groups.installed())
        if machine.has_gpus:
            plug_in(machine, GPUS_PER_HOST, nullcontext, seed=0)
            stack.enter_context(wrapped_attribute(torch.cuda, "device_count", ending_at_a_count))
        stack.enter_context(gpu_packages(machine))
        with patches.RANK_READS.applied_at("__getitem__", ending_at_a_read):
            yield
        originals = {id(patched): original for original, patched in patched_functions()}
        for name in sys.modules.keys() - before:
            names = getattr(sys.modules[name], "__dict__", {})
            for key, value in [each for each in names.items() if callable(each[1])]:
                _copies[id(originals.get(id(value), value))].append((names, key))


def point_copies_at_patches() -> None:
    """Point the names that the imports have copied at this rank's patches, which are in place."""
    for original, patched in patched_functions():
        for names, key in _copies.get(id(original), ()):
            names[key] = patched
