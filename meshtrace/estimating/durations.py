"""How long a kernel and a collective take on some hardware."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache

from meshtrace.estimating.calibration import Constants, calibration
from meshtrace.estimating.curves import Curves, known_curves
from meshtrace.estimating.hardware import Hardware
from meshtrace.estimating.taping.tape import Work
from meshtrace.ir import Collective
from meshtrace.ir.cost import bytes_sent, total_bytes

#: Rates against that of bf16. float8 has twice the peak, and reaches less of it.
_RATES = {"8-bit": 1.75, "16-bit": 1.0, "tf32": 0.5, "full": 1 / 15}
#: The least that a kernel takes, however little it does.
_KERNEL_SECONDS = 2.5e-6
#: The curve of matmuls was fitted from here on.
_LEAST_DEPTH = 128
#: By the major compute capability: the GPU whose curves others borrow, and the rate of
#: FlashAttention 2 there against the fastest kernel's.
_GENERATIONS = {8: ("a100-sxm", 1.0), 9: ("h100-sxm", 0.6), 10: ("b200", 0.3)}
#: The rate of the memory-efficient kernel against FlashAttention 2's, and of a convolution against
#: a large matmul's.
_EFFICIENT, _CONVOLUTION = 0.5, 0.6
#: A matmul whose rows are aligned to fewer than 16 bytes falls back on older kernels. These are
#: their rates, as measured on an H100. Other GPUs are scaled as FlashAttention 2 is.
_UNALIGNED = {2: 0.27, 4: 0.56, 8: 0.56}
#: The share of the link to the host that a copy reaches, and the rates of one of the host's cores.
_HOST_LINK, _HOST_BYTES, _HOST_FLOPS = 0.8, 10e9, 100e9
#: From NCCL's tuning table, for its LL128 protocol: a call, and a hop within and between hosts.
_CALL_SECONDS, _NVLINK_HOP, _NETWORK_HOP = 14e-6, 1.9e-6, 4e-6


class Durations:
    def __init__(
        self,
        hardware: Hardware,
        constants: Constants,
        *,
        ranks_per_host: int | None = None,
        has_nvls: bool = True,
        curves: Curves | None = None,
    ) -> None:
        major = min(int(hardware.compute_capability), max(_GENERATIONS))
        like, flash = _GENERATIONS[major]
        self._curves = curves = curves or known_curves().get(hardware.name, known_curves()[like])
        self._constants, self._hardware = constants, hardware
        self._attention = {"fastest": 1.0, "flash": flash, "efficient": flash * _EFFICIENT}
        self._flops = hardware.dense_bf16_tflop_per_s * 1e12
        self._flops *= constants.arithmetic_on.get(hardware.name, 1)
        if share := hardware.sustained_share:
            self._flops *= share / curves.matmul.share / calibration().constants.matmul
        self._memory = hardware.memory_gb_per_s * 1e9
        self._nvlink = hardware.nvlink_gb_per_s_one_way * 1e9 * constants.nvlink
        self._network = hardware.network_gb_per_s_per_gpu * 1e9 * constants.network
        self._has_nvls = has_nvls and hardware.has_switch
        self.overlap, self.host = constants.overlap, constants.host * 1e-6
        self.per_host = min(ranks_per_host or hardware.gpus_per_host, hardware.gpus_per_host)
        #: So many consecutive ranks are joined by NVLink.
        self.joined = self.per_host * max(
            (hardware.gpus_on_nvlink or 0) // hardware.gpus_per_host, 1
        )
        self._spreads: dict[tuple[int, ...], tuple[int, int]] = {}
        self.of_kernel = cache(self._of_kernel)

    def _of_kernel(self, work: Work) -> float:
        curves, constants = self._curves, self._constants
        rate = self._flops * _RATES[work.precision]
        moving = _KERNEL_SECONDS + work.bytes / (self._memory * constants.memory)
        if work.kind == "host copy":
            return _KERNEL_SECONDS + work.bytes / (
                self._hardware.host_link_gb_per_s * 1e9 * _HOST_LINK
            )
        if work.kind == "attention":
            rate *= self._attention[work.attention]
            seconds = curves.attention.seconds(work.flops, work.depth or 1, work.head or 1, rate)
            return max(seconds / constants.attention, moving)
        if work.kind == "matmul" and work.depth:
            depth = max(work.depth, _LEAST_DEPTH)
            tile = min(_RATES[work.precision], 1)  # Or a tiny float32 product would take 30 µs.
            if work.alignment in _UNALIGNED and work.precision != "full":
                rate *= _UNALIGNED[work.alignment] * self._attention["flash"]
            seconds = curves.matmul.seconds(work.flops, depth, work.bytes, rate, self._memory, tile)
            return seconds / constants.matmul
        if work.kind == "convolution":
            seconds = moving + work.slowdown * work.flops / (
                rate * curves.matmul.share * _CONVOLUTION
            )
            return seconds / constants.convolution
        return moving + work.flops / (rate * curves.matmul.share * constants.matmul)

    def on_host(self, work: Work) -> float:
        return work.bytes / _HOST_BYTES + work.flops / _HOST_FLOPS

    def of_call(self, call: Collective, members: Sequence[int], mesh: Mapping[str, int]) -> float:
        """Return a call's time. For a transfer, the members are its two ends."""
        size, kind = len(members), call.kind
        if size == 1:
            return _KERNEL_SECONDS
        islands, on_one = self.spread(members)
        sent = bytes_sent(call, mesh) or 0
        if kind in ("send", "recv", "broadcast", "reduce"):
            sent = total_bytes(call.inputs or call.outputs) or 0
        elif kind in ("gather", "scatter"):  # All of it passes through the root's own link.
            sent, on_one = sent * size, on_one if islands == 1 else 1
        if islands == 1:
            return self._over_nvlink(kind, size, sent)
        if kind == "all_to_all":
            near = sent * (on_one - 1) / (size - 1)
            far = _CALL_SECONDS + (sent - near) / self._network
            return max(self._over_nvlink(kind, on_one, near), far)
        # Each GPU has a network card, and a group runs a ring through each of its own.
        hops = (size - islands) * _NVLINK_HOP + (islands - 1) * _NETWORK_HOP
        if kind in ("all_reduce", "barrier"):  # Between hosts it goes up a tree, and down.
            hops = 2 * ((on_one - 1) * _NVLINK_HOP + math.log2(islands) * _NETWORK_HOP)
        far = _CALL_SECONDS + sent / (self._network * on_one)
        return hops + max(self._over_nvlink(kind, on_one, sent), far)

    def _over_nvlink(self, kind: str, size: int, sent: float) -> float:
        if size == 1:
            return 0.0
        links, rate = self._curves.links, self._nvlink
        is_a_ring = kind not in links or (kind == "all_reduce" and not self._has_nvls)
        by_size = links["all_gather" if is_a_ring else kind]
        measured = next((each for each in by_size if each >= size), max(by_size))
        if not self._hardware.has_switch:
            rate *= (size - 1) / max(self._hardware.gpus_per_host - 1, 1)
        return by_size[measured].seconds(sent, rate) + max(size - measured, 0) * _NVLINK_HOP

    def spread(self, members: Sequence[int]) -> tuple[int, int]:
        """Return over how many islands of NVLink the members lie, and the fewest on one."""
        key = (*members[:2], members[-1], len(members))
        if key not in self._spreads:
            counts = Counter(rank // self.joined for rank in members)
            self._spreads[key] = len(counts), min(counts.values())
        return self._spreads[key]
