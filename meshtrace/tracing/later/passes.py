"""Replays a model's forward and the backward through it, in the place of running them.

A replayed forward returns blanks from one autograd node. The script computes its loss from these
as usual, and a backward that reaches only such nodes is replayed whole.
"""

import weakref
from collections import defaultdict
from collections.abc import (
    Callable,
    Container,
    Hashable,
    Iterable,
    Iterator,
    MutableMapping,
    Sequence,
)
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import nn

from meshtrace._torch import patches
from meshtrace._torch.dispatch import fake_mode_is_on, in_backward
from meshtrace._torch.modes import operands
from meshtrace.capture.events import BackwardRecorded, BackwardReplayed, ForwardRecorded, Replayed
from meshtrace.capture.steps import Steps
from meshtrace.tracing.later.graph_marks import Call, Reach, edges_to, mark, reach_of
from meshtrace.tracing.later.guards import Names
from meshtrace.tracing.later.in_place import Function, call_in_place_of, watching_wrappers
from meshtrace.tracing.later.models import Backward, Forward, Model
from meshtrace.tracing.later.outlines import NoOutline, Outline, Pattern, layouts_in
from meshtrace.tracing.later.parts import Opened, Part
from meshtrace.tracing.later.recordings import Recorder

#: A model that has run in full in so many steps, on batches of one shape, will never be replayed.
_STEPS_TO_GIVE_UP = 6


class _Results(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, patterns: Sequence[Pattern], cannot: Function, *_: object) -> Any:
        context.cannot = cannot
        return tuple(each.make() for each in patterns)

    @staticmethod
    def backward(context: Any, *_: object) -> Any:
        context.cannot()


class Passes:
    def __init__(
        self, recorder: Recorder, steps: Steps, cannot: Callable[[], NoReturn], names: Names
    ) -> None:
        """``cannot`` is called where code has to run that needs what a replay has left out.

        A call is recorded only if ``names`` knows all its code, and is learnt from otherwise.
        """
        self._recorder, self._steps, self._cannot = recorder, steps, cannot
        #: By their ids: the recorded models' weights, and those that opened ones have besides.
        self._weights = weakref.WeakValueDictionary[int, torch.Tensor]()
        self._of_opened = set[int]()
        #: Until a forward that trains is replayed: the steps in which each kind of call has run.
        self._in_full: MutableMapping[nn.Module, dict[Hashable, set[int]]] | None
        self._in_full = weakref.WeakKeyDictionary()
        #: Whether a forward or a backward is running. Calls inside it are a part of it.
        self._is_busy = False
        #: Whether any node has been marked.
        self._has_marks = self._trains = False
        self._names, self._has_seen_a_backward = names, False
        #: The forwards that train in this step are not replayed.
        self.step_in_full = 0
        self._anchor = torch.empty(0, requires_grad=True)

    @property
    def never_replayed(self) -> set[nn.Module]:
        calls = (self._in_full or {}).items()
        return {e for e, kinds in calls if max(map(len, kinds.values())) >= _STEPS_TO_GIVE_UP}

    def replaying(
        self,
        modules: Iterable[nn.Module],
        *,
        trains: bool = True,
        opened: Container[nn.Module] = (),
    ) -> ExitStack:
        """Begin to replay, until the result is closed. Of ``opened`` modules, the parts are.

        Without ``trains``, only forwards that record no gradients are replayed.
        """
        self._trains, models, stack = trains, list[Model](), ExitStack()
        stack.enter_context(watching_wrappers())
        for module in modules:
            if module not in opened:
                models.append(Model(module, self._names))
                continue
            outer = Opened(module, self._names)
            stack.callback(call_in_place_of(outer, self._opened_forward))
            self._of_opened.update(map(id, outer.own_weights))
            models += outer.parts
        for model in models:
            stack.callback(call_in_place_of(model, self._forward))
        wrap = lambda original: lambda *a, **k: self._backward(original, a, k)  # noqa: E731
        if trains:
            stack.enter_context(patches.REPLAYS.applied_at("autograd.backward", wrap))
        return stack

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def _must_run(self) -> bool:
        return self._is_busy or not self._steps.is_on_main_thread() or _is_traced() or in_backward()

    def _opened_forward(self, model: Opened, run: Function, args: Any, kwargs: Any) -> object:
        if self._must_run():
            return run(*args, **kwargs)
        self._steps.announce_forward(model.module, (args, kwargs))
        with model.called_with((args, kwargs)):
            return run(*args, **kwargs)

    def _forward(self, model: Model, run: Function, args: Any, kwargs: Any) -> object:
        if self._must_run() or (torch.is_grad_enabled() and not self._trains):
            return run(*args, **kwargs)
        self._steps.announce_forward(model.module, (args, kwargs))
        try:
            key = model.key_for((arguments := Outline((args, kwargs))).key())
        except NoOutline:
            key = None
        is_wanted = self.step_in_full == self._steps.current and torch.is_grad_enabled()
        may_replay = key and not (is_wanted and model.pretended is None)
        if may_replay and (forward := model.replayable(key, self._steps.current)):
            return self._replay_forward(forward, arguments.tensors)
        if model.pretended is not None:
            self._cannot()
        if self._in_full is not None and torch.is_grad_enabled():
            kinds = self._in_full.setdefault(model.module, defaultdict(set))
            kinds[layouts_in((args, kwargs))].add(self._steps.current)
        with self._busy():
            known = model.recorded(key)
            if not (known or (key and model.is_worth_recording(key))):
                return run(*args, **kwargs)
            return self._record_forward(model, key, known, run, args, kwargs)

    def _record_forward(
        self, model: Model, key: Any, known: Forward | None, run: Function, args: Any, kwargs: Any
    ) -> object:
        self._weights.update((id(each), each) for each in model.weights)
        state, before = known.state if known else model.state(), model.gathered()
        switches = model.switches()
        with self._recorder.recording() as effects, self._names.learning():
            result = run(*args, **kwargs)
        try:
            arguments, outline = Outline((args, kwargs)), Outline(result)
            given = {id(each): place for place, each in enumerate(arguments.tensors)}
            returned, outline.tensors = outline.tensors, []
            tensors = [given[id(t)] if id(t) in given else Pattern(t) for t in returned]
            is_repeatable = effects.may_be_repeated and arguments.key() == key[0]
        except NoOutline:
            return result
        if not (is_repeatable and model.is_unchanged_since(state)):
            return result
        made = {n: t for n, t in enumerate(returned) if t.grad_fn and id(t) not in given}
        after = (model.gathered(), model.flipped_since(switches), outline, tensors, bool(made))
        forward = known or Forward(model, state, self._steps.current, effects, before, *after)
        if not known:
            model.keep(key, forward)
            self._steps.stream.emit(ForwardRecorded(forward, forward.step, returned))
        self._mark(made, Call(forward, False, edges_to(arguments.tensors)))
        return result

    def _replay_forward(self, forward: Forward, given: Sequence[torch.Tensor]) -> object:
        model = forward.model
        self._steps.see_replayed_forward(model.module, is_training=forward.trains)
        self._in_full = None if forward.trains else self._in_full
        if isinstance(model, Part) and forward.trains:
            model.outer.see_replayed_part()
        self._recorder.repeat(forward.effects)
        model.pretend(forward.after)
        model.flip(forward.flips)
        patterns = {
            place: each
            for place, each in enumerate(forward.tensors)
            if isinstance(each, Pattern) and each.layout.requires_grad
        }
        results = _Results.apply(list(patterns.values()), self._cannot, self._anchor)
        made = dict(zip(patterns, results, strict=True))
        self._mark(made, Call(forward, True, edges_to(given)))
        tensors = [
            given[each] if isinstance(each, int) else made[place] if place in made else each.make()
            for place, each in enumerate(forward.tensors)
        ]
        self._steps.stream.emit(Replayed(forward, tensors, lambda: [*given, *model.weights]))
        return forward.result.filled(tensors)

    def _mark(self, results: dict[int, torch.Tensor], call: Call) -> None:
        for place, tensor in results.items():
            self._has_marks = True
            mark(tensor, call, place)

    def _backward(self, run: Function, args: Any, kwargs: Any) -> None:
        if self._is_busy or not self._has_marks or in_backward():
            is_first, self._has_seen_a_backward = not self._has_seen_a_backward, True
            with self._names.learning() if is_first else nullcontext():
                run(*args, **kwargs)
            return
        reach = reach_of(operands(args[:1] or [kwargs.get("tensors")], {}))
        called = [call.forward.model for call in reach.calls]
        opened = {each.outer: None for each in called if isinstance(each, Part)}
        models = [*dict.fromkeys(called), *opened]
        is_replayed = any(call.is_replayed for call in reach.calls)
        for each in opened:
            each.see_backward(runs=not is_replayed)
        is_plain = not (kwargs.get("inputs") or kwargs.get("create_graph") or any(args[3:]))
        is_plain &= not any(id(each) in self._weights for each in reach.leaves)
        used = frozenset(self._of_opened.intersection(map(id, reach.leaves)))
        key = (*reach.key, used, *((model.switches(), model.gathered()) for model in models))
        recorded = models[0].backwards.get(key, ()) if models else ()
        fitting = (each for each in recorded if all(state.holds() for state in each.states))
        known = next(fitting, None)
        if is_replayed:
            if not (known and is_plain and all(call.is_replayed for call in reach.calls)):
                self._cannot()
            self._replay_backward(known, models, reach.leaves)
            return
        with self._busy():
            if known or not (models and is_plain):
                _spoil(() if is_plain else reach.calls)
                run(*args, **kwargs)
            else:
                self._record_backward(key, reach, models, lambda: run(*args, **kwargs))

    def _record_backward(
        self, key: Hashable, reach: Reach, models: Sequence[Model], run: Function
    ) -> None:
        states = [model.state_after(call.forward for call in reach.calls) for model in models]
        before = {model: model.switches() for model in models}
        versions = {id(each): _gradient_version(each) for model in models for each in model.weights}
        with self._recorder.recording() as effects, self._names.learning():
            run()
        if len(self._names.codes) != states[0].known:
            return  # It has run new code, so the next one is recorded.
        try:
            by_id = {id(each): each for model in models for each in model.weights}
            weights = [each for each in by_id.values() if each.grad is not None]
            gradients = [(weakref.ref(each), Pattern(each.grad).make()) for each in weights]  # type: ignore[arg-type]
        except NoOutline:
            effects.may_be_repeated = False
        if not (effects.may_be_repeated and all(each.holds() for each in states)):
            _spoil(reach.calls)
            return
        flips = [model.flipped_since(before[model]) for model in models]
        recorded = Backward(states, effects, [m.gathered() for m in models], flips, gradients)
        models[0].backwards.setdefault(key, []).append(recorded)
        written = [each for each in weights if _gradient_version(each) != versions.get(id(each))]
        to_lend = [gradient for _, gradient in gradients]
        self._steps.stream.emit(BackwardRecorded(recorded, self._steps.current, written, to_lend))
        for forward in dict.fromkeys(call.forward for call in reach.calls):
            if forward.backwards is not None:
                forward.backwards.append(states)
                forward.at_rest = forward.model.gathered()

    def _replay_backward(
        self, backward: Backward, models: Sequence[Model], leaves: Sequence[torch.Tensor]
    ) -> None:
        self._recorder.repeat(backward.effects)
        self._steps.see_replayed_backward()
        for model, gathered, flips in zip(models, backward.gathered, backward.flips, strict=True):
            model.pretend(gathered)
            model.flip(flips)
        pairs = ((weight(), gradient) for weight, gradient in backward.gradients)
        lent = [each for each, gradient in pairs if each is not None and _lend(each, gradient)]
        self._steps.stream.emit(BackwardReplayed(backward, lent))
        for leaf in (each for each in leaves if each.grad is None):
            leaf.grad = torch.empty_like(leaf)


def _lend(weight: torch.Tensor, gradient: torch.Tensor) -> bool:
    """Give a weight a gradient if it has none that fits, and return whether that was done.

    Under ``no_sync`` the first FSDP leaves whole gradients on shards, which torch lets no one else.
    """
    if weight.grad is not None and weight.grad.shape == gradient.shape:
        return False
    try:
        weight.grad = gradient
    except RuntimeError:
        return False
    return True


def _gradient_version(weight: torch.Tensor) -> tuple[int, int] | None:
    return None if weight.grad is None else (id(weight.grad), weight.grad._version)


def _spoil(calls: Iterable[Call]) -> None:
    for call in calls:
        call.forward.backwards = None


def _is_traced() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_compiling() or fake_mode_is_on()
