"""A rank's end of the line to its peers."""

import itertools
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from meshtrace.machine.files.views import ChangeFeed
from meshtrace.machine.network.payloads import GO_ON, LAST_PAYLOAD, Answer, Ask, Payload, Post


class Changed(NamedTuple):
    payload: Payload
    members: tuple[int, ...]


class Mail(NamedTuple):
    answers: dict[Hashable, Answer]
    sent: dict[Hashable, Payload]
    #: Payloads that a trial is to send, whatever its own tensors hold.
    instead: Mapping[Hashable, Changed]
    #: Whether peers are taken to send whatever other values the trial sends.
    is_echoed: bool = False


class Mailbox:
    """A rank sees what a peer did to files when it gets a payload that the peer sent afterwards.

    So it never finds the checkpoint of a peer that merely ran ahead.
    """

    def __init__(
        self,
        send: Callable[[Post | Ask], None],
        receive: Callable[[], Answer],
        files: ChangeFeed,
    ) -> None:
        self._send, self._receive, self._files = send, receive, files
        self._numbers = itertools.count()
        self._arrived: dict[int, Answer] = {}
        self._news, self._is_reading = threading.Condition(), False
        #: Every answer so far, by its key.
        self.history: dict[Hashable, Answer] = {}
        #: The payloads that the rank has put into calls.
        self.sent: dict[Hashable, Payload] = {}
        #: In a trial: those that it has sent with other values.
        self.changed: dict[Hashable, Changed] = {}
        self._instead: Mapping[Hashable, Changed] = {}
        self._is_cut_off = self._is_echoed = False
        self.last_step: int | None = None
        #: Returns whether the rank can do nothing while the calling thread waits.
        self.holds_up_the_rank = lambda: threading.current_thread() is threading.main_thread()

    def put_in(self, key: Hashable, payload: Payload, members: tuple[int, ...]) -> Payload:
        """Post a rank's part of a call, and give the payload that counts as its own."""
        if not self._is_cut_off:
            self.sent[key] = payload
        elif key in self._instead:
            return self._instead[key].payload
        elif (key in self.sent or self._is_echoed) and self._has_other_values(key, payload):
            self.changed[key] = Changed(payload, members)
        self.post(key, payload)
        return payload

    def _has_other_values(self, key: Hashable, payload: Payload) -> bool:
        return payload.values != (self.sent[key].values if key in self.sent else None)

    def post(self, key: Hashable, payload: Payload) -> None:
        if not self._is_cut_off:
            self._send(Post(key, payload, self._files.take_changes()))

    def collect(
        self,
        key: Hashable,
        senders: tuple[int, ...] | None,
        *,
        needs_payloads: bool = True,
        is_pickled: bool = False,
        posting: tuple[Hashable, Payload] | None = None,
    ) -> Answer:
        """Wait for the payloads of these ranks. One that is not running yet is started."""
        if self._is_echoed and key in self.changed:
            alike = dict.fromkeys(senders or (), self.changed[key].payload)
            answer = Answer(0, alike, last_step=self.last_step)
        elif self._is_cut_off:
            # If the rank never waited for this call, its peers are taken to send as it did.
            alike = dict.fromkeys(senders or (), self.sent[key]) if key in self.sent else {}
            answer = self.history.get(key, Answer(0, alike, absence="untraced"))
        else:
            number, blocks = next(self._numbers), self.holds_up_the_rank()
            post = posting and Post(*posting, self._files.take_changes())
            self._send(Ask(number, key, senders, blocks, needs_payloads, is_pickled, post))
            answer = self.history[key] = self._answer_to(number)
        self._files.apply(answer.changes)
        self.last_step = answer.last_step
        return answer

    def wait_to_go_on(self) -> tuple[int, ...]:
        """Wait until the caller lets this rank go on, and return all the ranks that do."""
        answer = self._answer_to(GO_ON)
        self.last_step = answer.last_step
        return tuple(answer.payloads)

    def exchange_last(self, payload: Payload, peers: tuple[int, ...]) -> list[Payload | None]:
        """Say that this rank makes no more calls, and wait until these peers say so too, or end."""
        self._send(Post(LAST_PAYLOAD, payload, ()))
        number = next(self._numbers)
        self._send(Ask(number, LAST_PAYLOAD, peers, blocks=True, needs_payloads=False))
        return list(map(self._answer_to(number).payloads.get, peers))

    def cut_off(self, mail: Mail, files: ChangeFeed) -> None:
        """Disconnect a trial. It gets the answers that the rank itself went on to get."""
        self.history, self.sent, self._instead, self._is_echoed = mail
        self._is_cut_off, self._files = True, files

    def _answer_to(self, number: int) -> Answer:
        """Wait for one answer.

        Several threads may wait, and whichever of them reads hands the others their answers.
        """
        while True:
            with self._news:
                self._news.wait_for(lambda: number in self._arrived or not self._is_reading)
                if number in self._arrived:
                    return self._arrived.pop(number)
                self._is_reading = True
            answer = self._receive()
            with self._news:
                self._arrived[answer.number], self._is_reading = answer, False
                self._news.notify_all()
