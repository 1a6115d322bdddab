"""What a rank reports of its state, its saves and its steps. This loads no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from meshtrace.ir.lineage import Nodes
from meshtrace.loop_checks.data.batches import Fetched

#: A weight that no variable leads to is called this, with a number.
UNNAMED = "its own weight"


class Label(NamedTuple):
    """One piece of a job's state."""

    #: A ``master`` is a weight that only an optimizer holds. A ``shadow`` is in a list or a dict.
    kind: Literal["weight", "master", "buffer", "shadow"]
    name: str
    #: For the optimizer's state of that weight: its key.
    key: str = ""

    @property
    def has_a_name(self) -> bool:
        return not self.name.startswith(UNNAMED)

    def __str__(self) -> str:
        return f"the optimizer's {self.key} of {self.name}" if self.key else self.name


@dataclass
class Stems:
    """What a tensor's values come from, as far as a checkpoint is concerned."""

    #: This rank's state, as it was after some step.
    states: set[tuple[Label, int]] = field(default_factory=set)
    tags: set[int] = field(default_factory=set)
    #: The calls in which this rank has only received.
    calls: set[int] = field(default_factory=set)
    #: The ranks whose shares a collective has put into it.
    gathered: set[int] = field(default_factory=set)
    #: Whether it was received from a rank, and nothing is known of it.
    is_unknown: bool = False


class Saved(NamedTuple):
    stems: Stems
    source: str | None
    step: int
    is_for_a_file: bool
    #: Whether some formats have no room in it for a tag.
    is_tiny: bool


#: The shapes of its optimizer's weights, by which a scheduler is known in both runs.
SchedulerKey = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Forecast:
    """A scheduler's class, how often it has stepped, and the rates that it will give."""

    name: str
    position: int
    #: None for a ``ReduceLROnPlateau``, whose position is that at the save.
    rates: tuple[float, ...] | None


class Round(NamedTuple):
    """Where a running loop is."""

    #: A ``for`` loop gets a new one each time that it begins, and a ``while`` loop has 0.
    number: int
    #: How many more rounds it has, if that is known.
    left: int | None


@dataclass
class StepFacts:
    """How a step starts."""

    #: A hash of each tensor of the batch, and one of each row of the first.
    batch: Sequence[int | None]
    rows: frozenset[int]
    fetched: Fetched
    #: The loops that it lies in, the outermost first.
    loops: Sequence[Round]
    #: Whether all of those are the script's own, and none is a trainer's.
    has_own_loops: bool
    #: Whether a default generator was used since the last update, as for the batch.
    has_drawn: bool
    #: The same for any other generator.
    has_own_draws: bool
    #: A hash of each generator's state, by its name.
    generators: Mapping[str, int]
    #: The script's variables that count steps.
    counters: Mapping[str, int]
    #: The state that has true values, such as Adam's step, each as a number.
    values: Mapping[Label, float]
    #: Only in the steps that follow a save or a restart.
    forecasts: Mapping[SchedulerKey, Forecast] = field(default_factory=dict)
    #: The learning rates that its update used.
    rates: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ResumeFacts:
    steps: Mapping[int, StepFacts]
    #: The steps since the save or the restart, as far as the next epoch. They may skip batches.
    onwards: Mapping[int, StepFacts]
    #: Whether it took too long to skip to that epoch.
    was_too_slow: bool = False
    #: The step after which its loop was cut short. Later steps are not those of the real job.
    left_after: int | None = None
    #: Whether the script's own counts were then raised by the skipped steps.
    are_counts_raised: bool = False
    saved: Mapping[int, Saved]
    #: The lines that have loaded each tag.
    loaded: Mapping[int, str | None]
    #: The tags whose values Python has read before the first step, and may have put anywhere.
    read: frozenset[int]
    #: The states from which Python has read numbers, which it may have saved.
    numbers: frozenset[Label]
    #: A hash of how each state was made before the first step, and how any value was.
    recipes: Mapping[Label, int]
    set_up: frozenset[int]
    #: The line that calls the model, and that of the optimizer's step.
    model_line: str | None
    update_line: str | None
    #: The state that has no true values and that training changes, each with its place in a mesh.
    changing: Mapping[Label, tuple[int, ...]]
    #: Where that state comes from after the first steps, to compare it between ranks.
    nodes: Nodes
    early: Mapping[Label, int]
    #: The buffers that DDP makes equal before each forward.
    broadcast: frozenset[Label]
    #: All state before the first step, and what this rank had put into each call by then.
    at_start: Mapping[Label, Stems]
    sent: Mapping[int, Stems]
    #: The weights that an optimizer holds.
    optimized: frozenset[Label]
    #: After a step with a save: each state that the script has made a copy of another, with that.
    copies: Mapping[int, frozenset[tuple[Label, Label]]]
    #: After such a step: the state that the script has thrown away, as with a new optimizer.
    dropped: Mapping[int, frozenset[Label]]
    #: The step whose update first made each state.
    since: Mapping[Label, int]
    #: The weights that are parts of a flat buffer, as under FSDP1 with ``use_orig_params``.
    flat: frozenset[Label]
    #: Whether a DataLoader has used torch's default generator, as for an epoch's order.
    loader_draws: bool
    #: In a restart: the keys of the streams that go through their data in some order.
    streams: frozenset[int]
    #: A hash of its first sends and receives, which tell the stages of a pipeline apart.
    transfers: int

    def is_as_in_the_job(self, step: int) -> bool:
        return self.left_after is None or step <= self.left_after

    @property
    def has_other_batches(self) -> bool:
        """Whether any two steps' batches are known to differ."""
        return len({tuple(each.batch) for each in self.steps.values()}) > 1
