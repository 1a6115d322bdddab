"""The memory of a GPU that torch's allocator does not get: the CUDA context, and NCCL's buffers.

The context, with the kernels that a job loads, was measured on an H100. NCCL's sizes are those that
users report for A100s and H100s. Its buffers grow with its channels, and are not shared between
communicators.
"""

from collections.abc import Hashable, Iterable

from meshtrace.ir import Collective
from meshtrace.ir.layout import Layout

_MIB = 1 << 20
CONTEXT, COMMUNICATOR = 770 * _MIB, 550 * _MIB
#: Transfers connect each pair of GPUs on NVLink with 32 channels, of 12 MiB each.
PEER = 32 * 12 * _MIB


def outside_bytes(rank: int, calls: Iterable[Collective], layout: Layout, joined: int) -> int:
    """``joined`` consecutive ranks share NVLink."""
    communicators: set[Hashable] = set()
    pairs: set[Hashable] = set()
    for call in {each for each in calls if layout.knows(each)}:
        members, group = layout.members(call, rank), (call.group, call.channel)
        if call.peer is not None:
            pairs.add((group, members[call.peer]))
        else:
            communicators.add(group)
        if call.kind == "all_to_all":
            near = (each for each in members if each // joined == rank // joined and each != rank)
            pairs.update((group, each) for each in near)
    return CONTEXT + len(communicators) * COMMUNICATOR + len(pairs) * PEER
