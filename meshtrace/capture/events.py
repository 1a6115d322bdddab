"""What happens on a rank, as observers get to see it.

Events are sent while the step runs, unless their own description says otherwise. They hold the
rank's live tensors, so an observer that keeps one keeps those alive.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from traceback import FrameSummary
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist
from torch import fx, nn

from meshtrace._torch.dispatch import HigherOrderOperator, OpOverload
from meshtrace._torch.dtensor import DTensorSpec
from meshtrace._torch.modes import Args, Kwargs
from meshtrace.capture.declared_step import Step
from meshtrace.capture.members import MemberNode
from meshtrace.capture.sites import Region, RegionCall, Site
from meshtrace.ir import Cause, Collective
from meshtrace.ir.traces import GraphKind


class Event:
    __slots__ = ()


@dataclass(slots=True)
class OpRan(Event):
    """An op on local tensors that starts no collective."""

    op: OpOverload
    args: Args
    kwargs: Kwargs
    result: object


@dataclass(slots=True)
class SubclassOp(Event):
    """An op on DTensors or other subclasses, before they lower it to ops on local tensors."""

    op: OpOverload | HigherOrderOperator
    tensors: list[torch.Tensor]


@dataclass(slots=True)
class SubclassOpRan(Event):
    """The same op with its result. It is sent only after ``Stream.ask_for_subclass_results``."""

    tensors: list[torch.Tensor]
    result: object


@dataclass(slots=True)
class TensorsConsumed(Event):
    """Tensors go into a graph or a higher-order op, whose own ops may never be seen."""

    tensors: list[torch.Tensor]


@dataclass(slots=True)
class Redistribution(Event):
    """DTensor starts to change a placement. It is also sent while building and compiling."""

    local: torch.Tensor
    before: DTensorSpec
    after: DTensorSpec


@dataclass(frozen=True, slots=True)
class RunningNode:
    """A node of a compiled graph that may communicate, while it runs."""

    node: fx.Node
    #: The whole graph, if it is one of AOT's. ``node`` may be a copy of the node of its name.
    aot_graph: fx.Graph | None
    site: Site
    #: What the graph tells of a node that is itself a collective.
    cause: Cause | None
    #: For a bucket, the same of each collective that went into it.
    members: Sequence[tuple[MemberNode, Site, Cause | None]] = ()


@dataclass(slots=True)
class CallStarted(Event):
    """A communication op is about to run. It may never return."""

    op: OpOverload
    #: The op's arguments, by the names in its schema.
    arguments: Mapping[str, object]
    group: dist.ProcessGroup
    #: One, or several for a batch of sends and receives.
    collectives: Sequence[Collective]
    #: Their places in the rank's schedule.
    indices: range
    site: Site
    #: The graph node that this op is, if it is one.
    node: RunningNode | None
    redistribution: Redistribution | None
    #: Whether dispatch modes were off, so that the ops around it are not seen either.
    is_hidden: bool


@dataclass(slots=True)
class CallReturned(Event):
    """The op has returned, which for an asynchronous one does not mean that it is done."""

    call: CallStarted
    result: Any


@dataclass(slots=True)
class Waited(Event):
    """The rank starts to wait for the asynchronous collective at this place in its schedule."""

    index: int
    #: For a wait that is known only in hindsight: how many calls had started by then.
    started: int | None = None


@dataclass(slots=True)
class CallsTakenBack(Event):
    """The calls from this place on were only captured in a CUDA graph, and leave the schedule."""

    first: int


class CaptureStarted(Event):
    """A CUDA graph is captured from now until ``CallsTakenBack``."""


@dataclass(slots=True)
class CaptureReplayed(Event):
    """A CUDA graph runs, and its calls are about to join the schedule."""

    #: The event with which its capture began.
    capture: CaptureStarted
    #: How much later its calls stand in the schedule than they did while it was captured.
    shift: int


class StepStarted(Event):
    """A program's step starts, or a job's script."""


@dataclass(slots=True)
class StepDeclared(Event):
    """A script has built the one step that it is about to run, so no step has to be detected."""

    step: Step
    #: False for a step that is exported for inference.
    trains: bool
    #: Whether the script adds a backward to the step's own code.
    has_backward: bool


@dataclass(slots=True)
class StepReturned(Event):
    """The declared step has run, with its backward."""

    outputs: object


@dataclass(slots=True)
class JobStepStarted(Event):
    """The next step of a training loop is detected to start."""

    number: int


@dataclass(slots=True)
class TrainingStarted(Event):
    """A step's first forward that records gradients starts."""

    #: The tensors that the model is given.
    batch: Sequence[torch.Tensor]
    #: How many forwards without gradients have run since the last update.
    forwards_before: int
    #: Whether the model is called by a compiled function, or is a part of one.
    is_in_compiled_code: bool


@dataclass(slots=True)
class Updated(Event):
    """A step's first optimizer has run, or its update by hand has begun."""

    step: int


@dataclass(slots=True)
class ForwardRecorded(Event):
    """A forward has given these results, and may be replayed from now on."""

    forward: object
    step: int
    tensors: Sequence[torch.Tensor]


@dataclass(slots=True)
class Replayed(Event):
    """A forward was not run again, and these stand for its results."""

    forward: object
    tensors: Sequence[torch.Tensor]
    #: Gives the arguments and the weights that they would have been computed from.
    sources: Callable[[], Sequence[torch.Tensor]]


@dataclass(slots=True)
class LoopCut(Event):
    """One of the script's loops is being ended early, or is jumping to its last round."""

    #: The step after which that was decided.
    step: int
    #: The id of its iterator, or that of its frame for a ``while`` loop.
    number: int
    line: int
    #: How many of its last rounds it still runs, or else how many steps.
    last_rounds: int
    last_steps: int
    #: An observer may tell it how many rounds the real job has left, as when a test ends it early.
    end_after: Callable[[int], None]


@dataclass(slots=True)
class CountsRaised(Event):
    """So many skipped steps have been added to the script's own counts."""

    steps: int


@dataclass(slots=True)
class StepsSkipped(Event):
    """What the steps that a cut leaves out may do, and no step before them has done."""

    #: The functions whose source was read, and the files and lines in them that have not run.
    functions: set[CodeType]
    lines: set[tuple[str, int]]
    #: Those without the lines that only other ranks run.
    own_lines: set[tuple[str, int]]
    #: Whether those lines write files, and how the paths of their new folders start, if known.
    writes: bool
    folders: set[str | None]

    def __or__(self, other: "StepsSkipped") -> "StepsSkipped":
        return StepsSkipped(
            self.functions | other.functions,
            self.lines | other.lines,
            self.own_lines | other.own_lines,
            self.writes or other.writes,
            self.folders | other.folders,
        )


class MemoryJumped(Event):
    """The script holds much more memory than in any step that has run in full."""


class MomentsChanged(Event):
    """The script has given new values to the moments of the optimizer that is about to step."""


class ForwardStarted(Event):
    """A model is called between two steps: to evaluate, or as the start of the next step."""


class EvaluationRepeats(Event):
    """So many forwards without gradients have run in a row that more need not run in full."""


@dataclass(slots=True)
class BackwardRecorded(Event):
    """A backward has written the gradients of these weights, and may be replayed from now on."""

    backward: object
    step: int
    weights: Sequence[torch.Tensor]
    #: The gradients that its replays will lend.
    to_lend: Sequence[torch.Tensor]


@dataclass(slots=True)
class BackwardReplayed(Event):
    """A backward was not run again."""

    backward: object
    #: The weights that had no gradient, and have been lent one that is kept for the next replay.
    lent: Sequence[torch.Tensor]


@dataclass(slots=True)
class TensorSaved(Event):
    """A blank tensor is about to be written, as to a checkpoint."""

    tensor: torch.Tensor
    #: False if it is only pickled for a peer.
    is_for_a_file: bool
    #: An observer may set a number that the tensor is to carry, wherever it is loaded.
    tag: int | None = None


@dataclass(slots=True)
class TensorLoaded(Event):
    """A tensor that was saved with a tag has been unpickled."""

    tensor: torch.Tensor
    tag: int


class PassStarted(Event):
    """A job that has not yet made an update calls its model."""


@dataclass(slots=True)
class UpdateIsDue(Event):
    """A job without an Optimizer has come out of a backward, which gave these their gradients."""

    weights: Sequence[torch.Tensor]


@dataclass(slots=True)
class UpdatedByHand(Event):
    """A job without an Optimizer has begun to write its weights, or has dropped their gradients."""

    weights: Sequence[torch.Tensor]


@dataclass(slots=True)
class HigherOrderRan(Event):
    op: HigherOrderOperator
    tensors: list[torch.Tensor]
    result: object


@dataclass(slots=True)
class GraphEntered(Event):
    """One of AOT's graphs is about to run, or what was left of it to run."""

    graph: fx.Graph
    inputs: Sequence[object]
    site_of: Callable[[fx.Node], Site]
    is_from_inductor: bool


@dataclass(slots=True)
class GraphLeft(Event):
    """It has returned, and has let go of its inputs. It has no outputs if it raised."""

    outputs: Sequence[object] | None


@dataclass(slots=True)
class NodeRan(Event):
    """A node of a graph that was cut down to its communication has its value."""

    #: As it is in the whole graph.
    node: fx.Node
    value: object
    #: Whether the value is an empty tensor, in place of what the node would compute.
    was_skipped: bool
    #: One for each run of a graph, for the observer's own use.
    notes: dict[object, Any]


@dataclass(slots=True)
class ValueRead(Event):
    """Python looks at a tensor's value: by ``item()``, ``bool()`` and the like."""

    tensor: torch.Tensor


@dataclass(slots=True)
class ModuleEntered(Event):
    """A call of a module runs its first op. Modules that Dynamo inlined are not seen."""

    module: nn.Module
    name: str


@dataclass(slots=True)
class GraphCompiled(Event):
    """A region has one more graph. It is also sent while building."""

    region: Region
    kind: GraphKind
    module: fx.GraphModule


@dataclass(slots=True)
class RegionEntered(Event):
    call: RegionCall
    inputs: Sequence[object]


@dataclass(slots=True)
class GraphBroke(Event):
    reason: str
    stack: Sequence[FrameSummary]
    #: The path from the compiled frame to the module that broke it, such as ``L['self'].mlp``.
    module_path: str | None


@dataclass(slots=True)
class Recompiled(Event):
    code: CodeType
    #: The guards that failed, in Dynamo's words.
    reasons: Sequence[str]
