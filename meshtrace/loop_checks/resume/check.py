"""Holds a restarted job's state against that of the run that went on."""

from collections.abc import Hashable
from functools import cache

from meshtrace.ir.traces import Checkpoint
from meshtrace.loop_checks.replicas.fingerprints import LineagePair
from meshtrace.loop_checks.resume.facts import Label, ResumeFacts, Stems
from meshtrace.loop_checks.resume.next_steps import NextSteps
from meshtrace.loop_checks.resume.origins import Facts, Origins, Resolver
from meshtrace.loop_checks.resume.problems import Found, WrongResume

_LOST_OPTIMIZER = {("not saved", True), ("not loaded", True), ("a share", True)}


def has_loaded(restart: Facts) -> bool:
    """Return whether a restart has read a tensor that it has not pickled itself."""
    own = {tag for facts in restart.values() for tag in facts.saved}
    return any(facts.loaded.keys() - own for facts in restart.values())


class Comparison:
    def __init__(
        self, first: Facts, restart: Facts, *, is_same_world: bool, is_whole: bool
    ) -> None:
        """Unless the first run ``is_whole``, the files lack the shares of its untraced ranks."""
        self._first, self._restart = first, restart
        self._is_same_world, self._is_whole = is_same_world, is_whole
        self._resolver = resolver = Resolver(first, restart)
        self._origins = {
            rank: {label: resolver.of(stems) for label, stems in own.at_start.items()}
            for rank, own in restart.items()
        }
        self._lines = {tag: line for own in restart.values() for tag, line in own.loaded.items()}
        self._read = {tag for own in restart.values() for tag in own.read}
        read = [tag for tag in self._lines if tag in resolver.saved]
        used = [each for own in self._origins.values() for each in own.values()]
        steps = [state.step for origins in used for state in origins.states]
        step = max(steps or [resolver.saved[tag][1].step for tag in read], default=0)
        tag = min({tag for each in used for tag in each.tags} or read, default=None)
        saved_at = None if tag is None else resolver.saved[tag][1].source
        self.checkpoint = Checkpoint(step, saved_at, self._lines.get(tag))  # type: ignore[arg-type]
        self._in_files = self._tags_by_label()
        self._copies = {pair for own in first.values() for pair in own.copies.get(step, ())}
        self._dropped = {each for own in first.values() for each in own.dropped.get(step, ())}
        self._flat = {each for own in first.values() for each in own.flat}
        self._next_steps = NextSteps(first, restart, step, is_same_world=is_same_world)
        self._found: dict[Hashable, WrongResume] = {}
        self._pair = cache(lambda a, b: LineagePair(first[a].nodes, b, first[b].nodes, a))

    def _tags_by_label(self) -> dict[Label, list[int]]:
        tags: dict[Label, list[int]] = {}
        for tag, (_, saved) in self._resolver.saved.items():
            if saved.is_for_a_file and saved.step == self.checkpoint.step:
                for state in self._resolver.of_saved(tag).states:
                    tags.setdefault(state.label, []).append(tag)
        return tags

    def problems(self) -> list[WrongResume]:
        for rank, own in self._restart.items():
            counterpart = self._first.get(rank) if self._is_same_world else None
            first = counterpart or next(iter(self._first.values()))
            savers = [counterpart] if counterpart else self._first.values()
            changing = {e: saver.since[e] for saver in savers for e in saver.changing}
            for label, since in changing.items():
                is_due = since <= self.checkpoint.step and label not in self._dropped
                if is_due and (fault := self._fault_of(rank, label)):
                    self._note(rank, fault, label)
            for label in _replaced(first, own):
                self._note(rank, ("replaced",), label)
            if counterpart is not None or not self._is_same_world:
                for state, fault in self._next_steps.faults(own, counterpart):
                    # The counts of an optimizer whose state is lost add nothing.
                    if not (state and state.key and self._found.keys() & _LOST_OPTIMIZER):
                        self._note(rank, fault, state)
        return list(self._found.values())

    def obstacle(self) -> str | None:
        """Return why the epoch after that of the save is not compared, if it should have been."""
        ranks = (e for e in self._restart if e in self._first or not self._is_same_world)
        found = (
            self._next_steps.next_epoch(
                self._restart[rank], self._first[rank] if self._is_same_world else None
            ).obstacle()
            for rank in ranks
        )
        return next(filter(None, found), None)

    def _note(self, rank: int, fault: Found, label: Label | None = None) -> None:
        checkpoint, tags = self.checkpoint, self._in_files.get(label, ()) if label else ()
        if tags and fault[0] != "other state":
            # An average stems from its weight too, but is not where that was saved.
            tag = min(
                tags, key=lambda e: (len(self._resolver.of_saved(e).states), e not in self._lines)
            )
            saved_at = self._resolver.saved[tag][1].source
            loaded_at = self._lines.get(tag) or checkpoint.loaded_at
            checkpoint = Checkpoint(checkpoint.step, saved_at, loaded_at)
        was_skipped = self._lines.keys().isdisjoint(tags)
        new = WrongResume(
            fault[0], checkpoint, fault[1:], len(self._restart), was_skipped=was_skipped
        )
        problem = self._found.setdefault((fault[0], label and bool(label.key)), new)
        problem.ranks.add(rank)
        problem.labels.update({label: None} if label else {})

    def _fault_of(self, rank: int, label: Label) -> Found | None:
        own, origins = self._restart[rank], self._origins[rank].get(label)
        if origins is None and not (label.key and label._replace(key="") in own.optimized):
            return None
        if origins is None and (label in own.steps[1].values or self._is_a_peers(rank, label)):
            return None
        if origins is not None and origins.is_unknown:
            return None
        if origins is None or not origins.states:
            return self._why_not_loaded(rank, label)
        fitting = [
            each
            for each in origins.states
            if _may_fill(each.label, label) or (label, each.label) in self._copies
        ]
        if not fitting:
            # A gathered flat buffer is known by the saving rank's share, with other weights in it.
            if origins.gathered and label._replace(key="") in self._flat:
                return None
            # A rank that only receives a flat buffer cannot tell its parts apart. The sender can.
            if own.at_start[label].calls:
                return self._why_not_loaded(rank, label)
            return "other state", str(min(origins.states).label).removeprefix("the ")
        if (step := max(each.step for each in fitting)) < self.checkpoint.step:
            return "stale", step
        return self._from_one_rank(rank, label, origins)

    def _is_a_peers(self, rank: int, label: Label) -> bool:
        """Return whether a rank does not make a state that it lacks, as when ZeRO has moved it."""
        own = self._restart[rank]
        return not self._is_same_world and len(own.steps) > 1 and label not in own.since

    def _why_not_loaded(self, rank: int, label: Label) -> Found | None:
        tags = self._in_files.get(label, ())
        is_untagged = any(self._resolver.saved[e][1].is_tiny for e in tags - self._lines.keys())
        is_a_number = any(label in own.numbers for own in self._first.values()) and all(
            len(self._resolver.of_saved(tag).states) > 1 for tag in tags
        )
        may_be_loaded = is_untagged or is_a_number or not self._read.isdisjoint(tags)
        if may_be_loaded and not self._is_as_new(rank, label):
            return None
        if is_a_number:
            return ("as new",)
        elsewhere = (own[label].states for own in self._origins.values() if label in own)
        if not (self._is_whole or self._is_same_world) and any(elsewhere):
            return None
        is_saved = tags or (not label.key and any(_may_fill(e, label) for e in self._in_files))
        if is_saved:
            return ("not loaded",)
        # The rank has loaded the optimizer of a peer, which keeps no state for this weight.
        savers = {
            self._resolver.saved[tags[0]][0]
            for e, tags in self._in_files.items()
            if _is_like(e, label)
        }
        is_sharded = label.key and any(label not in self._first[each].changing for each in savers)
        return ("a share", min(savers)) if is_sharded and rank not in savers else ("not saved",)

    def _is_as_new(self, rank: int, label: Label) -> bool:
        """Return whether a restart lacks a state, or has made it as the first run made a value."""

        def is_known(recipe: int | None) -> bool:
            first = self._first.values()
            return recipe is None or any(
                recipe in e.set_up or recipe == e.recipes.get(label) for e in first
            )

        is_received = self._restart[rank].at_start.get(label, Stems()).calls
        makers = self._restart.values() if is_received else [self._restart[rank]]
        return all(is_known(own.recipes.get(label)) for own in makers)

    def _from_one_rank(self, rank: int, label: Label, origins: Origins) -> Found | None:
        savers = {each.rank for each in origins.states if each.label == label}
        own = self._first.get(rank) if self._is_same_world else None
        if not (own and savers) or rank in savers | origins.gathered or label in own.broadcast:
            return None
        sources = savers | (origins.gathered & self._first.keys())
        if all(self._differ(rank, other, label) for other in sources):
            return "one rank", min(savers)
        return None

    def _differ(self, rank: int, other: int, label: Label) -> bool:
        ours, theirs = self._first[rank], self._first[other]
        if label not in ours.early or label not in theirs.early:
            return False
        if ours.changing.get(label) != theirs.changing.get(label):
            return True
        pair, nodes = self._pair(rank, other), (ours.early[label], theirs.early[label])
        # What a stage receives is unknown, but two stages' weights stay equal only by a collective.
        is_of_two_stages = ours.transfers != theirs.transfers and not pair.look_alike(*nodes)
        return is_of_two_stages or bool(pair.difference(*nodes))


def _is_like(saved: Label, label: Label) -> bool:
    return (saved.kind, saved.key) == (label.kind, label.key)


def _may_fill(saved: Label, label: Label) -> bool:
    """A weight and the optimizer's own copy of it stand for each other."""
    is_a_copy = "master" in (saved.kind, label.kind) and saved.kind != label.kind
    return saved == label or (is_a_copy and saved.key == label.key and label.kind != "buffer")


def _replaced(first: ResumeFacts, restart: ResumeFacts) -> list[Label]:
    """Return the weights in whose place the restart's optimizer holds tensors of no module.

    If a variable was given the loaded tensor, its old one has no name and no loaded values.
    """
    strays = [each for each in restart.optimized - first.optimized if each.kind == "master"]
    lost = first.optimized - restart.optimized
    in_modules = [each for each in restart.at_start if each in lost and each.kind == "weight"]
    loose = sorted(each for each in lost if each.kind == "master" and each.has_a_name)
    unloaded = (e for e in strays if not restart.at_start.get(e, Stems()).tags)
    is_rebound = len(loose) == sum(not each.has_a_name for each in unloaded)
    return [*in_modules, *(loose if is_rebound else ())] if strays else []
