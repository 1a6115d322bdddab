"""Traces the state of a restarted job back, through calls and files, to the job that saved."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from meshtrace.loop_checks.resume.facts import Label, ResumeFacts, Saved, Stems

Facts = Mapping[int, ResumeFacts]


class Origin(NamedTuple):
    """A state of the first run, as one rank had it after one step."""

    rank: int
    label: Label
    step: int


@dataclass
class Origins:
    states: set[Origin] = field(default_factory=set)
    #: The tags of the first run's files on the way.
    tags: set[int] = field(default_factory=set)
    #: The ranks of the first run whose shares were gathered into it.
    gathered: set[int] = field(default_factory=set)
    #: Whether a part has come from a rank of which nothing is known.
    is_unknown: bool = False

    def add(self, other: "Origins") -> None:
        self.states |= other.states
        self.tags |= other.tags
        self.gathered |= other.gathered
        self.is_unknown |= other.is_unknown


class Resolver:
    def __init__(self, first: Facts, restart: Facts) -> None:
        self._restart = restart
        self.saved: dict[int, tuple[int, Saved]] = {
            tag: (rank, saved) for rank, own in first.items() for tag, saved in own.saved.items()
        }
        self._passed_on = {tag: s for own in restart.values() for tag, s in own.saved.items()}
        self._of_calls: dict[int, Origins] = {}

    def of_saved(self, tag: int) -> Origins:
        rank, saved = self.saved[tag]
        stems = saved.stems
        found = Origins(
            {Origin(rank, *state) for state in stems.states},
            {tag} if saved.is_for_a_file else set(),
            set(stems.gathered),
            stems.is_unknown or bool(stems.calls and not stems.states),
        )
        for inner in stems.tags & self.saved.keys():
            found.add(self.of_saved(inner))
        return found

    def of(self, stems: Stems) -> Origins:
        """Return the origins of a tensor of the restarted job."""
        found = Origins(is_unknown=stems.is_unknown)
        for tag in stems.tags:
            if tag in self.saved:
                found.add(self.of_saved(tag))
            elif tag in self._passed_on:
                found.add(self.of(self._passed_on[tag].stems))
        for call in stems.calls:
            found.add(self._of_call(call))
        return found

    def _of_call(self, call: int) -> Origins:
        if call not in self._of_calls:
            sent = [own.sent[call] for own in self._restart.values() if call in own.sent]
            self._of_calls[call] = found = Origins(is_unknown=not sent)
            for stems in sent:
                found.add(self.of(stems))
        return self._of_calls[call]
