"""Sharding rules written for one mesh axis. torch's single-axis machinery expands them."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import overload

import torch
from torch.distributed.tensor import Partial, Placement, Replicate

from meshtrace._torch import patches
from meshtrace._torch.dispatch import (
    DispatchKey,
    OpOverload,
    OpOverloadPacket,
    has_fake_kernel,
    tree_leaves,
    tree_map_only,
)
from meshtrace._torch.dtensor import (
    RuntimeSchemaInfo,
    ShardingPlaceholder,
    SingleDimStrategyInfo,
    TensorMeta,
    forget_decisions,
    op_handlers,
    propagator,
)
from meshtrace._torch.patch_stack import ABSENT, replaced_entry
from meshtrace._torch.patching import together
from meshtrace.errors import UsageError
from meshtrace.sharding.rows import Row, RowItem, parse_row, row_error

#: An overload, a packet that has a default overload, or what ``torch.library.custom_op`` made.
Op = OpOverload | OpOverloadPacket | torch.library.CustomOpDef
Rows = Iterable[str] | Callable[..., Iterable[str]]
_RULE_TABLES = ("op_single_dim_strategy_funcs", "op_strategy_funcs", "op_to_rules")
_CACHE_KEY_TABLES = ("op_to_schema_info", "op_to_schema_info_for_single_dim_strategy")


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What a rule's function is given in place of a tensor.

    Attributes:
        shape: The shape of the whole tensor, not of a shard.
        dtype: Its dtype.

    Example:
        >>> info = meshtrace.sharding.TensorInfo(torch.Size([4, 8]), torch.float32)
        >>> info.dim(), info.size(-1)
        (2, 8)
    """

    shape: torch.Size
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    def dim(self) -> int:
        """The number of dimensions, as ``Tensor.dim`` gives it."""
        return self.ndim

    @overload
    def size(self, dim: None = None) -> torch.Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> torch.Size | int:
        """The shape, or one size of it.

        Args:
            dim: The dimension whose size is wanted; None for the whole shape.
        """
        return self.shape if dim is None else self.shape[dim]


def overload_of(op: object) -> OpOverload:
    op = getattr(op, "_opoverload", op)
    if isinstance(op, OpOverloadPacket):
        if "default" not in op.overloads():
            raise UsageError(f"name one overload of {op}: {', '.join(op.overloads())}")
        return op.default
    if not isinstance(op, OpOverload):
        raise UsageError(
            f"expected an op such as torch.ops.aten.mm.default, or a custom op; got {op!r}"
        )
    return op


def is_foreach(op: OpOverload) -> bool:
    """Return whether an op works on lists.

    torch applies the rule of such an op to each element of its lists.
    """
    return bool(op.name().startswith(("aten::_foreach_", "aten::_amp_foreach_", "aten::_fused_")))


class Rule:
    def __init__(self, op: OpOverload, rows: Rows) -> None:
        self.op = op
        self.formals = [each for each in op._schema.arguments if "Tensor" in str(each.type)]
        self.has_lists = any("List" in str(each.type) for each in self.formals)
        self.outputs = sum("Tensor" in str(each.type) for each in op._schema.returns)
        if is_foreach(op):
            self.outputs = 1
        if isinstance(rows, str):
            rows = [rows]
        self.rows: Rows = rows if callable(rows) else list(rows)
        for text in () if callable(self.rows) else self.rows:
            row = parse_row(text)
            fixed = not self.has_lists or is_foreach(op)
            self._check_counts(text, row, len(self.formals) if fixed else len(row.inputs))

    def _check_counts(self, text: str, row: Row, inputs: int) -> None:
        for side, got, wanted, column in (
            ("inputs", len(row.inputs), inputs, 0),
            ("outputs", len(row.outputs), self.outputs, text.index("->") + 3),
        ):
            if got != wanted:
                problem = f"{self.op} has {wanted} tensor {side} here, and this row has {got}"
                raise row_error(text, column, problem)

    def _texts(self, given: Mapping[str, object]) -> Iterable[str]:
        """A function gets every positional argument, and the keyword-only ones that it names."""
        if not callable(self.rows):
            return self.rows
        formals, own = self.op._schema.arguments, inspect.signature(self.rows).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in own.values())
        named = [
            each.name for each in formals if each.kwarg_only and (takes_all or each.name in own)
        ]
        positional = (given[each.name] for each in formals if not each.kwarg_only)
        return self.rows(*positional, **{name: given[name] for name in named})

    def rows_for(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Row]:
        """Return the rows that apply to a call whose tensors are TensorInfos, with no negative
        dims.
        """
        formals = self.op._schema.arguments
        given = {each.name: each.default_value for each in formals}
        given |= dict(zip(given, args, strict=False)) | dict(kwargs)
        tensors = [
            leaf for leaf in tree_leaves(list(given.values())) if isinstance(leaf, TensorInfo)
        ]
        rows = []
        for text in self._texts(given):
            row = parse_row(text)
            if len(row.inputs) == len(self.formals) > len(tensors) and not self.has_lists:
                pairs = zip(row.inputs, self.formals, strict=True)
                present = (
                    entry for entry, each in pairs if isinstance(given.get(each.name), TensorInfo)
                )
                row = replace(row, inputs=tuple(present))
            self._check_counts(text, row, len(tensors))
            placed = list(zip(row.inputs, tensors, strict=True))
            # A row may name a dimension that only larger inputs have.
            if all(e.kind != "S" or -tensor.ndim <= e.dim < tensor.ndim for e, tensor in placed):
                inputs = (replace(e, dim=e.dim % t.ndim) if e.kind == "S" else e for e, t in placed)
                rows.append(replace(row, inputs=tuple(inputs)))
        return rows

    def strategies(
        self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> list[list[Placement | ShardingPlaceholder | None]]:
        """Return the rows in torch's form, with outputs first.

        torch adds the all-replicate row itself.
        """
        args, kwargs = tree_map_only(
            TensorMeta,
            lambda meta: TensorInfo(meta.shape, meta.dtype),
            (args, kwargs),
            is_leaf=lambda value: isinstance(value, TensorMeta),
        )
        return [
            list(map(_placement, (*row.outputs, *row.inputs)))
            for row in self.rows_for(args, kwargs)
        ]


def _placement(entry: RowItem) -> Placement | ShardingPlaceholder | None:
    if entry.kind == "S":
        return ShardingPlaceholder(entry.dim)
    return {"R": Replicate(), "P": Partial(entry.reduction), "_": None}[entry.kind]


#: The rules in force, by op.
active: dict[OpOverload, Rule] = {}


def _require_usable(op: OpOverload, replacing: bool) -> None:
    if op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
        raise UsageError(f"{op} is decomposed before DTensor sees it; give rules to its parts")
    if op in op_handlers():
        raise UsageError(f"DTensor runs {op} through a handler of its own, which ignores rules")
    if op.namespace != "aten" and not has_fake_kernel(op) and op._schema.returns:
        raise UsageError(
            f"a rule needs the shapes of {op}'s outputs: call register_fake on it first"
        )
    if not is_foreach(op) and any("List" in str(each.type) for each in op._schema.returns):
        raise UsageError(
            f"{op} returns a list of tensors, which a single-axis rule cannot describe"
        )
    if not replacing and any(op in getattr(propagator(), table) for table in _RULE_TABLES):
        whose = "one of yours" if op in active else "torch's, or from register_sharding"
        raise UsageError(
            f"{op} has a sharding rule already ({whose}); pass replace=True to replace it"
        )


@contextmanager
def registered_rule(op: Op, rows: Rows, *, replacing: bool) -> Iterator[None]:
    op = overload_of(op)
    _require_usable(op, replacing)
    rule, stock = Rule(op, rows), propagator()
    # Left to itself, torch keys its cache on no scalar, and reuses dim=0's decision for dim=1.
    keywords = [each.name for each in op._schema.arguments if each.kwarg_only]
    key = RuntimeSchemaInfo(0, keywords, needs_pytree=rule.has_lists)
    entries = dict.fromkeys((*_RULE_TABLES, *_CACHE_KEY_TABLES), ABSENT) | {
        "op_single_dim_strategy_funcs": SingleDimStrategyInfo(rule.strategies),
        "op_to_schema_info_for_single_dim_strategy": key,
    }

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        def register_op_strategy(other: OpOverload, *args: object, **kwargs: object) -> None:
            if other is op:
                raise UsageError(f"{op} has a rule from meshtrace, so it cannot take this one")
            original(other, *args, **kwargs)

        return register_op_strategy

    try:
        with together(
            replaced_entry(active, op, rule),
            *(replaced_entry(getattr(stock, table), op, entry) for table, entry in entries.items()),
            patches.ONE_RULE.applied(wrap),
        ):
            forget_decisions()
            yield
    finally:
        forget_decisions()
