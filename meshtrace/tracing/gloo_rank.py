"""What a rank's process does to join real peers over loopback."""

import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves, tree_map_only

from meshtrace._compat.patching import patch
from meshtrace.errors import UsageError
from meshtrace.tracing.capture.as_cuda import meshes_on_cpu
from meshtrace.tracing.loading import loaded, pack
from meshtrace.tracing.processes import server
from meshtrace.tracing.processes.supervision import Report
from meshtrace.tracing.rank import make_mesh, set_launcher_variables, trace_step
from meshtrace.tracing.step import seed

#: The caller enforces the limit and names the culprit; gloo's own is only a backstop.
_GRACE = 5.0


@contextmanager
def gloo_mesh(sizes: Mapping[str, int], rank: int, timeout: float) -> Iterator[DeviceMesh]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    limit = timedelta(seconds=timeout + _GRACE)
    assert server.store_socket is not None
    host, port = server.store_socket.getsockname()
    serving = {"master_listen_fd": server.store_socket.fileno()} if rank == 0 else {}
    store = dist.TCPStore(
        host, port, is_master=rank == 0, timeout=limit, wait_for_workers=False, **serving
    )
    world_size = math.prod(sizes.values())
    set_launcher_variables(rank, world_size)
    # A new group would get 30 minutes, whatever the default group was given.
    with patch("group-timeout", dist.distributed_c10d, "default_pg_timeout", lambda _: limit):
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=world_size, timeout=limit
        )
        with meshes_on_cpu():
            yield make_mesh(sizes)


def trace_real_rank(report: Report, rank: int, timeout: float, name: str) -> bytes:
    with gloo_mesh(loaded[name].mesh, rank, timeout) as mesh:
        return trace_step(report, loaded[name], mesh, real=True)


def call_function(
    report: Report, rank: int, timeout: float, name: str, sizes: dict[str, int]
) -> bytes:
    with gloo_mesh(sizes, rank, timeout) as mesh:
        seed()
        report("running")
        result = loaded[name](mesh)
        for leaf in tree_leaves(result):
            if isinstance(leaf, AsyncCollectiveTensor):
                result = tree_map_only(AsyncCollectiveTensor, lambda tensor: tensor.wait(), result)
                break
    try:
        return pack(result, for_job=False)
    except UsageError as error:
        raise UsageError(f"its result cannot be pickled: {error.__context__}") from None
