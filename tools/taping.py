"""Tracing a job for its tapes alone, and reading what the probes in gpu/ have found on an H100."""

import dataclasses
import json
import lzma
from pathlib import Path
from typing import Any

import meshtrace
from meshtrace.api.observers import MEASURING
from meshtrace.api.running import Runner
from meshtrace.api.settings import Given, resolve
from meshtrace.estimating.taping.tape import Tape
from meshtrace.tracing.plans import Plan
from meshtrace.workloads.jobs import Job
from meshtrace.workloads.workload import Outline

PROBES, GPU = Path(__file__).parent / "gpu", "h100-sxm"
Taped = tuple[meshtrace.Trace, dict[int, Tape]]


@dataclasses.dataclass(frozen=True)
class OnlyTaping(Runner):
    def _plan(self, outline: Outline) -> Plan:
        return self._with_gpus(outline.plan).watched_by(*MEASURING)


def taped(job: Job, given: Given) -> Taped:
    traced = OnlyTaping(resolve(given), lambda text: None).run_of(job)
    if traced.problems:
        raise SystemExit(f"{job.command}: {traced.problems[0].finding()}")
    return traced.trace, traced.reports(Tape)


def taped_probe(*command: str, steps: int) -> Taped:
    launch = ["torchrun", "--nproc-per-node=1", *command]
    job = meshtrace.job(launch, cwd=PROBES, steps=steps, until=0)
    return taped(job, Given(hardware=GPU, timeout=600))


def recorded(probe: str) -> dict[str, Any]:
    return json.loads(lzma.decompress((PROBES / f"h100/{probe}.json.xz").read_bytes()))["answers"]
