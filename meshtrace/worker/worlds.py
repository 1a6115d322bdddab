"""Where a workload runs: which observers watch a rank, and which stand-ins it gets.

To add an analysis, write its ``Observer`` in a file of ``capture/observers``, and name it in one of
the lists here.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from meshtrace.capture.observers.call_counts import CallCounts
from meshtrace.capture.observers.compile_warnings import CompileWarnings
from meshtrace.capture.observers.graphs import Graphs
from meshtrace.capture.observers.invalid_calls import InvalidCalls
from meshtrace.capture.observers.mesh_copies import MeshCopies
from meshtrace.capture.observers.other_meshes import OtherMeshes
from meshtrace.capture.observers.precision import Precision
from meshtrace.capture.observers.rank_dependence import RankDependence
from meshtrace.capture.observers.schedule import ScheduleWriter
from meshtrace.capture.observers.uneven_shards import UnevenShards
from meshtrace.capture.observers.waste import Waste
from meshtrace.capture.observers.wrong_groups import WrongGroups
from meshtrace.capture.stream import Observer
from meshtrace.ir.collective import Backend
from meshtrace.simulation.attention import attention_rules, causal_math_attention
from meshtrace.simulation.gpus import BuildingOnCpu, as_cuda
from meshtrace.simulation.pipelines import stages_without_peers
from meshtrace.simulation.shortcuts import quick_compiles
from meshtrace.simulation.weightless import weightless
from meshtrace.worker.workloads import Workload

Observers = tuple[type[Observer], ...]
StandIns = tuple[Callable[[], AbstractContextManager[object]], ...]

_EVERYWHERE: Observers = (ScheduleWriter, InvalidCalls, CallCounts)
#: These are cheap, and need no view into compiled graphs.
RECORDING: Observers = (*_EVERYWHERE, MeshCopies, WrongGroups, OtherMeshes)
TRACING: Observers = (*RECORDING, Waste, UnevenShards, RankDependence, Graphs, CompileWarnings)
VERIFYING: Observers = (*_EVERYWHERE, Precision)


@dataclass(frozen=True, kw_only=True)
class World:
    observers: Observers
    #: In force from before the workload sets itself up until its step is over.
    stand_ins: StandIns = ()
    #: In force during only one of the two.
    while_building: StandIns = ()
    while_stepping: StandIns = ()
    #: Whether tensors hold data.
    has_weights: bool = True
    #: Whether our backend takes the place of the compiler that the workload asks for.
    replaces_compiler: bool = False
    #: Whether threads that the workload starts are watched too.
    follows_threads: bool = False
    #: The backend whose rules hold among fake peers.
    fake_backend: Backend = "gloo"


#: The user's own job, which we only watch.
CLUSTER = World(observers=RECORDING)


def _attention(workload: Workload) -> StandIns:
    return causal_math_attention, *[attention_rules] * (workload.device == "cuda")


def gloo_verifying(workload: Workload) -> World:
    """Real peers and the compiler that was asked for, so that the numbers are the job's."""
    return World(
        observers=VERIFYING,
        stand_ins=_attention(workload),
        while_building=(BuildingOnCpu,) * (workload.device == "cuda"),
    )


def gloo_tracing(workload: Workload) -> World:
    return World(
        observers=TRACING,
        stand_ins=(*_attention(workload), quick_compiles),
        while_building=(BuildingOnCpu,) * (workload.device == "cuda"),
        replaces_compiler=True,
        follows_threads=True,
    )


def fake_tracing(workload: Workload) -> World:
    has_gpus, has_weights = workload.device == "cuda", workload.tensors == "real"
    return World(
        observers=TRACING,
        stand_ins=(
            *[as_cuda] * has_gpus,
            *[weightless] * (not has_weights),
            *_attention(workload),
            quick_compiles,
        ),
        # Pipelining is patched only once it is imported, which the builder may be the first to do.
        while_building=(stages_without_peers, *[BuildingOnCpu] * has_gpus),
        while_stepping=(stages_without_peers,),
        has_weights=has_weights,
        fake_backend="nccl" if has_gpus else "gloo",
        replaces_compiler=True,
        follows_threads=True,
    )
