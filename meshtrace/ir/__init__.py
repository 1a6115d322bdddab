"""What a trace is made of: frozen plain data, with no dependency on torch."""

from meshtrace.ir.collective import KINDS, PHASES, Cause, Collective, TensorType
from meshtrace.ir.finding import ERROR_CODES, WARNING_CODES, Finding
from meshtrace.ir.traces import Graph, Schedule, Trace

__all__ = [
    "ERROR_CODES",
    "KINDS",
    "PHASES",
    "WARNING_CODES",
    "Cause",
    "Collective",
    "Finding",
    "Graph",
    "Schedule",
    "TensorType",
    "Trace",
]
