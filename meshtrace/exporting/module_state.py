"""What a forward changes in its module without an op: buffers that it binds anew, and attributes.

A graph repeats one call. So a second call must do just what the first has done.
"""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx, nn

from meshtrace._torch import frames
from meshtrace._torch.dispatch import pytree
from meshtrace._torch.export_tracer import Recorder
from meshtrace.errors import UsageError

_OF_ANY_MODULE = vars(nn.Module()).keys()
_MAX_ITEMS = 64
_REMEDY = "Keep it in a buffer, and change that in place."


class Snapshot:
    def __init__(self, module: nn.Module, function: object = None) -> None:
        """The variables that ``function`` closes over count as the module's too."""
        self._module, self._function = module, function
        self._values = dict(self._now())
        self._buffers = {
            (m, name): old for m in module.modules() for name, old in m._buffers.items()
        }
        #: The new value of each buffer that was written back.
        self.rebound: dict[tuple[nn.Module, str], torch.Tensor] = {}

    def _now(self) -> Iterator[tuple[str, list[object]]]:
        for prefix, part in self._module.named_modules():
            own = {name: each for name, each in vars(part).items() if name not in _OF_ANY_MODULE}
            for name, value in (own | part._parameters | part._buffers).items():
                yield f"{prefix}.{name}".lstrip("."), _contents(value)
        if inspect.isfunction(self._function):
            for name, value in inspect.getclosurevars(self._function).nonlocals.items():
                yield f"the variable {name}", _contents(value)

    def tensors(self) -> list[Any]:
        return [each for items in self._values.values() for each in items if torch.is_tensor(each)]

    def changed(self, kinds: tuple[type, ...] | None = None) -> list[str]:
        """Return the attributes that have changed since, in any item or in one of these kinds."""

        def wanted(items: Sequence[object]) -> list[object]:
            return [each for each in items if kinds is None or type(each) in kinds]

        pairs = ((name, self._values.get(name, ()), now) for name, now in self._now())
        return [name for name, old, new in pairs if not _are_same(wanted(old), wanted(new))]

    def write_buffers_back(self, recorder: Recorder) -> list[fx.Node]:
        """Turn ``self.buffer = new`` into a copy into the old buffer, and return those copies."""
        copies = []
        for (part, name), old in self._buffers.items():
            if old is None or (new := part._buffers.get(name)) is old:
                continue
            if new is None or (new.shape, new.dtype, type(new)) != (
                old.shape,
                old.dtype,
                type(old),
            ):
                if name not in part._non_persistent_buffers_set:
                    raise UsageError(
                        f"cannot export: the forward changes {name}, a buffer of "
                        f"{type(part).__name__}, to another shape or dtype. Start it with those."
                    )
                continue  # It may be a cache, and a second call will tell.
            part._buffers[name], self.rebound[part, name] = old, new
            with recorder.keeping_nodes():
                copies.append(recorder.node_of(old.copy_(new.detach())))
        return copies

    @contextmanager
    def as_the_forward_left_it(self) -> Iterator[None]:
        """Inside the block, each buffer that was written back has its new tensor again."""
        for (part, name), new in self.rebound.items():
            part._buffers[name] = new
        try:
            yield
        finally:
            for part, name in self.rebound:
                part._buffers[name] = self._buffers[part, name]


def _contents(value: Any, depth: int = 2) -> list[object]:
    """Return what a container or a plain object holds, or else the value itself."""
    if isinstance(value, Mapping | list | deque | set):
        items = value.values() if isinstance(value, Mapping) else value
    elif isinstance(value, SimpleNamespace) or _is_a_users_object(value):
        items = vars(value).values()
    else:
        return [value]
    if not depth:
        return [len(items)]
    return [each for item in islice(items, _MAX_ITEMS) for each in _contents(item, depth - 1)]


def _is_a_users_object(value: object) -> bool:
    if callable(value) or torch.is_tensor(value) or not hasattr(value, "__dict__"):
        return False
    module = sys.modules.get(type(value).__module__)
    return frames.is_own_file(getattr(module, "__file__", None) or "<unknown>")


@contextmanager
def keeping_constants(module: nn.Module) -> Iterator[None]:
    """Undo what an export does to a module's tensors of one element, whose ops really run."""
    small = [t for t in Snapshot(module).tensors() if type(t) is torch.Tensor and t.numel() == 1]
    before = [(t, t._version, t.detach().clone()) for t in small if not t.is_inference()]
    try:
        yield
    finally:
        for tensor, version, value in before:
            if tensor._version != version:
                tensor.data.copy_(value)


@contextmanager
def keeping_variables(function: object) -> Iterator[None]:
    """Undo what the block does to the variables that a function closes over."""
    cells = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # It has no value yet.
            value = cell.cell_contents
            cells.append((cell, value, value.copy() if type(value) in (list, dict) else None))
    try:
        yield
    finally:
        for cell, value, items in cells:
            cell.cell_contents = value
            if items is not None:
                value.clear()
                (value.extend if type(value) is list else value.update)(items)


def _are_same(before: Sequence[object], after: Sequence[object]) -> bool:
    def is_same(old: object, new: object) -> bool:
        return old is new or (
            type(old) is type(new) and type(old) in (int, float, str) and old == new
        )

    return len(before) == len(after) and all(map(is_same, before, after))


def read_copies_of(copies: Sequence[fx.Node]) -> None:
    """Let the forward read a copy of each overwritten buffer, since autograd may save it."""
    for copy in copies:
        buffer, graph = copy.all_input_nodes[0], copy.graph
        if buffer.op == "placeholder":
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                clone = graph.call_function(torch.ops.aten.clone.default, (buffer,))
            clone.meta.update(copy.meta)
            buffer.replace_all_uses_with(clone, lambda user: user not in (clone, copy))  # noqa: B023


def require_repeatable(
    module: nn.Module, call: Callable[[], tuple[Sequence[fx.Node], Any]], recorder: Recorder
) -> None:
    """Raise unless a second call of the forward computes its results as the first does.

    ``call`` runs the forward on copies of its inputs, and returns their nodes and its results.
    """
    earlier: list[fx.Node] = []
    outcomes, changed, tensors = [], [], Snapshot(module).tensors()
    for _ in range(2):
        # An op that returns its own argument, as an in-place one does, gives a tensor another node.
        before, known = Snapshot(module), list(map(recorder.node_of, tensors))
        with recorder.collecting(earlier):
            inputs, results = call()
            before.write_buffers_back(recorder)
        ends = [recorder.node_of(t) for t in pytree.tree_leaves(results) if torch.is_tensor(t)]
        outcomes.append(_fingerprints(earlier, [*known, *inputs], ends))
        changed += before.changed()
    if counters := before.changed((int, float)):
        raise UsageError(
            f"cannot export: each call of the forward changes {counters[0]}, and a graph would "
            f"go on with its present value. {_REMEDY}"
        )
    if outcomes[0] != outcomes[1]:
        names = ", ".join(list(dict.fromkeys(changed))[:3])
        raise UsageError(
            f"cannot export: the forward changes {names}, so its next call does something else, "
            f"and a graph repeats one call. {_REMEDY}"
        )


def _fingerprints(
    nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], ends: Sequence[fx.Node]
) -> list[Hashable]:
    """Return a hash of how each end is computed from the inputs."""
    prints: dict[fx.Node, Hashable] = {node: ("input", at) for at, node in enumerate(inputs)}

    def print_of(node: fx.Node) -> Any:
        return prints.get(node, node.name)

    for node in (each for each in nodes if each not in prints):
        if node.op == "get_attr":  # Each call makes its constants anew.
            prints[node] = "constant"
        else:
            prints[node] = hash((node.target, repr(fx.map_arg((node.args, node.kwargs), print_of))))
    return list(map(print_of, ends))
