"""How long kernels and collectives take in short benchmarks, as curves of their sizes.

tools/fit_curves.py fits them to measured times. Rates are shares of the maker's peaks, so that a
GPU without measurements can borrow the curves of a similar one.
"""

from functools import cache
from importlib.resources import files

import msgspec


class MatmulCurve(msgspec.Struct, frozen=True):
    microseconds: float
    share: float
    memory_share: float
    #: Writing a result costs as much as summing over so many more elements.
    extra_depth: float
    #: The last wave of tiles leaves SMs idle, as if there were so many more results at a depth of
    #: 1,024. That falls with the depth to this power, since a deep sum is split up.
    idle_results: float
    splitting: float

    def seconds(
        self, flops: float, depth: float, size: float, rate: float, memory: float, tile: float = 1
    ) -> float:
        """``rate`` and ``memory`` are the peaks, and ``size`` is the bytes read and written.

        ``tile`` is the size of the kernel's tiles against that of the measured ones.
        """
        results = flops / (2 * depth) + tile * self.idle_results * (1024 / depth) ** self.splitting
        computing = 2 * results * (depth + self.extra_depth) / (rate * self.share)
        moving = size / (memory * self.memory_share)
        return self.microseconds * 1e-6 + (computing**3 + moving**3) ** (1 / 3)


class AttentionCurve(msgspec.Struct, frozen=True):
    """For the forward of the fastest kernel that the GPU has."""

    microseconds: float
    share: float
    #: A row of queries costs as much as so many more keys, and the last wave as so many more rows.
    extra_keys: float
    idle_rows: float
    #: The rate with heads of 64 or fewer elements, against that with 128.
    narrow: float

    def seconds(self, flops: float, keys: float, head: int, rate: float) -> float:
        rows = flops / (2 * keys * head) + self.idle_rows
        rate *= self.share * (self.narrow if head <= 64 else 1)
        return self.microseconds * 1e-6 + 2 * rows * (keys + self.extra_keys) * head / rate


class LinkCurve(msgspec.Struct, frozen=True):
    """For one kind of collective over so many GPUs on NVLink."""

    microseconds: float
    #: With NVLS an all_reduce sends fewer bytes than a ring, so this can be above 1.
    share: float
    #: Below about this many bytes, NCCL uses slower protocols and fewer channels.
    knee: float

    def seconds(self, sent: float, rate: float) -> float:
        return self.microseconds * 1e-6 + (sent + (sent * self.knee) ** 0.5) / (rate * self.share)


class Curves(msgspec.Struct, frozen=True):
    matmul: MatmulCurve
    attention: AttentionCurve
    #: By the kind of collective, and then by the number of GPUs.
    links: dict[str, dict[int, LinkCurve]]


@cache
def known_curves() -> dict[str, Curves]:
    text = files(__package__).joinpath("curves.json").read_bytes()
    return msgspec.json.decode(text, type=dict[str, Curves])
