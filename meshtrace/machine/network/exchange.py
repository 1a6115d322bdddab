"""Collectives among simulated peers. A call on blank tensors gets nothing, and returns at once.

A call on values waits for the traced members. An asynchronous one does so only when its result
is waited for or used, so ranks block each other no more than real ones would.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from meshtrace._torch import comm_ops, frames
from meshtrace._torch.c10d import finished_work, members_of
from meshtrace._torch.dispatch import (
    OpOverload,
    disable_current_modes,
    storage_of,
    tree_map_only,
    without_torch_functions,
)
from meshtrace._torch.modes import Args, Kwargs
from meshtrace._torch.storages import has_data, is_blank
from meshtrace.errors import UsageError
from meshtrace.machine.gpu import native
from meshtrace.machine.network import combining
from meshtrace.machine.network.mailbox import Mailbox
from meshtrace.machine.network.payloads import Absence, Payload, Values
from meshtrace.machine.tensors import marks, orders
from meshtrace.machine.tensors.mode import ValuesMode
from meshtrace.machine.tensors.origins import Origin

_FROM_ONE = ("broadcast", "scatter", "recv")


@dataclass(eq=False)
class _Call:
    """One collective or one end of a transfer, as this rank makes it."""

    message: comm_ops.Message
    members: tuple[int, ...]
    position: int
    inputs: list[torch.Tensor]
    #: The tensors that get the result.
    targets: list[torch.Tensor]
    is_pickled: bool
    #: That of the recording in which it has started.
    traffic: "Traffic | None"
    key: Hashable = None
    #: For a call with one sender: the rank whose payload it takes, or None for any.
    sender: int | None = None
    own: Payload | None = None
    is_done: bool = False


@dataclass
class Traffic:
    """What a stretch of code has put into calls, so that it can be sent again."""

    #: How many calls it has made on each lane.
    counts: Counter[Hashable] = field(default_factory=Counter)
    #: The payloads that a peer may wait for, each with its lane and its number on that lane.
    payloads: list[tuple[Any, int, Payload]] = field(default_factory=list)
    #: Whether it has waited for one of its own calls.
    has_waited: bool = False


class Exchange:
    def __init__(
        self,
        mode: ValuesMode,
        mailbox: Mailbox,
        rank: int,
        contributors: combining.Contributors,
        give_up: Callable[[Absence], None],
    ) -> None:
        """Only ``contributors`` add to results, so that these do not depend on who starts when."""
        self._mode, self._mailbox, self._give_up = mode, mailbox, give_up
        self._rank, self._contributors = rank, contributors
        self._counts: Counter[Hashable] = Counter()
        self._pending: dict[Hashable, list[_Call]] = {}
        self._works: dict[int, tuple[dist.Work, list[_Call]]] = {}
        self._last_sender: int | None = None
        self._traffic: Traffic | None = None
        #: The first rank of this rank's pipeline. All pipelines hear from that of rank 0.
        self.pipeline_start = 0
        #: The positions of the traced members of the last call that gathered objects.
        self.heard: Collection[int] = ()

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        bound = comm_ops.bind(op, args, kwargs)
        group, inputs = comm_ops.group_of(bound), comm_ops.input_tensors(bound)
        result: Any = None
        if op.namespace == "c10d":
            targets = comm_ops.output_tensors(bound) or inputs
        else:
            result = self._functional_result(op, args, kwargs, inputs)
            is_transfer = comm_ops.role_of(op) in ("send", "recv", "batch")
            targets = inputs if is_transfer else comm_ops.tensors_in(result)
        messages = list(comm_ops.messages(op, bound, group.size()))
        if comm_ops.role_of(op) == "batch":
            calls = [self._start(m, group, [t], [t]) for m, t in zip(messages, inputs, strict=True)]
        elif op.namespace in ("_dtensor", "symm_mem"):
            calls = []
            for tensor in filter(has_data, targets):
                marks.mark(tensor, marks.origin_here("peers"))
        else:
            calls = [self._start(messages[0], group, inputs, targets)]
        calls = [call for call in calls if not call.is_done]
        if op.namespace == "c10d":
            result = self._c10d_result(op, args, targets, calls)
        if not comm_ops.is_asynchronous(op, bound):
            self._finish(calls)
        for call in (call for call in calls if not call.is_done):
            for tensor in filter(has_data, call.targets):
                self._pending.setdefault(storage_of(tensor), []).append(call)
        return result

    @contextlib.contextmanager
    def recording(self, traffic: Traffic) -> Iterator[None]:
        self._traffic = traffic
        try:
            yield
        finally:
            self._traffic = None

    def repeat(self, traffic: Traffic) -> None:
        """Send the same again, and wait for nothing."""
        for lane, number, payload in traffic.payloads:
            self._mailbox.post((*lane[:2], self._counts[lane] + number), payload)
        self._counts.update(traffic.counts)

    def settle(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors if self._pending else ():
            if tensor.layout is torch.strided:
                self._finish(self._pending.pop(storage_of(tensor), ()))

    def wait_for(self, work: dist.Work) -> None:
        with disable_current_modes(), without_torch_functions():
            self._finish(self._works.pop(id(work), (None, ()))[1])

    def last_sender(self) -> int:
        """Return the position of the member that the last recv from any rank has heard from."""
        return self._last_sender or 0

    def _functional_result(
        self, op: OpOverload, args: Args, kwargs: Kwargs, inputs: list[torch.Tensor]
    ) -> object:
        def real(tensor: torch.Tensor) -> torch.Tensor:
            is_kept = self._mode.keeps_weights or marks.is_small(tensor)
            if is_blank(tensor) and is_kept and all(map(has_data, inputs)):
                return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            return tensor

        return tree_map_only(torch.Tensor, real, self._mode.blank_results(op, args, kwargs))

    def _c10d_result(
        self, op: OpOverload, args: Args, targets: list[torch.Tensor], calls: list[_Call]
    ) -> object:
        """Return what a c10d op does: its first argument and a Work, only the Work, or nothing."""
        work, returns = finished_work(targets), len(op._schema.returns)
        if calls:
            self._works[id(work)] = (work, calls)
        return (args[0], work.boxed()) if returns == 2 else work.boxed() if returns else None

    def _start(
        self,
        message: comm_ops.Message,
        group: dist.ProcessGroup,
        inputs: list[torch.Tensor],
        targets: list[torch.Tensor],
    ) -> _Call:
        members, kind = members_of(group), message.kind
        position, other = members.index(self._rank), message.peer or message.root or 0
        is_pickled = frames.sends_objects()
        call = _Call(message, members, position, inputs, targets, is_pickled, self._traffic)
        orders.forget(targets)
        if not 0 <= other < len(members):
            call.is_done = True  # It is an invalid-call.
            return call
        lane: Hashable = (group.group_name, members[0], len(members))
        if kind in ("send", "recv"):
            is_stage = any(map(frames.PIPELINING.runs, frames.torchs_callers()))
            shift = self.pipeline_start if is_stage else 0
            me, peer = self._rank - shift, members[other] - shift
            tag = 0 if "nccl" in dist.get_backend(group) else message.tag  # NCCL has no tags.
            lane = (None if is_stage else lane, tag, me if kind == "recv" else peer)
            is_any = kind == "recv" and message.peer is None
            if is_any:
                call.key = lane
                return call
            call.sender = peer if kind == "recv" else me
            call.key = self._next_on(lane, call.sender, kind)
        else:
            call.key = self._next_on(lane, None, "collective")
            call.sender = members[other] if kind in _FROM_ONE else None
        if kind != "recv":
            is_mute = kind == "barrier" or (kind in _FROM_ONE and position != other)
            payload = Payload(kind) if is_mute else self._payload(call)
            call.own = self._mailbox.put_in(call.key, payload, members)
        gets_nothing = (
            kind == "send"
            or (kind in ("reduce", "gather") and position != other)
            or (kind == "broadcast" and position == other and targets is inputs)
        )
        call.is_done = kind != "barrier" and (gets_nothing or not any(map(has_data, targets)))
        if self._traffic is not None and call.own:
            self._note(call, self._traffic)
        return call

    def _note(self, call: _Call, traffic: Traffic) -> None:
        """Keep a payload for a replay, unless no member waits for one, as with FSDP's blanks."""
        assert call.own is not None and isinstance(call.key, tuple)
        kind = call.message.kind
        if not (call.is_done and kind.startswith(("all_", "reduce_")) and call.own.values is None):
            lane = (*call.key[:2], "send" if kind == "send" else "collective")
            traffic.payloads.append((lane, traffic.counts[lane], call.own))

    def _next_on(self, lane: Hashable, sender: int | None, side: str) -> Hashable:
        self._counts[lane, sender, side] += 1
        if self._traffic is not None:
            self._traffic.counts[lane, sender, side] += 1
        return lane, sender, self._counts[lane, sender, side]

    def _payload(self, call: _Call) -> Payload:
        is_known = all(
            has_data(t)
            and t.layout is torch.strided
            and (call.is_pickled or self._mode.keeps_weights or marks.is_small(t))
            for t in call.inputs
        )
        if not is_known:
            return Payload(call.message.kind)
        splits = tuple(map(int, call.message.splits[0])) if call.message.splits else ()
        values = [_packed(tensor) for tensor in call.inputs]
        origin = marks.origin_of(call.inputs)
        # Of the two things that DDP's reducer sends, gradients are floats.
        lists_used = frames.is_called_by_autograd() and not any(map(marks.is_float, call.inputs))
        return Payload(call.message.kind, values, origin, splits, lists_used_weights=lists_used)

    def _finish(self, calls: Sequence[_Call]) -> None:
        for call in (call for call in calls if not call.is_done):
            call.is_done = True
            if call.traffic is not None:
                call.traffic.has_waited = True
            payloads = self._payloads_for(call)
            if call.is_pickled and "gather" in call.message.kind:
                self.heard = payloads.keys()
            if call.message.kind != "barrier":
                _deliver(call, payloads, self._contributors.kinds_in(call.members))

    def _payloads_for(self, call: _Call) -> dict[int, Payload]:
        """Wait for a call's payloads, and return them by their senders' positions in the group."""
        kind, own = call.message.kind, {call.position: call.own} if call.own else {}
        if kind == "recv" and call.sender is None:
            return self._from_any_rank(call)
        if call.sender is not None:
            senders = (call.sender,)
        else:
            senders = tuple(rank for rank in self._contributors.ranks if rank in call.members)  # type: ignore[assignment]
        others = tuple(rank for rank in senders if rank != self._rank or kind == "recv")
        if not others:
            return own
        answer = self._mailbox.collect(
            call.key, others, needs_payloads=kind != "barrier", is_pickled=call.is_pickled
        )
        if kind == "barrier":
            return {}  # It only brought files along. If a member is missing, the schedules tell.
        expected = "send" if kind == "recv" else kind
        if any(payload.kind != expected for payload in answer.payloads.values()):
            self._give_up("stuck")
        if answer.absence not in (None, "untraced"):
            self._give_up(answer.absence)
            return self._payloads_for(call)  # The peer had only paused.
        if call.sender is not None:
            if not answer.payloads and call.is_pickled:
                raise UsageError(
                    f"this call needs an object from rank {call.sender}, and there is no room to "
                    "trace one more rank. Trace the job with fewer ranks."
                )
            return dict.fromkeys([0], *answer.payloads.values()) if answer.payloads else {}
        theirs = {call.members.index(rank): payload for rank, payload in answer.payloads.items()}
        # Members must agree on a reduction, so one that started late leaves its own share out.
        is_left_out = "reduce" in kind and self._rank not in senders and theirs
        return theirs if is_left_out and len(theirs) + 1 < len(call.members) else theirs | own

    def _from_any_rank(self, call: _Call) -> dict[int, Payload]:
        """Receive from any member.

        The members are heard in turns, so that a trace does not depend on who is faster.
        """
        others = [rank for rank in call.members if rank != self._rank]
        others.sort(key=lambda rank: self._counts[call.key, rank, "recv"])
        for sender in others:
            key = (call.key, sender, self._counts[call.key, sender, "recv"] + 1)
            answer = self._mailbox.collect(key, (sender,))
            if answer.payloads or answer.absence == "untraced":
                self._next_on(call.key, sender, "recv")
                self._last_sender = call.members.index(sender)
                return dict(enumerate(answer.payloads.values()))
        self._give_up("ended")
        return self._from_any_rank(call)


def _packed(tensor: torch.Tensor) -> Values:
    flat = native.on_host(tensor).detach().reshape(-1).contiguous().view(torch.uint8)
    data = bytes(torch.Tensor.__base__.numpy(flat))  # type: ignore[union-attr]
    return Values(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


def _unpacked(values: Values) -> torch.Tensor:
    dtype = getattr(torch, values.dtype)
    if not values.data:
        return torch.empty(values.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(values.data), dtype=dtype).reshape(values.shape)


def _deliver(call: _Call, payloads: dict[int, Payload], kinds: Sequence[int]) -> None:
    """Write the result into the call's real targets, and mark them if any of it was made up."""
    origin = marks.strongest(payload.origin for payload in payloads.values())
    results: Sequence[torch.Tensor | None] = [None] * len(call.targets)
    if payloads and all(payload.values is not None for payload in payloads.values()):
        sent = {at: list(map(_unpacked, payload.values or ())) for at, payload in payloads.items()}
        # If the members' tensors do not fit each other, the schedules will show that.
        with contextlib.suppress(RuntimeError, IndexError):
            results = _results(call, sent, payloads, kinds)
        is_guess = call.message.kind not in _FROM_ONE and len(payloads) < len(call.members)
        values = {at: str(each.values) for at, each in payloads.items()}
        if is_guess and not (call.is_pickled or combining.is_certain(values, kinds)):
            origin = origin or marks.origin_here("peers")
    for target, result in zip(call.targets, results, strict=False):
        if has_data(target):
            _write(target, result, origin, is_pickled=call.is_pickled)


def _write(
    target: torch.Tensor, result: torch.Tensor | None, origin: Origin | None, *, is_pickled: bool
) -> None:
    target = target.data  # A collective does not count as a change for autograd.
    if result is not None and result.numel() == target.numel():
        target.copy_(result.reshape(target.shape))
    elif result is not None and is_pickled:  # Each rank pads to the longest that it knows of.
        target[: result.numel()] = result[: target.numel()]
    else:
        target.fill_(marks.is_float(target))
        origin = marks.origin_here("value")
    marks.mark_overwritten(target, origin)


def _results(
    call: _Call,
    sent: dict[int, list[torch.Tensor]],
    payloads: dict[int, Payload],
    kinds: Sequence[int],
) -> Sequence[torch.Tensor]:
    kind, count, me = call.message.kind, len(call.members), call.position
    first = next(iter(sent.values()))
    if kind in ("broadcast", "recv"):
        return first
    if kind == "scatter":
        return [combining.share_of(first, (), me, count)]
    is_list = len(call.targets) != len(first)
    if kind == "all_to_all":
        # A member that is not traced sends this rank what the rank keeps for itself.
        sources = (at if at in sent else me for at in range(count))
        shares = [combining.share_of(sent[at], payloads[at].splits, me, count) for at in sources]
        return shares if len(call.targets) == count else [torch.cat(shares)]
    everyone = partial(combining.of_all_members, kinds=kinds, may_continue=not call.is_pickled)
    columns = [everyone({at: each[n] for at, each in sent.items()}) for n in range(len(first))]
    if "gather" in kind and is_list:
        return [column[at] for at in range(count) for column in columns]
    if "gather" in kind:
        return [torch.cat([each.reshape(-1) for each in column]) for column in columns]
    totals = [combining.reduced(column, call.message.reduce or "sum") for column in columns]
    if kind != "reduce_scatter":
        return totals
    return [totals[me]] if is_list else [total.reshape(count, -1)[me] for total in totals]
