"""A rank's peers: fake ones that answer at once, or real processes on gloo over loopback."""

import math
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from meshtrace._torch import patches
from meshtrace._torch.c10d import init_fake_process_group
from meshtrace.simulation.fake_backend import groups_on, works_that_finish
from meshtrace.simulation.gpus import meshes_on_cpu

#: The caller enforces the time limit and names the culprit; gloo's own is only a backstop.
_GRACE_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Meeting:
    """Where real ranks find each other. The socket is bound before they fork, so none races."""

    socket: socket.socket
    timeout: float

    @property
    def limit(self) -> timedelta:
        return timedelta(seconds=self.timeout + _GRACE_SECONDS)

    def store(self, rank: int) -> dist.Store:
        """This also keeps gloo to the loopback interface."""
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        host, port = self.socket.getsockname()
        return dist.TCPStore(
            host,
            port,
            is_master=rank == 0,
            timeout=self.limit,
            wait_for_workers=False,
            master_listen_fd=self.socket.fileno() if rank == 0 else None,
        )


def make_mesh(sizes: Mapping[str, int]) -> DeviceMesh:
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def set_launcher_variables(rank: int, world_size: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))


@contextmanager
def fake_peers(sizes: Mapping[str, int], rank: int) -> Iterator[DeviceMesh]:
    world_size = math.prod(sizes.values())
    set_launcher_variables(rank, world_size)
    init_fake_process_group(rank, world_size)
    with groups_on("fake"), works_that_finish():
        yield make_mesh(sizes)


@contextmanager
def gloo_peers(sizes: Mapping[str, int], rank: int, meeting: Meeting) -> Iterator[DeviceMesh]:
    store, limit = meeting.store(rank), meeting.limit
    world_size = math.prod(sizes.values())
    set_launcher_variables(rank, world_size)
    with patches.GROUP_TIMEOUT.applied(lambda _: limit):
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=world_size, timeout=limit
        )
        with meshes_on_cpu(), groups_on("gloo"):
            yield make_mesh(sizes)
