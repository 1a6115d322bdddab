"""What a forward changes in its module without an op: buffers that it binds anew, and attributes.

A graph repeats one call. So a second call must do just what the first has done.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from meshtrace._torch.dispatch import pytree
from meshtrace._torch.exports import Recorder
from meshtrace.errors import UsageError

_OF_ANY_MODULE = vars(nn.Module()).keys()
_MAX_ITEMS = 64
_REMEDY = "Keep it in a buffer, and change that in place."


class Snapshot:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._values = dict(self._now())
        self._buffers = {
            (part, name): value
            for part in module.modules()
            for name, value in part._buffers.items()
        }

    def _now(self) -> Iterator[tuple[str, list[object]]]:
        for prefix, part in self._module.named_modules():
            own = {name: each for name, each in vars(part).items() if name not in _OF_ANY_MODULE}
            for name, value in (own | part._parameters | part._buffers).items():
                items = list(value.values()) if type(value) is dict else value
                is_open = type(items) is list and len(items) <= _MAX_ITEMS
                yield f"{prefix}.{name}".lstrip("."), [*items] if is_open else [value]

    def tensors(self) -> list[Any]:
        return [each for items in self._values.values() for each in items if torch.is_tensor(each)]

    def changed(self) -> list[str]:
        """Return the names of the attributes that have changed since."""
        return [name for name, now in self._now() if not _are_same(self._values.get(name, ()), now)]

    def counters(self) -> list[str]:
        """Return those of them that hold a number."""
        now = dict(self._now())
        return [
            n for n in self.changed() if now[n] and all(type(v) in (int, float) for v in now[n])
        ]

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
                continue  # It may be a cache, and a second call will tell.
            part._buffers[name] = old
            copies.append(recorder.node_of(old.copy_(new.detach())))
        return copies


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
    if counters := before.counters():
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
