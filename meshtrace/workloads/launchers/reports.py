"""How scouts tell the dispatcher what they have found. This loads no torch.

Each report is a file in the scratch folder, since a script may close any descriptor of ours.
"""

import os
import pickle
import time
from pathlib import Path
from typing import NamedTuple

from meshtrace.machine.files.views import View
from meshtrace.tracing.failures.failure import Failure
from meshtrace.workloads.launchers.claims import Claim


class Ended(NamedTuple):
    """A Python has ended, and was no rank for certain."""

    failure: Failure | None
    #: If it has called a model: the claim that makes it the job, should the command start no other.
    claim: Claim | None = None
    is_fatal: bool = False


def send_report(view: View, report: list[Claim] | Ended) -> None:
    file = Path(view.folder, f"{time.monotonic_ns():020}-{os.getpid()}")
    file.write_bytes(pickle.dumps(report))
    file.rename(file.with_suffix(".report"))


def take_reports(view: View) -> list[list[Claim] | Ended]:
    reports = []
    for file in sorted(Path(view.folder).glob("*.report")):
        reports.append(pickle.loads(file.read_bytes()))
        file.unlink()
    return reports
