"""See every collective of a DTensor training step on a CPU, and fail CI when they change.

Importing this package loads no torch and changes nothing in it: each name is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshtrace import opaque as opaque
    from meshtrace import sharding as sharding
    from meshtrace.api.inline import assert_inline as assert_inline
    from meshtrace.api.programs import estimate as estimate
    from meshtrace.api.programs import resume as resume
    from meshtrace.api.programs import run as run
    from meshtrace.api.programs import trace as trace
    from meshtrace.api.programs import verify as verify
    from meshtrace.api.recording import record as record
    from meshtrace.errors import FormatError as FormatError
    from meshtrace.errors import MeshtraceError as MeshtraceError
    from meshtrace.errors import RankError as RankError
    from meshtrace.errors import UsageError as UsageError
    from meshtrace.exporting.entry import compile as compile
    from meshtrace.exporting.entry import export as export
    from meshtrace.exporting.entry import lower as lower
    from meshtrace.exporting.loading import load as load
    from meshtrace.exporting.saving import save as save
    from meshtrace.ir import Cause as Cause
    from meshtrace.ir import Collective as Collective
    from meshtrace.ir import Finding as Finding
    from meshtrace.ir import Graph as Graph
    from meshtrace.ir import Trace as Trace
    from meshtrace.ir.estimates import Estimate as Estimate
    from meshtrace.ir.trace_json import read_traces as read_traces
    from meshtrace.workloads.jobs import Job as Job
    from meshtrace.workloads.jobs import job as job
    from meshtrace.workloads.programs import Program as Program
    from meshtrace.workloads.programs import program as program

__version__ = "0.1.0"

_HOMES = {
    "api.inline": ("assert_inline",),
    "api.programs": ("estimate", "resume", "run", "trace", "verify"),
    "errors": ("FormatError", "MeshtraceError", "RankError", "UsageError"),
    "ir": ("Cause", "Collective", "Finding", "Graph", "Trace"),
    "ir.estimates": ("Estimate",),
    "ir.trace_json": ("read_traces",),
    "exporting.entry": ("compile", "export", "lower"),
    "exporting.loading": ("load",),
    "exporting.saving": ("save",),
    "api.recording": ("record",),
    "workloads.jobs": ("Job", "job"),
    "workloads.programs": ("Program", "program"),
}
_SUBPACKAGES = ("opaque", "sharding")
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"meshtrace.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'meshtrace' has no attribute {name!r}")
    return getattr(importlib.import_module(f"meshtrace.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBPACKAGES})
