"""Running an op through the OpDispatcher of a DTensor subclass."""

from typing import Any

import torch

from meshtrace._torch.dispatch import OpOverload
from meshtrace._torch.dtensor import OpDispatcher, OutputSharding, stock_dispatcher

_RULE_TABLES = ("op_to_rules", "op_strategy_funcs", "op_single_dim_strategy_funcs")
_SCHEMA_TABLES = ("op_to_schema_info", "op_to_schema_info_for_single_dim_strategy")


def run_with(
    dispatcher: OpDispatcher, func: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    """Run an op on plain DTensors. torch's C++ path knows only DTensor's own dispatcher."""
    stock = stock_dispatcher()
    if dispatcher is stock:
        return func(*args, **kwargs)
    if func in dispatcher._custom_op_handlers:
        return dispatcher._custom_op_handlers[func](func, args, kwargs)
    own, planner = dispatcher.sharding_propagator, dispatcher
    # A new OpDispatcher has no rules at all: torch registers them with DTensor's.
    if not any(func in getattr(own, table) for table in _RULE_TABLES):
        if func in stock._custom_op_handlers:
            return stock._custom_op_handlers[func](func, args, kwargs)
        planner = stock
        for table in _SCHEMA_TABLES:
            if (info := getattr(stock.sharding_propagator, table).get(func)) is not None:
                getattr(own, table)[func] = info
    call = dispatcher.unwrap_to_op_info(func, args, kwargs)
    plan = planner._propagate_op_sharding_dispatch_slow_path(func, args, kwargs, call, True)
    if not isinstance(plan, OutputSharding):  # The op was decomposed, and this is its result.
        return plan
    call.output_sharding = plan
    local = dispatcher._dispatch_get_local_results_slow_path(func, args, call)
    mesh, schema = call.compute_mesh, call.schema
    assert schema is not None, "unwrap_to_op_info fills it in"
    in_place, out = schema.is_inplace_op(), schema.is_out_variant_op()
    here = mesh._is_current_rank_part_of_mesh()
    if in_place or out or func is torch.ops.aten.equal.default:
        return dispatcher._dispatch_fast_path_python_tail(
            func, args, kwargs, mesh, plan, local, here, in_place, out
        )
    return dispatcher.wrap(local, plan.output_spec)
