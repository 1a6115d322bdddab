"""A GPU and its links: one of those in gpus.toml, or a file of the user's."""

import os
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec

from meshtrace.errors import FormatError, UsageError, require_one_of
from meshtrace.ir.files import read_text
from meshtrace.machine.specs import H100, Gpu

_MAX_BYTES = 1 << 20
#: A value outside its range is taken to be in another unit, or a slip.
_RANGES = {
    "dense_bf16_tflop_per_s": (1e-3, 1e6),
    "memory_gib": (1e-6, 1 << 14),
    "memory_gb_per_s": (10, 1e6),
    "nvlink_gb_per_s_one_way": (1e-3, 1e6),
    "network_gb_per_s_per_gpu": (1e-3, 1e6),
    "gpus_per_host": (1, 1 << 20),
    "gpus_on_nvlink": (1, 1 << 20),
    "host_memory_gib": (1e-6, 1 << 20),
    "host_link_gb_per_s": (1e-3, 1e6),
    "sustained_share": (0.01, 1),
    "compute_capability": (8, 20),
    "multiprocessors": (1, 1 << 16),
    "l2_cache_mib": (0.1, 1 << 16),
}


class Hardware(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    dense_bf16_tflop_per_s: float
    memory_gib: float
    memory_gb_per_s: float
    nvlink_gb_per_s_one_way: float
    network_gb_per_s_per_gpu: float
    gpus_per_host: int
    #: How many GPUs NVLink joins, if that is more than a host's.
    gpus_on_nvlink: int | None = None
    #: Without a switch, each pair of GPUs has a link of its own, with its part of the whole rate.
    has_switch: bool = True
    host_memory_gib: float | None = None
    #: Between a GPU and its host, one way.
    host_link_gb_per_s: float = 64
    #: The share of its peak that a large matmul keeps up. None leaves it to the fitted constants.
    sustained_share: float | None = None
    source: str = ""
    #: What the script is told. Without these, it is told of an H100 with this name and memory.
    device_name: str = ""
    compute_capability: float = 9.0
    multiprocessors: int = H100.multiprocessors
    l2_cache_mib: float = H100.cache >> 20

    @property
    def gpu(self) -> Gpu:
        return Gpu(
            name=self.device_name or self.name,
            capability=divmod(round(self.compute_capability * 10), 10),
            multiprocessors=self.multiprocessors,
            memory=self.capacity,
            cache=int(self.l2_cache_mib * (1 << 20)),
        )

    @property
    def capacity(self) -> int:
        return int(self.memory_gib * (1 << 30))

    @property
    def host_capacity(self) -> int | None:
        return None if self.host_memory_gib is None else int(self.host_memory_gib * (1 << 30))


@cache
def known_hardware() -> dict[str, Hardware]:
    table = tomllib.loads(files(__package__).joinpath("gpus.toml").read_text())
    return {name: _checked({"name": name, **fields}) for name, fields in table.items()}


def find_hardware(given: object) -> Hardware:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f'hardware is a name such as "h100-sxm", or a TOML file; got {given!r}')
    if isinstance(given, str) and given.lower() in known_hardware():
        return known_hardware()[given.lower()]
    path = Path(given)
    if path.suffix != ".toml" and not path.is_file():
        names = ", ".join(known_hardware())
        raise UsageError(f"unknown hardware {given!r}; choose from {names}, or give a TOML file")
    text = read_text(path, _MAX_BYTES)
    try:
        fields = tomllib.loads(text)
        return _checked({"name": fields.pop("gpu", path.stem), **fields})
    except (ValueError, RecursionError) as error:
        raise FormatError(path, None, str(error)) from None


def _checked(fields: dict[str, Any]) -> Hardware:
    for name, value in fields.items():
        require_one_of("field", name, Hardware.__struct_fields__)
        low, high = _RANGES.get(name, (None, None))
        if low and high and not (type(value) in (int, float) and low <= value <= high):
            raise ValueError(f"{name} must be a number from {low:g} to {high:g}; got {value!r}")
    required = (each.name for each in msgspec.structs.fields(Hardware) if each.required)
    if missing := [name for name in required if name not in fields]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    return msgspec.convert(fields, Hardware)
