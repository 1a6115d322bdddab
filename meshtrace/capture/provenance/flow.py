"""How each op moves values from its operands to its results."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

import torch

from meshtrace._torch import comm_ops
from meshtrace._torch.dispatch import (
    OpOverload,
    generator_of,
    in_backward,
    is_random,
    reads_only_shapes,
    works_on_lists,
    written_tensors,
)
from meshtrace._torch.generators import fingerprint
from meshtrace._torch.modes import Args, Kwargs, operands
from meshtrace.capture.provenance.contents import Contents, Pieces, Place
from meshtrace.ir.lineage import DATA, LEARNT, Form

#: These change no value, or only say where one is kept.
_IDLE = ("set_", "resize_", "_unsafe_view", "record_stream", "record_grad_output_stream")
COPYING = ("clone", "_to_copy", "_pin_memory", "lift_fresh_copy", "alias_copy", "detach_copy")
_OVERWRITING = ("fill_", "zero_", "_foreach_zero_")
#: An op is given these to say where its result goes, and not what it is.
_PLACES = ("out", "device", "pin_memory", "non_blocking", "generator")


def hashes_of(args: Iterable[object]) -> tuple[int, int]:
    """Return a hash of the floats among an op's arguments, and one of its integers."""
    floats, integers = [], []
    for arg in args:
        for each in arg if isinstance(arg, list | tuple) else (arg,):
            if type(each) is float:
                floats.append(each.hex())
            elif type(each) is int:
                integers.append(each)
    return hash(tuple(floats)), hash(tuple(integers))


_Rule = Callable[["Flow", OpOverload, Args, Kwargs, object], None]


class Flow:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    def follow(self, op: OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
        if (rule := _rule_for(op)) is not None:
            rule(self, op, args, kwargs, result)

    def drawn(
        self, generator: torch.Generator, op: int, inputs: Sequence[int], traits: int = 0
    ) -> int:
        state = fingerprint(generator)
        return self._contents.add(Form.DRAWN, op, inputs, numbers=state, traits=traits | DATA)

    def _computed(self, op: OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
        written = written_tensors(op, args, kwargs) if op._schema.is_mutable else []
        made = [] if written else comm_ops.tensors_in(result)
        if not (made or written):
            return
        generator = (
            generator_of(op, args, kwargs, (made or written)[0].device) if is_random(op) else None
        )
        is_fresh = op._opname in _OVERWRITING or (generator is not None and written)
        given = (*args[bool(is_fresh) :], *(v for k, v in kwargs.items() if k not in _PLACES))
        inputs = [] if reads_only_shapes(op) else operands(given, {})
        if generator is None:
            self._apply(op, given, inputs, made, written)
            return
        traits = _traits([*inputs, *made]) * (not is_fresh) | LEARNT * _is_mask(op)
        node = self.drawn(generator, _name(op), list(map(self._contents.value, inputs)), traits)
        self._store(Pieces((1,), (node,)), made, written)

    def _apply(
        self,
        op: OpOverload,
        given: Iterable[object],
        inputs: Sequence[torch.Tensor],
        made: Sequence[torch.Tensor],
        written: Sequence[torch.Tensor],
        place: Place | None = None,
    ) -> None:
        contents, (numbers, indices) = self._contents, hashes_of(given)
        is_elementwise = _is_elementwise(op)
        add = partial(
            contents.add,
            Form.MAPPED if is_elementwise else Form.COMPUTED,
            _name(op),
            numbers=numbers,
            indices=indices,
            traits=_traits(inputs),
            place=place or Place(),
        )
        if None not in (wholes := list(map(contents.whole, inputs))):
            self._store(Pieces((1,), (add(wholes),)), made, written)  # type: ignore[arg-type]
            return
        parts = list(map(contents.pieces, inputs))
        cut = [(t, p) for t, p in zip(inputs, parts, strict=True) if len(p.nodes) > 1]
        sizes, rows = (cut[0][1].sizes, cut[0][1].rows) if cut else ((1,), 1)
        shape = (made or written)[0].shape
        if not (
            is_elementwise
            and all(t.is_contiguous() and t.shape == shape and p.sizes == sizes for t, p in cut)
        ):
            parts, sizes, rows = [Pieces((1,), (contents.joined(p.nodes),)) for p in parts], (1,), 1
        nodes = [add([p.nodes[at % len(p.nodes)] for p in parts]) for at in range(len(sizes))]
        self._store(Pieces(sizes, nodes, rows), made, written)

    def _store(
        self, pieces: Pieces, made: Sequence[torch.Tensor], written: Sequence[torch.Tensor]
    ) -> None:
        for tensor in made if len(pieces.nodes) == 1 else ():
            self._contents.put(tensor, pieces.nodes[0])
        for tensor in written if len(pieces.nodes) == 1 else (*made, *written):
            self._contents.write(tensor, pieces)

    def _copy(
        self, op: OpOverload, source: torch.Tensor, target: torch.Tensor, place: Place | None = None
    ) -> None:
        """Give a copy the value of its source, so that one which was put aside and back stays
        equal.
        """
        if source.dtype is not target.dtype:
            self._apply(op, (), [source], [], [target], place)
            return
        pieces = self._contents.pieces(source)
        if len(pieces.nodes) == 1 or source.is_contiguous():
            self._contents.write(target, pieces)
        else:
            self._contents.write(target, Pieces((1,), (self._contents.joined(pieces.nodes),)))

    def _copied(self, op: OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
        source, target = (args[1], args[0]) if op._schema.is_mutable else (args[0], result)
        if isinstance(source, torch.Tensor) and isinstance(target, torch.Tensor):
            self._copy(op, source, target)

    def _for_each(self, op: OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
        """Follow a foreach op as one op for each place in its lists.

        A tensor that all write to depends on all.
        """
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        written = {id(t) for t in written_tensors(op, args, kwargs)}
        given = [*args, *kwargs.values()]
        shared = [arg for arg in given if isinstance(arg, torch.Tensor) and id(arg) in written]
        given = [arg for arg in given if id(arg) not in written]
        is_list = [isinstance(arg, list | tuple) and len(arg) == count for arg in given]
        columns = (arg if fits else [arg] * count for arg, fits in zip(given, is_list, strict=True))
        is_a_copy, is_fresh = op._opname == "_foreach_copy_", op._opname in _OVERWRITING
        has_results, place = isinstance(result, list | tuple), Place()
        for at, own in enumerate(zip(*columns, strict=True)):
            inputs = operands(own, {})
            targets = [tensor for tensor in inputs if id(tensor) in written]
            made = [result[at]] if has_results and not targets else []  # type: ignore[index]
            if is_a_copy:
                self._copy(op, own[1], own[0], place)
            elif made or targets:
                self._apply(op, own, [] if is_fresh else inputs, made, targets, place)
        if shared:
            self._apply(op, (), [*shared, *args[0]], [], shared)

    def _flattened(self, tensors: Sequence[torch.Tensor]) -> Pieces:
        sizes, nodes = list[int](), list[int]()
        for tensor in tensors:
            pieces = self._contents.pieces(tensor)
            is_cut = len(pieces.nodes) > 1 and pieces.rows == 1 and tensor.is_contiguous()
            sizes += pieces.sizes if is_cut else [tensor.numel()]
            nodes += pieces.nodes if is_cut else [self._contents.joined(pieces.nodes)]
        return Pieces(sizes, nodes)

    def _concatenated(self, op: OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
        assert isinstance(result, torch.Tensor)
        if result.dim() == 1 and not result._has_symbolic_sizes_strides:
            self._contents.write(result, self._flattened(args[0]))
        else:
            self._computed(op, args, kwargs, result)

    def _packed(self, op: OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
        """Follow FSDP's copy of its shards into one buffer, end to end."""
        self._contents.write(comm_ops.tensors_in(result)[0], self._flattened(args[0]))

    def _packed_in_rows(self, op: OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
        """Follow FSDP's copy of its gradients into one buffer, with a row for each rank."""
        bound = comm_ops.bind(op, args, kwargs)
        rows, tensors = bound["num_chunks"], args[0]
        sizes = [-(-len(each) // rows) * each.shape[1:].numel() for each in tensors]
        pieces = Pieces(sizes, list(map(self._contents.value, tensors)), rows)
        self._contents.write(bound.get("out") if result is None else result, pieces)  # type: ignore[arg-type]

    def _unpacked(self, op: OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
        """Follow FSDP's copy of each weight out of its columns in the gathered buffer."""
        pieces, targets = self._contents.pieces(args[0]), kwargs.get("out") or result
        assert isinstance(targets, list | tuple)
        nodes = pieces.nodes
        if list(pieces.sizes) != list(args[1]):
            nodes = [self._contents.joined(nodes)] * len(targets)
        for target, node in zip(targets, nodes, strict=True):
            self._contents.write(target, Pieces((1,), (node,)))


_BY_NAME: dict[str, _Rule] = {
    **dict.fromkeys((*COPYING, "copy_", "lift_fresh"), Flow._copied),
    **dict.fromkeys(("chunk_cat", "_chunk_cat", "chunk_cat_mixed_dtype"), Flow._packed_in_rows),
    "cat": Flow._concatenated,
    "all_gather_copy_in": Flow._packed,
    "split_with_sizes_copy": Flow._unpacked,
}


@cache
def _rule_for(op: OpOverload) -> _Rule | None:
    if op.namespace in ("aten", "fsdp") and op._opname in _BY_NAME:
        return _BY_NAME[op._opname]
    if changes_no_value(op):
        return None
    return Flow._for_each if works_on_lists(op) else Flow._computed


@cache
def changes_no_value(op: OpOverload) -> bool:
    is_idle = op.is_view or torch.Tag.inplace_view in op.tags or op._opname in _IDLE
    return is_idle or comm_ops.role_of(op) == "wait" or op._opname == "_wrap_tensor_autograd"


@cache
def _name(op: OpOverload) -> int:
    return name_hash(op._opname.removeprefix("_foreach_").rstrip("_"))


def name_hash(name: str) -> int:
    """Return what stands for an op of this name in a node, whether it works in place or not."""
    return hash(name)


@cache
def _is_elementwise(op: OpOverload) -> bool:
    is_listwise = works_on_lists(op) and not any(word in op._opname for word in ("norm", "max"))
    return torch.Tag.pointwise in op.tags or op._opname in (*COPYING, "copy_") or is_listwise


def _is_mask(op: OpOverload) -> bool:
    """Return whether an op draws the mask of a dropout.

    The CPU's dropout draws into an empty tensor, where a GPU's takes the activations.
    """
    return bool(op._opname == "bernoulli_")


def _traits(tensors: Iterable[torch.Tensor]) -> int:
    return LEARNT * (in_backward() or any(tensor.requires_grad for tensor in tensors))
