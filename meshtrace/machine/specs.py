"""The machine that a rank runs on, as data. This loads no torch."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

TraceBackend = Literal["aot_eager", "inductor"]
CompilerBackend = Literal["eager", "aot_eager", "inductor"]


#: For a program, and for a command that does not say.
GPUS_PER_HOST = 8
#: The garbage collector's defaults, which a real rank has. A traced one collects less, for speed.
PYTHONS_THRESHOLDS = (700, 10, 10)


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """What ``torch.cuda.get_device_properties`` tells of a GPU."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    #: The bytes of its memory, and of its L2 cache.
    memory: int
    cache: int


H100 = Gpu(
    name="NVIDIA H100 80GB HBM3",
    capability=(9, 0),
    multiprocessors=132,
    memory=85_017_493_504,
    cache=50 << 20,
)


@dataclass(frozen=True, kw_only=True)
class Machine:
    peers: Literal["simulated", "gloo"] = "simulated"
    #: Whether weights hold data. Among gloo peers they always do.
    has_data: bool = False
    has_gpus: bool = False
    gpu: Gpu = H100
    #: The path of the compiled device, which a machine with GPUs needs before it runs.
    device_library: str = ""
    #: The missing packages that the job has turned out to need, and that get a stand-in.
    packages: tuple[str, ...] = ()
    #: Whether the inputs only stand for real ones. A meta tensor then counts as one on the rank's
    #: device, and an op that fails on their values, or would take long, gives a stand-in.
    has_placeholders: bool = False
    #: The compiler for every compiled region. None leaves the choice to the user's code.
    backend: CompilerBackend | None = None
    #: Whether compiled code runs as in the real job. Otherwise we run its graphs, node by node.
    compiles_for_real: bool = False

    def on_gloo(self) -> "Machine":
        return dataclasses.replace(self, peers="gloo", has_data=True, has_placeholders=False)

    @property
    def simulates_nccl(self) -> bool:
        return self.has_gpus and self.peers == "simulated"


def main_backend(backends: Iterable[str | None]) -> str | None:
    """Return the backend that names a trace: of several, the one that changes graphs most."""
    return max(backends, key=(None, "eager", "aot_eager", "inductor").index, default=None)
