"""Puts the layout algebra in charge of DTensor's view, reshape and their kin."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from meshtrace._torch import patches
from meshtrace._torch.dispatch import infer_size
from meshtrace._torch.dtensor import (
    DTensorSpec,
    OpSchema,
    OpSpec,
    OpStrategy,
    StridedShard,
    TensorMeta,
    forget_decisions,
    forget_redistribution_plans,
    propagator,
    strides_as_shard_order,
)
from meshtrace._torch.patch_stack import replaced_entry
from meshtrace._torch.patching import together
from meshtrace.errors import RefusedOp
from meshtrace.sharding.layouts import Cut, Layout, Shape, cheapest, route

aten = torch.ops.aten
_OPS = (aten.view.default, aten._unsafe_view.default, aten.view_copy.default, aten.reshape.default)
_Function = Callable[..., Any]


def view_rules() -> AbstractContextManager[None]:
    """Inside the block, views keep their data in place whenever some placement allows it."""
    return together(
        _fresh_caches(),
        _strategies(),
        # reshape, and the backward of every view, reach DTensor as aten.view, so that op must be
        # free to move data. The methods that promise an alias therefore make the check themselves.
        patches.VIEW_REFUSES_TO_MOVE.applied_at("view", _refusing_to_move(_view_shape)),
        patches.VIEW_REFUSES_TO_MOVE.applied_at("view_as", _refusing_to_move(_view_as_shape)),
        patches.VIEW_REFUSES_TO_MOVE.applied_at("unflatten", _refusing_to_move(_unflatten_shape)),
        patches.MOVED_RESHAPE_IS_A_COPY.applied(_copying_if_moved),
        patches.STRIDED_REDISTRIBUTE.applied(_planning_with_literal_strides),
        patches.STRIDED_GRAPH_OUTPUT.applied(_keeping_literal_strides),
    )


@contextmanager
def _fresh_caches() -> Iterator[None]:
    def clear() -> None:
        forget_decisions()
        forget_redistribution_plans()

    clear()
    try:
        yield
    finally:
        clear()


def _strategies() -> AbstractContextManager[None]:
    ops = _OPS if patches.VIEW_LAYOUTS.is_wanted() else ()
    return together(*(replaced_entry(propagator().op_strategy_funcs, op, _strategy) for op in ops))


def _strategy(schema: OpSchema) -> OpStrategy:
    source, sizes = cast(tuple[OpStrategy, Sequence[int]], schema.args_schema[:2])
    options = []
    for option in source.strategies:
        spec = option.output_spec
        layout, old = _layout(spec.placements), tuple(spec.shape)
        before, after = cheapest(layout, spec.mesh.shape, old, _inferred_shape(sizes, old))
        moved = before is not layout
        # An equal spec with another shard_order would be redistributed, so reuse the very one.
        wanted = _literal_spec(spec, _placements(before, spec), spec.tensor_meta) if moved else spec
        result = _literal_spec(spec, _placements(after, spec), None)
        options.append(OpSpec(result, (wanted,), [[float(moved)] * len(source.strategies)]))
    return OpStrategy(options)


def _layout(placements: Sequence[Placement]) -> Layout:
    return tuple(
        Cut(p.dim, getattr(p, "split_factor", 1)) if isinstance(p, Shard | StridedShard) else None
        for p in placements
    )


def _placements(layout: Layout, source: DTensorSpec) -> tuple[Placement, ...]:
    def placement(cut: Cut | None, was: Placement) -> Placement:
        if cut is None:
            return Replicate() if isinstance(was, Shard | StridedShard) else was
        if free_unbacked_symbols(cut.split):
            return StridedShard(cut.dim, split_factor=cut.split)
        split = int(cut.split)
        return Shard(cut.dim) if split == 1 else StridedShard(cut.dim, split_factor=split)

    return tuple(map(placement, layout, source.placements))


def _literal_spec(
    like: DTensorSpec, placements: tuple[Placement, ...], meta: TensorMeta | None
) -> DTensorSpec:
    """Return a spec whose strided shards mean what they say, rather than an order of mesh axes."""
    return DTensorSpec(like.mesh, placements, meta, use_strided_shard_as_shard_order=False)


def _inferred_shape(sizes: Sequence[int], old: Shape) -> Shape:
    return tuple(infer_size(tuple(sizes), math.prod(old)))


def _needs_no_move(tensor: DTensor, new: Shape) -> bool:
    old = tuple(tensor.shape)
    static = all(type(size) is int for size in (*old, *new))
    has_route = _has_route_cached if static else _has_route
    return has_route(tensor.placements, tuple(tensor.device_mesh.shape), old, new)


def _has_route(
    placements: tuple[Placement, ...], mesh: tuple[int, ...], old: Shape, new: Shape
) -> bool:
    try:
        new = _inferred_shape(new, old)
    except (RuntimeError, TypeError, ValueError):
        return True  # The tensor cannot take this shape at all, and torch's own error says so.
    return route(_layout(placements), mesh, old, new) is not None


_has_route_cached = functools.lru_cache(4096)(_has_route)


def _view_shape(
    tensor: DTensor, *args: Any, size: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Sequence[int]:
    if len(args) == 1 and isinstance(args[0], Sequence):
        return args[0]
    if dtype is not None or (args and isinstance(args[0], torch.dtype)):
        return tensor.shape
    return args if size is None else size


def _view_as_shape(tensor: DTensor, other: torch.Tensor) -> Sequence[int]:
    return other.shape


def _unflatten_shape(tensor: DTensor, dim: int, sizes: Sequence[int]) -> Sequence[int]:
    if not -tensor.ndim <= dim < tensor.ndim:
        return tensor.shape
    dim %= tensor.ndim
    return (*tensor.shape[:dim], *sizes, *tensor.shape[dim + 1 :])


def _refusing_to_move(shape_of: _Function) -> Callable[[_Function], _Function]:
    def wrap(original: _Function) -> _Function:
        @functools.wraps(original)
        def method(self: DTensor, *args: object, **kwargs: object) -> torch.Tensor:
            new = tuple(shape_of(self, *args, **kwargs))
            if not _needs_no_move(self, new):
                # A strided shard comes from an earlier view, as in x.view(-1).view(a, b). Such a
                # chain is a reshape, and refusing it would break code that stock torch accepts.
                if any(isinstance(placement, StridedShard) for placement in self.placements):
                    return original(self, *args, **kwargs).clone()
                raise RefusedOp(
                    f"cannot view shape {tuple(self.shape)} as {new} without moving data between "
                    f"ranks: it is placed {self.placements} on a mesh of shape "
                    f"{tuple(self.device_mesh.shape)}, and no placement of the new shape leaves "
                    "each element where it is. Use reshape(), or redistribute() first."
                )
            return original(self, *args, **kwargs)

        return method

    return wrap


def _copying_if_moved(original: _Function) -> _Function:
    @functools.wraps(original)
    def method(self: DTensor, *args: object, **kwargs: object) -> torch.Tensor:
        result = original(self, *args, **kwargs)
        # Autograd takes the result for an alias, and would charge writes into it to the input.
        return result if _needs_no_move(self, tuple(result.shape)) else result.clone()

    return method


def _planning_with_literal_strides(original: _Function) -> _Function:
    def has_strides_that_are_no_order(spec: DTensorSpec) -> bool:
        return any(isinstance(p, StridedShard) for p in spec.placements) and (
            not spec.use_strided_shard_as_shard_order
            or strides_as_shard_order(spec.placements, spec.mesh) is None
        )

    def plan(source: DTensorSpec, target: DTensorSpec, *args: object, **kwargs: object) -> object:
        # When it fails to read strides as an order of mesh axes, torch plans as if there were none.
        if has_strides_that_are_no_order(source) or has_strides_that_are_no_order(target):
            source, target = (
                _literal_spec(s, s.placements, s.tensor_meta)
                if s.use_strided_shard_as_shard_order
                else s
                for s in (source, target)
            )
        return original(source, target, *args, **kwargs)

    return plan


def _has_literal_strides(flattened: tuple[Any, ...]) -> bool:
    placements, _, shard_order, *_ = flattened
    return shard_order is not None and any(isinstance(p, StridedShard) for p in placements)


def _keeping_literal_strides(original: _Function) -> _Function:
    def unflatten(
        inner: Mapping[str, object],
        flattened: tuple[Any, ...] | None,
        outer_size: Sequence[int],
        outer_stride: Sequence[int],
    ) -> DTensor:
        if flattened is None or not _has_literal_strides(flattened):
            return original(inner, flattened, outer_size, outer_stride)
        placements, meta, _, *rest = flattened
        tensor = original(inner, (placements, meta, None, *rest), outer_size, outer_stride)
        tensor._spec = _literal_spec(tensor._spec, placements, tensor._spec.tensor_meta)
        return tensor

    return unflatten
