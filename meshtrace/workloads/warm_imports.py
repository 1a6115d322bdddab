"""Running a job's leading imports once for all its ranks, to the same effect as on each.

Packages ask at import whether there is a GPU, so the imports run under the GPU's stand-ins. They
also copy names, as in ``from safetensors.torch import save_file``. Each rank points those copies at
its own patches.
"""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist

from meshtrace._torch import patches
from meshtrace._torch.patch_stack import patched_functions
from meshtrace.machine.network.groups import LaunchedGroups
from meshtrace.machine.specs import GPUS_PER_HOST, Machine
from meshtrace.machine.stand_ins import gpu_stand_ins

_OF_THE_LAUNCHER = re.compile(r"(\w+_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")

#: By the id of a function or a class: the namespaces of the imported modules that hold it.
_copies: dict[int, list[tuple[dict[str, Any], str]]] = defaultdict(list)


@contextmanager
def as_on_a_rank(*, machine: Machine) -> Iterator[None]:
    """Run imports as a rank would.

    If an import reads a launcher's variable, this ends the process, and no rank starts warm.
    """

    def ending_at_a_read(original: Callable[[object, object], str]) -> object:
        def __getitem__(environment: object, key: str | bytes) -> str:
            if _OF_THE_LAUNCHER.fullmatch(os.fsdecode(key)):
                os._exit(0)  # The import could catch an exception.
            return original(environment, key)

        return __getitem__

    before = set(sys.modules)
    with ExitStack() as stack:
        groups = LaunchedGroups("fake", dist.HashStore, has_gpus=machine.has_gpus)
        stack.enter_context(groups.installed())
        if machine.has_gpus:
            stack.enter_context(gpu_stand_ins(machine, GPUS_PER_HOST, nullcontext))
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
