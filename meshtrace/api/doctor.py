"""``meshtrace doctor``: run each probe on two gloo ranks."""

from collections.abc import Iterator

import meshtrace
from meshtrace._torch.version import check_version
from meshtrace.api.settings import Settings
from meshtrace.doctor.faults import FAULTS, FaultStatus, saw_the_fault
from meshtrace.errors import SimulationFailed
from meshtrace.reports.results import Diagnosed, Result, TorchSupport
from meshtrace.tracing.failures.problems import RanksFailed
from meshtrace.tracing.plans import Plan, lazy
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.processes.loaders import Loader
from meshtrace.tracing.results import Run
from meshtrace.tracing.supervisor import Supervisor

_RELEASE = lazy("_torch.version:torch_release")
_RUN_PROBE = lazy("api.probing:run_probe")
_PROBE_SECONDS = 120


def diagnose_torch(settings: Settings, progress: Progress) -> Iterator[Result]:
    supervisor = Supervisor(progress, _PROBE_SECONDS)
    with Loader(_RELEASE, label="torch", progress=progress, is_fenced=False) as loader:
        yield TorchSupport(meshtrace.__version__, loader.result, check_version(loader.result))
        for name in FAULTS:
            plan = Plan(name=name, script=_RUN_PROBE).on_mesh({"tp": 2}).on_gloo()
            try:
                status = _status_of(name, supervisor.run(loader, plan))
            except SimulationFailed as error:
                status = _unknown(name, str(error))
            yield Diagnosed(status)


def _status_of(name: str, run: Run) -> FaultStatus:
    for problem in run.problems:
        if isinstance(problem, RanksFailed):
            return _unknown(name, f"the probe {problem.failure.kind}: {problem.failure.cause}")
    label, (fault, remedy) = name.replace("_", "-"), FAULTS[name]
    present = saw_the_fault(*(result.value for result in run.results.values()))
    return FaultStatus(label, "present" if present else "absent", fault, remedy)


def _unknown(name: str, why: str) -> FaultStatus:
    return FaultStatus(name.replace("_", "-"), "unknown", FAULTS[name][0], why.partition("\n")[0])
