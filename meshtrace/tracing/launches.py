"""The ranks that a launcher would start, as plain data."""

import dataclasses
import io
import math
import pickle
import pickletools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from meshtrace.machine.specs import GPUS_PER_HOST

_NUMBER = re.compile(r"([0-9]{1,18})")
_SIZES = re.compile(
    r"(\w+_)?WORLD_SIZE|(LOCAL|CROSS)_SIZE"
    r"|SLURM_(NTASKS|NPROCS|NNODES|(JOB|STEP)_NUM_\w+|\w*TASKS_PER_NODE)"
)
_OF_A_LAUNCHER = re.compile(
    rf"{_SIZES.pattern}|(\w+_)?RANK|MASTER_(ADDR|PORT)|(TORCHELASTIC|SLURMD?)_\w+|ROLE_NAME"
)


def is_of_a_launcher(variable: str) -> bool:
    """Return whether a variable tells a process about its place in a job."""
    return _OF_A_LAUNCHER.fullmatch(variable) is not None


def torchruns_variables(nodes: int, per_node: int, rank: int) -> dict[str, str]:
    numbers = {
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), nodes * per_node),
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_WORLD_SIZE": nodes,
        "GROUP_RANK": rank // per_node,
        "LOCAL_RANK": rank % per_node,
    }
    return {name: str(number) for name, number in numbers.items()}


@dataclass(frozen=True)
class Start:
    """What one rank gets that others may not."""

    arguments: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    #: For a child of ``multiprocessing``: its function and that one's arguments, pickled.
    call: bytes | None = None


@dataclass(frozen=True, kw_only=True)
class Launch:
    nodes: int = 1
    ranks_per_node: int = 1
    #: The ranks of the first host, and of the second if there is one. On each further host, every
    #: number in their arguments and variables goes on as it has from the first to the second.
    hosts: tuple[tuple[Start, ...], ...] = ((Start(),),)
    #: A host has one GPU for each of its ranks, and no fewer than this.
    least_gpus: int = 1
    #: Whether the script itself decides how many ranks there are.
    is_started_by_the_script: bool = False

    @classmethod
    def of_mesh(cls, mesh: Mapping[str, int]) -> "Launch":
        """Return one rank for each place in the mesh, on as few hosts of eight GPUs as divide."""
        world = math.prod(mesh.values())
        count = max(count for count in range(1, GPUS_PER_HOST + 1) if not world % count)
        nodes = world // count
        hosts = tuple(
            tuple(
                Start(variables=torchruns_variables(nodes, count, node * count + local))
                for local in range(count)
            )
            for node in range(min(nodes, 2))
        )
        return cls(nodes=nodes, ranks_per_node=count, hosts=hosts, least_gpus=GPUS_PER_HOST)

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def gpus(self) -> int:
        """How many GPUs a host has."""
        return max(self.ranks_per_node, self.least_gpus)

    @property
    def starts(self) -> list[Start]:
        return [start for host in self.hosts for start in host]

    def on_one_rank(self) -> "Launch":
        first = self.hosts[0][0]
        sizes = {name: "1" for name in first.variables if _SIZES.fullmatch(name)}
        alone = dataclasses.replace(first, variables={**first.variables, **sizes})
        return dataclasses.replace(self, nodes=1, ranks_per_node=1, hosts=((alone,),))

    def _pair(self, rank: int) -> tuple[Start, Start, int]:
        node, local = divmod(rank, self.ranks_per_node)
        return self.hosts[0][local], self.hosts[min(node, 1)][local], node

    def variable_of(self, rank: int, name: str) -> str | None:
        first, second, node = self._pair(rank)
        value = second.variables.get(name)
        return value and _continued(first.variables.get(name, value), value, node)

    def start_of(self, rank: int) -> Start:
        first, second, node = self._pair(rank)
        before = first.arguments if len(first.arguments) == len(second.arguments) else ()
        pairs = zip(before or second.arguments, second.arguments, strict=True)
        return Start(
            tuple(_continued(*pair, node) for pair in pairs),
            {name: self.variable_of(rank, name) or "" for name in second.variables},
            _continued_call(first.call, second.call, node) if first.call and second.call else None,
        )


def _continued(first: str, second: str, node: int) -> str:
    """Return a text as a later host has it: ``n01`` and ``n02`` go on with ``n03``."""
    if first == second or node == 1:
        return second
    before, parts = _NUMBER.split(first), _NUMBER.split(second)
    if before[::2] != parts[::2]:
        return second
    for index in range(1, len(parts), 2):
        start, step = int(before[index]), int(parts[index]) - int(before[index])
        if step > 0:
            parts[index] = f"{start + node * step:0{len(before[index])}}"
    return "".join(parts)


def _continued_call(first: bytes, second: bytes, node: int) -> bytes:
    """Return pickles with their whole numbers as a later host has them. Nothing is unpickled."""
    if first == second or node == 1:
        return second
    before, parts = _instructions(first), _instructions(second)
    if len(before) != len(parts):
        return second
    return b"".join(
        pickle.dumps(old + node * (new - old), 2)[2:-1]
        if old is not None and new is not None and old < new
        else text
        for (old, _), (new, text) in zip(before, parts, strict=True)
    )


def _instructions(pickles: bytes) -> list[tuple[int | None, bytes]]:
    """Return the bytes of each instruction, with the whole number that it pushes, if it does."""
    file, found = io.BytesIO(pickles), []
    while file.tell() < len(pickles):
        for code, value, start in pickletools.genops(file):
            number = value if code.name.startswith("BININT") else None
            found.append((number, pickles[start : file.tell()]))
    return found
