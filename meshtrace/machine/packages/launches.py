"""The op that stands for a launch of a kernel whose code is never run."""

from collections.abc import Sequence

import torch

from meshtrace._torch import frames
from meshtrace._torch.storages import has_data
from meshtrace.errors import UsageError
from meshtrace.machine.tensors import marks


class Launches:
    #: Whether the rank's values count, so that a kernel cannot be left out.
    are_refused = False


@torch.library.custom_op("meshtrace_kernels::kernel", mutates_args=("written",))
def _kernel(written: list[torch.Tensor], read: list[torch.Tensor], name: str) -> None:
    if Launches.are_refused:
        raise UsageError(f"the {name} launched at {frames.user_line()} needs a GPU to run")


_kernel.register_fake(lambda written, read, name: None)


def _tensors(values: Sequence[object]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors(value)
    return found


def launch(name: str, written: Sequence[object], read: Sequence[object]) -> None:
    """Show that a kernel makes some tensors' values from those of others."""
    changed, others = _tensors(written), _tensors(read)
    if torch.compiler.is_compiling():
        _kernel([each.detach() for each in changed], [each.detach() for each in others], name)
    else:  # Autograd does not learn of a kernel's writes.
        _kernel([each.data for each in changed], [each.data for each in others], name)
        for tensor in (each for each in changed if type(each) is torch.Tensor and has_data(each)):
            marks.mark(tensor, marks.origin_of([tensor]) or marks.origin_here("value"))
