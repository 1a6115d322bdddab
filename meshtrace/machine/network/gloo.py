"""Where gloo ranks find each other. They then talk over loopback."""

import os
import sys
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

#: The caller enforces the time limit and names the culprit; gloo's own is only a backstop.
_GRACE_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Rendezvous:
    #: The file of the store. A TCPStore would look up its clients' names, which the fence refuses.
    path: str
    timeout: float

    @property
    def limit(self) -> timedelta:
        return timedelta(seconds=self.timeout + _GRACE_SECONDS)

    def store(self) -> dist.Store:
        """Return the rank's end of the store, and keep gloo to the loopback interface."""
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        store = dist.FileStore(self.path)
        store.set_timeout(self.limit)
        return store
