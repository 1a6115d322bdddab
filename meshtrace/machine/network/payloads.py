"""The messages between simulated ranks and the broker. This loads no torch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from meshtrace.machine.files.views import FileChange
from meshtrace.machine.tensors.origins import Origin


class Values(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes


@dataclass(frozen=True, slots=True)
class Payload:
    """What one rank put into one call."""

    kind: str
    #: None if the rank does not know its tensors' values.
    values: Sequence[Values] | None = None
    origin: Origin | None = None
    splits: Sequence[int] = ()
    #: In a rank's last payload: a hash of each place and state in which it drew random numbers.
    draws: frozenset[int] = frozenset()
    #: Whether it is DDP's list of the weights that the rank has used.
    lists_used_weights: bool = False


#: The key of the payload that a rank may post once its script is over. Its kind is an ``Absence``.
LAST_PAYLOAD = "last payload"
#: The number of the answer that lets a paused rank go on. It has a payload for each such rank.
GO_ON = -1


class Post(NamedTuple):
    #: Equal on all ranks for calls that meet.
    key: Hashable
    payload: Payload
    #: What the rank did to files since its last payload.
    changes: Sequence[FileChange]


class Ask(NamedTuple):
    number: int
    key: Hashable
    #: None takes the payload of whichever rank has sent one.
    senders: tuple[int, ...] | None
    #: Whether the rank can do nothing else until it has the answer.
    blocks: bool
    #: False if it only waits to see what the senders did to files.
    needs_payloads: bool
    #: Whether they are objects, for which nothing can be made up.
    is_pickled: bool = False
    #: What the rank posts first. One message costs less than two.
    post: Post | None = None


#: Why a sender has no payload: it was stopped after its last step, it has ended otherwise, all
#: ranks wait for each other, or there is no room to trace it.
Absence = Literal["stopped", "ended", "stuck", "untraced"]


class Answer(NamedTuple):
    number: int
    payloads: Mapping[int, Payload]
    changes: Sequence[FileChange] = ()
    absence: Absence | None = None
    #: While later steps are followed: the one after which every rank is to leave its loop.
    last_step: int | None = None
