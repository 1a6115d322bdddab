"""Notes which GPU a rank uses in each NCCL group, for ``shared_gpus`` to compare."""

import torch.distributed as dist

from meshtrace._torch import comm_ops
from meshtrace._torch.c10d import members_of
from meshtrace.capture.events import CallStarted
from meshtrace.graph_checks.hangs.shared_gpus import GpuInGroup, GpusUsed
from meshtrace.machine.gpu import bindings
from meshtrace.tracing.rank import Rank, RankObserver


class GpusInGroups(RankObserver):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._seen: set[tuple[dist.ProcessGroup, int]] = set()
        self._sources: dict[GpuInGroup, str | None] = {}

    def on_call(self, event: CallStarted) -> None:
        given = event.arguments
        tensors = comm_ops.input_tensors(given) or comm_ops.output_tensors(given)
        # For a barrier, NCCL guesses a GPU from the rank.
        if not tensors or not tensors[0].is_cuda or event.collectives[0].kind == "barrier":
            return
        if (key := (event.group, tensors[0].get_device())) not in self._seen:
            self._seen.add(key)
            if "nccl" in dist.get_backend_config(event.group):
                self._note(members_of(event.group), key[1], event.site.source)

    def _note(self, members: tuple[int, ...], index: int, source: str | None) -> None:
        own, per_host = self.rank.number, self.rank.plan.launch.ranks_per_node
        host, place = divmod(own, per_host)
        gpu = str(bindings.host.visible()[index])
        self._sources.setdefault(GpuInGroup(members, host, gpu), source)
        if gpu != str(place):  # The rank that it may share with must be traced too.
            near = [rank for rank in members if rank // per_host == host and rank != own]
            near.sort(key=lambda rank: str(rank % per_host) != gpu)
            self.rank.hints.other_ranks += near[:1]

    def report(self) -> GpusUsed:
        return GpusUsed(self._sources)
