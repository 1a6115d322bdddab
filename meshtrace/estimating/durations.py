"""How long a kernel and a collective take: by FLOPs and bytes, and by NCCL's rings."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from meshtrace.estimating.calibration import Constants
from meshtrace.estimating.hardware import Hardware
from meshtrace.estimating.taping.tape import Work
from meshtrace.ir import Collective
from meshtrace.ir.cost import bytes_sent, total_bytes

#: Peak rates against that of bf16, as NVIDIA gives them for the A100 and the H100.
_RATES = {"8-bit": 2.0, "16-bit": 1.0, "tf32": 0.5, "full": 1 / 15}
#: The least that a kernel takes, however little it does.
_KERNEL_SECONDS = 3e-6
#: From NCCL's tuning table, for its LL128 protocol: a call, and a hop within and between hosts.
_CALL_SECONDS, _NVLINK_HOP, _NETWORK_HOP = 14e-6, 1.9e-6, 4e-6


class Durations:
    def __init__(self, hardware: Hardware, constants: Constants) -> None:
        share = hardware.sustained_share or constants.matmul_on.get(hardware.name, constants.matmul)
        self._flops = hardware.dense_bf16_tflop_per_s * 1e12 * share
        self._attention = constants.attention
        self._memory = hardware.memory_gb_per_s * 1e9 * constants.memory
        nvlink = constants.nvlink_on.get(hardware.name, constants.nvlink)
        self._nvlink = hardware.nvlink_gb_per_s_one_way * 1e9 * nvlink
        self._network = hardware.network_gb_per_s_per_gpu * 1e9 * constants.network
        self.overlap = constants.overlap
        self._per_host = hardware.gpus_per_host
        self._spreads: dict[tuple[int, ...], tuple[int, int]] = {}

    def of_kernel(self, work: Work) -> float:
        """Return a kernel's time.

        Arithmetic and memory traffic add up, since a GPU at its power limit pays for both.
        """
        rate = self._flops * _RATES[work.precision] * (self._attention if work.is_attention else 1)
        return _KERNEL_SECONDS + work.flops / rate + work.bytes / self._memory

    def of_call(self, call: Collective, members: Sequence[int], mesh: Mapping[str, int]) -> float:
        """Return a call's time. For a transfer, the members are its two ends."""
        size = len(members)
        if size == 1:
            return _KERNEL_SECONDS
        hosts, on_a_host = self._spread(members)
        # Each GPU has a network card, and a group runs a ring through each of its own.
        ring = self._nvlink if hosts == 1 else self._network * on_a_host
        ring = min(ring, self._nvlink) if on_a_host > 1 else ring
        hops = (size - hosts) * _NVLINK_HOP + (hosts - 1) * _NETWORK_HOP
        sent = bytes_sent(call, mesh) or 0
        if call.kind in ("send", "recv", "broadcast", "reduce"):
            sent = total_bytes(call.inputs or call.outputs) or 0
        elif call.kind in ("gather", "scatter"):  # All of it passes through the root's own link.
            sent, ring = sent * size, self._nvlink if hosts == 1 else self._network
        if call.kind == "all_to_all":
            near = sent * (on_a_host - 1) / (size - 1)
            return _CALL_SECONDS + max(near / self._nvlink, (sent - near) / self._network)
        if call.kind in ("all_reduce", "barrier"):  # Between hosts it goes up a tree, and down.
            hops = 2 * ((on_a_host - 1) * _NVLINK_HOP + math.log2(hosts) * _NETWORK_HOP)
        return _CALL_SECONDS + hops + sent / ring

    def _spread(self, members: Sequence[int]) -> tuple[int, int]:
        """Return the number of hosts, and the fewest members on one."""
        key = (members[0], members[1], members[-1], len(members))
        if key not in self._spreads:
            counts = Counter(rank // self._per_host for rank in members)
            self._spreads[key] = len(counts), min(counts.values())
        return self._spreads[key]
