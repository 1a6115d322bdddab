"""Where a workload runs: which observers watch a rank, and which stand-ins it gets.

To add an analysis, write its ``Observer`` in a file of ``capture/observers``, and name it in one of
the lists here.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from meshtrace.capture.higher_order import node_may_communicate
from meshtrace.capture.observers.call_counts import CallCounts
from meshtrace.capture.observers.compile_warnings import CompileWarnings
from meshtrace.capture.observers.graphs import Graphs
from meshtrace.capture.observers.invalid_calls import InvalidCalls
from meshtrace.capture.observers.mesh_copies import MeshCopies
from meshtrace.capture.observers.new_groups import NewGroups
from meshtrace.capture.observers.other_meshes import OtherMeshes
from meshtrace.capture.observers.precision import Precision
from meshtrace.capture.observers.provenance import Provenance
from meshtrace.capture.observers.rank_dependence import RankDependence
from meshtrace.capture.observers.schedule import ScheduleWriter
from meshtrace.capture.observers.taping import Taping
from meshtrace.capture.observers.ties import Ties
from meshtrace.capture.observers.uneven_shards import UnevenShards
from meshtrace.capture.observers.waste import Waste
from meshtrace.capture.observers.wrong_groups import WrongGroups
from meshtrace.capture.stream import Observer
from meshtrace.ir.collective import Backend
from meshtrace.simulation.attention import attention_rules, causal_math_attention
from meshtrace.simulation.cuda.batch_norm import sync_batch_norm
from meshtrace.simulation.cuda.builds import cuda_build
from meshtrace.simulation.cuda.kernels import flex_attention_backward, fused_attention
from meshtrace.simulation.cuda.names import cuda_names
from meshtrace.simulation.cuda.savings import foreach_optimizers, gpu_savings
from meshtrace.simulation.cuda.triton import triton_kernels
from meshtrace.simulation.gpus import BuildingOnCpu, as_cuda
from meshtrace.simulation.loaders import without_workers
from meshtrace.simulation.pipelines import stages_without_peers
from meshtrace.simulation.shortcuts import shortcuts
from meshtrace.simulation.skeleton import skeleton
from meshtrace.simulation.values.mixing import known_values
from meshtrace.simulation.values.mode import ValuesMode
from meshtrace.simulation.weightless import WeightlessMode, weightless
from meshtrace.worker.compiler import Prune
from meshtrace.worker.workloads import StepWorkload

Observers = tuple[type[Observer], ...]
StandIn = Callable[[], AbstractContextManager[object]]
StandIns = tuple[StandIn, ...]

_EVERYWHERE: Observers = (ScheduleWriter, InvalidCalls, CallCounts)
#: These are cheap, and need no view into compiled graphs.
RECORDING: Observers = (*_EVERYWHERE, MeshCopies, WrongGroups, OtherMeshes)
_LOOP: Observers = (Provenance, Ties, NewGroups)
TRACING: Observers = (
    *RECORDING,
    *_LOOP,
    Waste,
    UnevenShards,
    RankDependence,
    Graphs,
    CompileWarnings,
)
#: A job's ranks are chosen by other means, and its meshes are all its own.
JOB: Observers = tuple(o for o in TRACING if o not in (OtherMeshes, UnevenShards, RankDependence))
VERIFYING: Observers = (*_EVERYWHERE, *_LOOP, Precision)


@dataclass(frozen=True, kw_only=True)
class World:
    observers: Observers
    #: In force from before the workload sets itself up until its step is over.
    stand_ins: StandIns = ()
    #: In force during only one of the two.
    while_building: StandIns = ()
    while_stepping: StandIns = ()
    #: In force while a program's step runs again, which is no part of its trace.
    while_repeating: StandIns = ()
    #: Whether tensors hold data.
    has_weights: bool = True
    has_real_peers: bool = False
    #: Whether our backend takes the place of the compiler that the workload asks for.
    replaces_compiler: bool = False
    #: What that backend leaves of a graph to run, if not all of it.
    prune: Prune | None = None
    #: Whether threads that the workload starts are watched too.
    follows_threads: bool = False
    #: The backend whose rules hold among fake peers.
    fake_backend: Backend = "gloo"


#: The user's own job, which we only watch.
CLUSTER = World(observers=RECORDING)


def _attention(workload: StepWorkload) -> StandIns:
    return causal_math_attention, *[attention_rules] * (workload.device == "cuda")


def gloo_verifying(workload: StepWorkload) -> World:
    """Real peers and the compiler that was asked for, so that the numbers are the job's."""
    return World(
        observers=VERIFYING,
        has_real_peers=True,
        stand_ins=_attention(workload),
        while_building=(BuildingOnCpu,) * (workload.device == "cuda"),
    )


def gloo_tracing(workload: StepWorkload) -> World:
    return World(
        observers=TRACING,
        has_real_peers=True,
        stand_ins=(*_attention(workload), shortcuts),
        while_building=(BuildingOnCpu,) * (workload.device == "cuda"),
        replaces_compiler=True,
        follows_threads=True,
    )


def gloo_job(*links: StandIn, has_gpus: bool, verifies: bool) -> World:
    """A script with real peers and weights. It finds its GPUs, and still computes on the CPU."""
    gpus: StandIns = (
        as_cuda,
        cuda_names,
        cuda_build,
        partial(triton_kernels, are_needed=True),
        attention_rules,
        sync_batch_norm,
    )
    return World(
        observers=VERIFYING if verifies else JOB,
        has_real_peers=True,
        stand_ins=(
            *links,
            *gpus * has_gpus,
            causal_math_attention,
            without_workers,
            *[shortcuts] * (not verifies),
        ),
        replaces_compiler=not verifies,
        follows_threads=not verifies,
    )


def fake_tracing(workload: StepWorkload) -> World:
    has_gpus, has_weights = workload.device == "cuda", workload.tensors == "real"
    mode = WeightlessMode()
    cut_down = partial(skeleton, may_communicate=node_may_communicate, blank=mode.fakes.blank)
    return World(
        observers=TRACING,
        stand_ins=(
            *[as_cuda] * has_gpus,
            *[partial(weightless, mode)] * (not has_weights),
            *_attention(workload),
            shortcuts,
        ),
        # Pipelining is patched only once it is imported, which the builder may be the first to do.
        while_building=(stages_without_peers, *[BuildingOnCpu] * has_gpus),
        while_stepping=(stages_without_peers,),
        has_weights=has_weights,
        prune=None if has_weights else cut_down,
        fake_backend="nccl" if has_gpus else "gloo",
        replaces_compiler=True,
        follows_threads=True,
    )


def linked(observers: Observers, values: ValuesMode, *links: StandIn, has_gpus: bool) -> World:
    """Fake peers that exchange the values which they know. ``links`` are the stand-ins for that."""
    has_weights = values.keeps_weights
    kernels = (
        (attention_rules,) if has_weights else (attention_rules, fused_attention, sync_batch_norm)
    )
    cut_down = partial(
        skeleton,
        may_communicate=node_may_communicate,
        blank=values.fakes.blank,
        computes_integers=True,
    )
    return World(
        observers=observers,
        stand_ins=(
            *links,
            *((as_cuda, cuda_names, cuda_build, triton_kernels, *kernels) if has_gpus else ()),
            *[flex_attention_backward] * (not has_weights),
            causal_math_attention,
            shortcuts,
            partial(known_values, values),
        ),
        has_weights=has_weights,
        prune=None if has_weights else cut_down,
        fake_backend="nccl" if has_gpus else "gloo",
        replaces_compiler=True,
        follows_threads=True,
    )


#: All that need to see a program's second step.
MEASURING: Observers = (ScheduleWriter, Taping)


def measuring(world: World, *, is_job: bool = False) -> World:
    """The same with a tape. Without weights, the GPU's own kernels can stand in the CPU's place."""
    kernels: StandIns = ()
    steady: StandIns = ()
    if world.fake_backend == "nccl" and not world.has_weights:
        kernels = (gpu_savings, *[fused_attention] * (fused_attention not in world.stand_ins))
        steady = (foreach_optimizers,)
    return replace(
        world,
        observers=(*world.observers, Taping),
        stand_ins=(*world.stand_ins, *kernels, *steady * is_job),
        while_repeating=steady,
    )
