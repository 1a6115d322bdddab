"""Watches either run of a resume: the one that saves, and the one that is started on its files."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from meshtrace._torch import frames, wrappers
from meshtrace._torch.dispatch import (
    disable_dynamo,
    fake_mode_is_on,
    hidden_from_modes,
    local_part,
)
from meshtrace._torch.modes import operands
from meshtrace._torch.patching import together
from meshtrace._torch.storages import TAG_SIZE, has_data
from meshtrace.capture import events
from meshtrace.capture.provenance.contents import digest_of_values
from meshtrace.capture.provenance.observer import Flows
from meshtrace.capture.provenance.weights import shard_of
from meshtrace.capture.stream import Stream
from meshtrace.ir.lineage import LEARNT, UNCERTAIN, Form, Nodes, needed_for
from meshtrace.loop_checks.replicas.fingerprints import fingerprints
from meshtrace.loop_checks.resume import starts
from meshtrace.loop_checks.resume.draws import Draws
from meshtrace.loop_checks.resume.epochs import Hold, is_mid_epoch
from meshtrace.loop_checks.resume.facts import Label, ResumeFacts, Saved, Stems, StepFacts
from meshtrace.loop_checks.resume.fetches import AllFetches
from meshtrace.loop_checks.resume.numbers import Reads, recipes
from meshtrace.loop_checks.resume.onwards import Onwards
from meshtrace.loop_checks.resume.schedulers import Copies, Schedulers, forecasts
from meshtrace.loop_checks.resume.stamps import Stamps
from meshtrace.loop_checks.resume.states import Slot, States
from meshtrace.loop_checks.resume.streams import streams_with_a_place
from meshtrace.loop_checks.resume.wipes import as_overwrites
from meshtrace.machine.stand_ins import AmongSimulatedPeers
from meshtrace.machine.tensors.marks import stands_for_weights
from meshtrace.tracing.rank import Rank, RankObserver

#: A tag holds the run, the rank and a count.
_RANK_BITS, _COUNT_BITS = 15, 20
#: Ranks' states are compared as they are after this step.
_EARLY = 2
T = TypeVar("T")


class AllFlows(Flows):
    goes_on = True

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.before_op: Callable[[events.OpRan], None] = lambda event: None
        self.has_started = False

    def on_op(self, event: events.OpRan) -> None:
        self.before_op(event)
        for each in [event] if self.has_started else as_overwrites(event):
            super().on_op(each)

    def on_replay(self, event: events.Replayed) -> None:
        contents = self.contents
        if new := [each for each in map(local_part, event.tensors) if not contents.is_known(each)]:
            sources = [contents.value(local_part(each)) for each in event.sources()]
            node = contents.add(Form.COMPUTED, 0, sources, traits=LEARNT)
            for tensor in new:
                contents.put(tensor, node)


class Checkpoints(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank, *, is_restart: bool) -> None:
        super().__init__(rank)
        self._flows, self._is_restart = rank.capture.observer(AllFlows), is_restart
        self._flows.before_op = self._see_op
        self._states, self._stamps = States(self.stream.sites), Stamps(self._flows)
        self._steps: dict[int, StepFacts] = {}
        self._schedulers = Schedulers(rank.steps, is_restart=is_restart)
        self._copied_schedulers: dict[int, Copies] = {}
        self._saved: dict[int, Saved] = {}
        self._loaded: dict[int, str | None] = {}
        self._reads = Reads(self._stamps, lambda: self._flows.has_started)
        self._recipes, self._set_up = dict[Slot, int](), frozenset[int]()
        self._at_start: dict[Slot, Stems] = {}
        self._first_values: dict[Slot, float] = {}
        self._sent: dict[int, Stems] = {}
        self._shards: dict[Label, tuple[int, ...]] = {}
        self._early: tuple[Nodes, dict[Label, int]] = ({}, {})
        self._fetches = rank.capture.observer(AllFetches)
        self._draws = Draws(rank.steps, self._fetches)
        self._onwards = Onwards(rank, self._fetches, is_restart=is_restart)
        self._report: ResumeFacts | None = None
        self._transfers = 0
        self._lines: list[str | None] = [None, None]
        self._save_steps: set[int] = set()
        self._copies: dict[int, frozenset[tuple[Label, Label]]] = {}
        self._dropped: dict[int, frozenset[Label]] = {}
        self._since: dict[Label, int] = {}
        self._flat: set[Label] = set()
        self._is_due = self._was_held = self._are_counts_raised = False

    def installed(self) -> AbstractContextManager[object]:
        after = disable_dynamo(lambda optimizer, *_: self._after_update(optimizer))
        return together(
            register_optimizer_step_post_hook(after),
            self._draws.watching(),
            self._schedulers.watching(),
        )

    @contextmanager
    def around_steps(self) -> Iterator[None]:
        if isinstance(peers := self.rank.stand_ins, AmongSimulatedPeers):
            peers.values.reader = self._reads
        yield

    def _see_op(self, event: events.OpRan) -> None:
        self._draws.see_op(event)
        if self._is_restart and not (self._steps or event.op.is_view or fake_mode_is_on()):
            for tensor in operands(event.args, event.kwargs):
                self._look_for_a_tag(tensor)

    def _look_for_a_tag(self, tensor: torch.Tensor) -> None:
        if (tag := self._stamps.find_tag(tensor)) is not None:
            self._loaded.setdefault(tag, frames.own_line())

    def on_load(self, event: events.TensorLoaded) -> None:
        self._loaded.setdefault(event.tag, frames.own_line())
        self._stamps.put_tag(event.tensor, event.tag)

    def on_save(self, event: events.TensorSaved) -> None:
        process = self._is_restart << _RANK_BITS | self.rank.number % (1 << _RANK_BITS)
        event.tag = process << _COUNT_BITS | len(self._saved) % (1 << _COUNT_BITS)
        stems, step = self._stamps.of(event.tensor), self.rank.steps.done
        is_tiny = event.tensor.nbytes < TAG_SIZE
        line = frames.own_line() or frames.own_line_of_main_thread()
        self._saved[event.tag] = Saved(stems, line, step, event.is_for_a_file, is_tiny)
        if event.is_for_a_file and step and not self._onwards.cut_at:
            # Weights alone may be only an export, so the next save is waited for.
            self._save_steps.add(step)
            self._schedulers.see_save()
            self._is_due |= (
                len(self._save_steps) > 1
                or any(label.key for label, _ in stems.states)
                or not any(label.key for label in self._stamps.newest)
            )

    def on_training(self, event: events.TrainingStarted) -> None:
        if not self._steps:
            self._see_start()
        self._see_what_goes_on(has_ended=False)
        states = starts.generators()
        batch = [local_part(each) for each in event.batch if not each.requires_grad]
        fetched = self._fetches.before_step
        if self.rank.has_made_up_order:
            batch, fetched = [], {}
        true = [each for each in batch if has_data(each) and not self.stream.is_made_up(each)]
        self._steps[self.rank.steps.current] = StepFacts(
            batch=list(map(self._digest, batch)),
            rows=starts.rows_of(true[0]) if true else frozenset(),
            fetched=fetched,
            loops=self._onwards.rounds(),
            has_own_loops=starts.has_own_loops(),
            has_drawn=self._draws.has_drawn(states),
            has_own_draws=self._draws.by_its_own,
            generators=states,
            counters=starts.counters(),
            values=self._labelled(self._values()),
        )
        if self._is_compared():
            self._copied_schedulers[self.rank.steps.current] = self._schedulers.copies()
        if self._is_due and not self._was_held and self.rank.last_step is not None:
            self._was_held = True
            self.rank.hold(Hold(self.rank.steps.done, is_mid_epoch(list(self._steps.values()))))
        self._onwards.see_start(self._steps)

    def on_raised(self, event: events.CountsRaised) -> None:
        self._are_counts_raised = True

    def on_evaluation(self, event: events.EvaluationRepeats) -> None:
        self._onwards.see_long_evaluation()

    def _see_what_goes_on(self, *, has_ended: bool) -> None:
        """After a save, note which state was dropped, or overwritten as a target network is."""
        if (step := self.rank.steps.done) in self._save_steps - self._copies.keys():
            held = {
                label: {each for each, _ in self._stamps.of(value).states}
                for label, value in self._labelled(dict(self._states.slots())).items()
                if isinstance(value, torch.Tensor) and label in self._stamps.newest
            }
            gone = (label for label in self._stamps.newest if not held.get(label))
            self._dropped[step] = frozenset(() if has_ended else gone)
            self._copies[step] = frozenset(
                (label, other) for label, own in held.items() if label not in own for other in own
            )

    def _is_compared(self) -> bool:
        """Return whether the step that starts is the third after a save, or after the restart.

        A loop that is cut short may take only one more.
        """
        since = self.rank.steps.done - (0 if self.rank.exit else 2)
        return since in ({0} if self._is_restart else self._save_steps)

    def _see_start(self) -> None:
        self._lines[0] = frames.own_line()
        self._states.find()
        self._first_values = self._values()
        tensors = {slot: e for slot, e in self._states.slots() if isinstance(e, torch.Tensor)}
        self._recipes, self._set_up = recipes(tensors, self._flows.contents)
        self._flows.has_started = True
        for slot, tensor in tensors.items() if self._is_restart else ():
            self._look_for_a_tag(local_part(tensor))
            is_empty = not local_part(tensor).numel()  # As some shards of a small weight are.
            self._at_start[slot] = Stems(is_unknown=True) if is_empty else self._stamps.of(tensor)
        self._sent = self._stamps.sent() if self._is_restart else {}

    def _digest(self, tensor: torch.Tensor) -> int | None:
        """A blank batch is known by how it was made, as long as no weight has gone into it."""
        if has_data(tensor):
            return None if self.stream.is_made_up(tensor) else digest_of_values(tensor)
        contents = self._flows.contents
        node = contents.value(tensor)
        if contents.nodes[node].traits & (UNCERTAIN | LEARNT):
            return None
        return fingerprints(needed_for([node], contents.nodes), None)[node]

    def _values(self) -> dict[Slot, float]:
        """Return the state that has true values: a number as it is, and a tensor as a hash."""
        values: dict[Slot, float] = {}
        for slot, value in self._states.slots():
            if isinstance(value, int | float):
                values[slot] = value
            elif slot[1] and isinstance(value, torch.Tensor) and has_data(own := local_part(value)):
                if self.stream.is_made_up(own):
                    continue
                is_a_count = own.numel() == 1 and not own.is_complex()
                values[slot] = _number(own) if is_a_count else digest_of_values(own) or 0
        return values

    def _labelled(self, by_slot: dict[Slot, T]) -> dict[Label, T]:
        label_of = self._states.label_of
        return {label: each for slot, each in by_slot.items() if (label := label_of(slot))}

    def on_hand_update(self, event: events.UpdatedByHand) -> None:
        self._after_update(None)

    def _after_update(self, optimizer: Optimizer | None) -> None:
        steps = self.rank.steps
        step = steps.done + steps.is_training
        if step not in self._steps:
            return
        self._draws.see_update()
        if self._onwards.cut_at:
            return
        self._lines[1] = self._lines[1] or frames.own_line()
        self._states.name(optimizer)
        rates = (group.get("lr") for group in (optimizer.param_groups if optimizer else ()))
        self._steps[step].rates += (_number(each) for each in rates if each is not None)
        blank = {}
        for label, value in self._labelled(dict(self._states.slots())).items():
            own = local_part(value) if isinstance(value, torch.Tensor) else None
            if (
                own is not None
                and stands_for_weights(own)
                and own.numel()
                and own.untyped_storage().nbytes()
            ):
                blank[label] = own
                if label not in self._shards:
                    self._since[label] = step
                    is_a_part = own.nbytes < own.untyped_storage().nbytes() and own is value
                    if is_a_part or wrappers.is_flattened(value):
                        self._flat.add(label)
                    self._shards[label] = shard_of(value)[0]  # type: ignore[arg-type]
        self._stamps.stamp(blank, step)
        if step <= _EARLY and not self._is_restart:
            newest = dict(self._stamps.newest)
            self._early = (needed_for(newest.values(), self._flows.contents.nodes), newest)
            self._transfers = hash(tuple(self._flows.deliveries.transfers))

    def report(self) -> ResumeFacts:
        """Of a restart's later steps, only their place in the data counts."""
        if not (self._is_restart and self._report):
            self._report = self._facts()
        saved = self._onwards.saved
        onwards = {n: each for n, each in self._steps.items() if saved is not None and n > saved}
        was_too_slow = self._onwards.was_too_slow
        return dataclasses.replace(self._report, onwards=onwards, was_too_slow=was_too_slow)

    def _facts(self) -> ResumeFacts:
        self._see_what_goes_on(has_ended=True)
        while self._copied_schedulers:  # A forecast uses them up, and a rank may report twice.
            step, copies = self._copied_schedulers.popitem()
            self._steps[step].forecasts = forecasts(copies)
        if 1 in self._steps:
            self._steps[1].values = self._labelled(self._first_values)
        return ResumeFacts(
            steps={n: each for n, each in self._steps.items() if n <= (self._onwards.cut_at or n)},
            onwards={},
            are_counts_raised=self._are_counts_raised,
            left_after=self.rank.exit.step if self.rank.exit else None,
            saved=dict(self._saved),
            loaded=dict(self._loaded),
            read=frozenset(self._reads.tags),
            numbers=frozenset(self._reads.states),
            recipes=self._labelled(self._recipes),
            set_up=self._set_up,
            model_line=self._lines[0],
            update_line=self._lines[1],
            changing={label: self._shards[label] for label in self._stamps.changing},
            nodes=self._early[0],
            early=self._early[1],
            broadcast=self._states.broadcast_buffers(),
            at_start=self._labelled(self._at_start),
            sent=self._sent,
            copies=self._copies,
            dropped=self._dropped,
            since=dict(self._since),
            flat=frozenset(self._flat),
            loader_draws=self._draws.by_a_loader,
            streams=streams_with_a_place(self._fetches) if self._is_restart else frozenset(),
            transfers=self._transfers,
            optimized=frozenset(self._states.optimized),
        )


def _number(value: torch.Tensor | float) -> float:
    if not isinstance(value, torch.Tensor):
        return float(value)
    with hidden_from_modes():
        return float(value.item()) if has_data(value) else 0.0
