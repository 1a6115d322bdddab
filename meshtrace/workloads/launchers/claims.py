"""What scouts report, and the Launch that their reports add up to. This loads no torch."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from meshtrace.errors import UsageError
from meshtrace.ir.trace_json import MAX_WORLD
from meshtrace.ir.words import plural
from meshtrace.machine.programs.hosts import BATCH, HOST, HOSTS, HOSTS_RUN
from meshtrace.machine.specs import GPUS_PER_HOST
from meshtrace.tracing.launches import Launch, Start, is_of_a_launcher
from meshtrace.workloads.launchers.python import Python

_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "LOCAL_RANK")
_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS")
_HOST_NUMBERS = ("NODE_RANK", "GROUP_RANK", "CROSS_RANK")


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A process that is a rank: how it was started, and which one it takes itself for."""

    python: Python
    cwd: str
    variables: Mapping[str, str]
    #: For a child of ``multiprocessing``: its function and arguments, pickled.
    call: bytes | None = None
    rank: int = 0
    world: int = 1
    #: How many GPUs its host has, where the launcher does not say.
    gpus: int = GPUS_PER_HOST
    #: If it has run: the size of the log of changed files at its start, and its later variables.
    changes_before: int | None = None
    later_variables: Mapping[str, str] = field(default_factory=dict)

    @property
    def host(self) -> int:
        number = self.variables.get("GROUP_RANK", "")
        return int(number if number.isdecimal() else self.variables.get(HOST, 0))


def place_by(variables: Mapping[str, str]) -> dict[str, int]:
    """Return the ``rank`` and the ``world`` that a process's variables give it."""

    def first(names: Sequence[str], default: int) -> int:
        # A batch script has Slurm's numbers too, and is no task.
        own = (name for name in names if "SLURM" not in name or "SLURM_STEP_ID" in variables)
        values = (variables.get(name, "") for name in own)
        return next((int(value) for value in values if value.isdecimal()), default)

    rank, world = first(_RANKS, 0), first(_SIZES, 1)
    is_local = variables.get("SLURM_PROCID") == "0" and "RANK" not in variables
    return {"rank": first(["LOCAL_RANK"], rank) if is_local else rank, "world": world}


def has_a_rank(variables: Mapping[str, str]) -> bool:
    return not variables.keys().isdisjoint(_RANKS) and place_by(variables)["world"] > 1


class Launched(NamedTuple):
    """What a launch command would start."""

    launch: Launch
    python: Python
    cwd: str
    #: The variables that the command has set for all ranks alike, and those that it has unset.
    variables: dict[str, str | None]
    #: The command's changes to files count up to this size of their log. The rest are its ranks'.
    changes_until: int | None
    #: Whether a shell script has started it, which may have more to run afterwards.
    is_part_of_a_script: bool = False


def _by_host(claims: Sequence[Claim]) -> list[list[Claim]]:
    """Return the claims of the first job, for each host that is part of it."""
    hosts: dict[int, dict[int, Claim]] = defaultdict(dict)
    for claim in claims:
        if claim.world == claims[0].world:
            hosts[claim.host].setdefault(claim.rank, claim)
    ordered = [[own[rank] for rank in sorted(own)] for _, own in sorted(hosts.items())]
    return ordered[:1] if len(ordered[0]) == claims[0].world else ordered


def _ranks(hosts: Sequence[Sequence[Claim]]) -> list[int]:
    return [claim.rank for host in hosts for claim in host]


def are_complete(claims: Sequence[Claim]) -> bool:
    """Return whether these are all ranks of the job's first two hosts."""
    if not claims:
        return False
    hosts = _by_host(claims)
    count = min(claims[0].world, HOSTS_RUN * len(hosts[0]))
    return _ranks(hosts) == list(range(count)) and len({*map(len, hosts)}) == 1


def launched_by(claims: Sequence[Claim], base: Mapping[str, str]) -> Launched:
    """Join the claims. ``base`` has the variables that the command started with."""
    hosts, first = _by_host(claims), claims[0]
    world, count = first.world, len(hosts[0])
    if world > MAX_WORLD:
        raise UsageError(f"the job has {world:,} ranks; the limit is {MAX_WORLD:,}")
    if not are_complete(claims):
        hosts = _with_a_second_host(hosts, world)
    given = int(first.variables.get(HOSTS, world))
    if world % count or world // count > given:
        raise UsageError(
            f"the job waits for {world} ranks, and the command starts {count} on each of "
            f"{plural(given, 'host') if HOSTS in first.variables else 'its hosts'}"
        )
    everyone = [claim for host in hosts for claim in host]
    if other := next((c for c in everyone if _program(c) != _program(first)), None):
        raise UsageError(
            f"rank {first.rank} runs {first.python.target} in {first.cwd}, and rank {other.rank} "
            f"{other.python.target} in {other.cwd}. All ranks of a trace must run one script."
        )
    names = {name for claim in everyone for name in claim.variables} - {HOST, HOSTS}
    # A rank that has started the others, as Lightning's first does, has set their variables itself.
    tables = [
        {
            n: value
            for n in names
            if (value := c.variables.get(n, c.later_variables.get(n))) is not None
        }
        for c in everyone
    ]
    own = {n for n in names if is_of_a_launcher(n) or len({each.get(n) for each in tables}) > 1}
    starts = [
        Start(claim.python.arguments, {n: table[n] for n in own & table.keys()}, claim.call)
        for claim, table in zip(everyone, tables, strict=True)
    ]
    launch = Launch(
        nodes=world // count,
        ranks_per_node=count,
        hosts=tuple(tuple(starts[n : n + count]) for n in range(0, len(starts), count)),
        least_gpus=int(first.variables.get("SLURM_GPUS_ON_NODE", first.gpus)),
        is_started_by_the_script=any(
            place_by(claim.variables)["world"] != world for claim in everyone
        ),
    )
    shared = {n: tables[0].get(n) for n in (names | base.keys()) - own}
    sizes = [claim.changes_before for claim in claims if claim.changes_before is not None]
    changed = {name: value for name, value in shared.items() if value != base.get(name)}
    return Launched(launch, hosts[0][0].python, first.cwd, changed, min(sizes, default=None))


def _program(claim: Claim) -> tuple[str, str]:
    python = claim.python
    path = os.path.realpath(os.path.join(claim.cwd, python.target))
    return path if python.kind == "script" else python.target, claim.cwd


def _with_a_second_host(hosts: list[list[Claim]], world: int) -> list[list[Claim]]:
    """Complete the ranks of a command that is typed once on each host, with that host's number."""
    own, ranks = hosts[0], _ranks(hosts)
    count, is_numbered = len(own), own[-1].variables.keys() & {"RANK", *_HOST_NUMBERS}
    start = ranks[0] - ranks[0] % count
    is_on_every_host = own[0].variables.keys() & {HOST, BATCH}
    is_whole = len(hosts) == 1 and ranks == list(range(start, start + count))
    if is_on_every_host or not (is_whole and is_numbered) or own[0].call:
        listed = ", ".join(map(str, ranks[:16])) + ", ..." * (len(ranks) > 16)
        advice = "Give the command that starts every host, such as its srun, or a job of one host."
        if HOST in own[0].variables:
            advice = (
                "Each host needs its own number. If that is $SLURM_NODEID, it must be read "
                "inside the command that srun starts, as in srun bash -c '...'."
            )
        elif BATCH in own[0].variables:
            advice = "A batch script runs on its first host alone. Start the others with srun."
        raise UsageError(
            f"the job waits for {world} ranks, and the command starts only the ranks {listed}. "
            + advice
        )

    def on(host: int, local: int) -> Claim:
        claim, rank = own[local], host * count + local
        numbers = {"RANK": rank, **dict.fromkeys(_HOST_NUMBERS, host)}
        changed = {name: str(numbers[name]) for name in is_numbered}
        return dataclasses.replace(claim, rank=rank, variables={**claim.variables, **changed})

    return [[on(host, local) for local in range(count)] for host in range(HOSTS_RUN)]
