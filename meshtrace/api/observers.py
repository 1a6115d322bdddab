"""Which observers watch a rank. A new analysis is a folder, and a line here."""

from meshtrace.loop_checks.branches.outcomes import Trend
from meshtrace.tracing.plans import Lazy, lazy

_INVALID_CALLS = lazy("graph_checks.hangs.invalid_calls:InvalidCalls")
_NEW_GROUPS = lazy("graph_checks.hangs.group_observer:NewGroups")
_GPUS = lazy("graph_checks.hangs.gpu_observer:GpusInGroups")
_PROVENANCE = lazy("capture.provenance.observer:Provenance")
_BRANCHES = lazy("loop_checks.branches.observer:Branches")
_REPLICAS = lazy("loop_checks.replicas.observer:WeightLineage")
_LENGTH = lazy("loop_checks.ahead.observer:LoopLength")
_TIES = lazy("loop_checks.replicas.ties:Ties")

#: These are cheap, and need no view into compiled graphs, so they also run on the user's cluster.
RECORDING = (
    _INVALID_CALLS,
    lazy("graph_checks.lints.mesh_copies:MeshCopies"),
    lazy("graph_checks.lints.wrong_groups:WrongGroups"),
    lazy("graph_checks.lints.other_meshes:OtherMeshes"),
)
TRACING = (
    *RECORDING,
    _PROVENANCE,
    lazy("loop_checks.replicas.rate_observer:LearningRates"),
    # A trial of other values ends at its report, so this comes before those that do work there.
    _BRANCHES,
    lazy("loop_checks.replicas.input_observer:ReplicatedInputs"),
    lazy("loop_checks.data.fetches:Fetches"),
    lazy("loop_checks.data.shuffles:Shuffles"),
    lazy("loop_checks.data.observer:BatchWatcher"),
    lazy("loop_checks.weights.observer:WeightUpdates"),
    lazy("loop_checks.memory.observer:LiveTensors"),
    lazy("loop_checks.unreached.observer:SkippedWork"),
    _LENGTH,
    _REPLICAS,
    lazy("loop_checks.replicas.later_observer:LaterLineage"),
    lazy("loop_checks.replicas.overwrite_observer:WeightOverwrites"),
    _TIES,
    _NEW_GROUPS,
    _GPUS,
    lazy("graph_checks.lints.waste:Waste"),
    lazy("tracing.whereabouts:Whereabouts"),
    lazy("graph_checks.lints.compile_warnings:CompileWarnings"),
)
GRAPHS = (lazy("capture.graphs:Graphs"),)
ESTIMATING = tuple(e.bind(only_choices=True) if e is _BRANCHES else e for e in TRACING)
VERIFYING = (_INVALID_CALLS, _PROVENANCE, _REPLICAS, _TIES, _NEW_GROUPS, _GPUS)
#: Only a rule that names a file needs this.
FINDING_CODE = (lazy("graph_checks.budgets.code_observer:CodeFinder"),)
#: Only an estimate and a budget of memory pay for a tape.
MEASURING = (lazy("estimating.taping.observer:Taping"),)
_CATCHING_UP = lazy("loop_checks.memory.catching_up:CatchingUp")
_FLOWS = lazy("loop_checks.resume.observer:AllFlows")
_FETCHES = lazy("loop_checks.resume.fetches:AllFetches")
_RESUMING = (_INVALID_CALLS, _NEW_GROUPS, _GPUS, _FLOWS, _FETCHES)
_CHECKPOINTS = lazy("loop_checks.resume.observer:Checkpoints")
SAVING = (*_RESUMING, _CHECKPOINTS.bind(is_restart=False), _LENGTH, _CATCHING_UP)
RESTARTING = (*_RESUMING, _CHECKPOINTS.bind(is_restart=True))


def measuring(observers: tuple[Lazy, ...]) -> tuple[Lazy, ...]:
    """Add a tape. A weight that the script drops must then be freed, even in a traced step."""
    own = (each.bind(keeps_weights=False) if each is _PROVENANCE else each for each in observers)
    return (*own, *MEASURING, _CATCHING_UP)


def with_trend(observers: tuple[Lazy, ...], trend: Trend) -> tuple[Lazy, ...]:
    return tuple(each.bind(trend=trend) if each is _BRANCHES else each for each in observers)
