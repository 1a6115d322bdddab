"""Whether two ranks of an NCCL group use one GPU, which NCCL refuses."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.tracing.results import Run


class GpuInGroup(NamedTuple):
    members: tuple[int, ...]
    host: int
    #: Its number on the host, whatever CUDA_VISIBLE_DEVICES makes of that.
    gpu: str


@dataclass(frozen=True, slots=True)
class GpusUsed:
    """The GPU that a rank uses in each group, with the line of its first call there."""

    sources: Mapping[GpuInGroup, str | None]


@dataclass(frozen=True, slots=True)
class SharedGpu(Problem):
    ranks: tuple[int, int]
    gpu: str
    source: str | None

    code = "invalid-call"

    def finding(self) -> Finding:
        message = (
            f"ranks {self.ranks[0]} and {self.ranks[1]} both call NCCL with tensors on GPU "
            f"{self.gpu} of their host, and NCCL refuses two ranks on one GPU\n"
            '  Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before the first tensor.'
        )
        return Finding.of(self.code, message, source=self.source)


def check_shared_gpus(run: Run) -> Iterator[SharedGpu]:
    users: dict[GpuInGroup, int] = {}
    for rank, used in run.reports(GpusUsed).items():
        for use, source in used.sources.items():
            if (first := users.setdefault(use, rank)) != rank:
                yield SharedGpu((first, rank), use.gpu, source)
                return
