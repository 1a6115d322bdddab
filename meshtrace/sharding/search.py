"""The plan that full enumeration would choose, without trying every combination of rows.

This is A* over the mesh axes: a state has a row for each of the first few axes, and is ordered by
a lower bound on its cost, then by its place in the enumeration, which settles ties as torch does.
A complete state is priced by torch's own cost function and vetted by torch's own expansion, so the
bounds decide only how much work is done. (torch's Dijkstra search departs from its enumeration.)
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from meshtrace._torch import patches
from meshtrace._torch.dtensor import (
    DTensorSpec,
    MeshTopoInfo,
    OpSchema,
    OpSpec,
    OpStrategy,
    StridedShard,
    cheapest_redistribution_is_forced,
    forget_decisions,
    placement_transition_cost,
    redistribute_cost,
    spec_to_bytes,
)

#: Keeps a bound below the cost that it bounds, whichever way each was rounded.
_ROUNDING = 1 - 1e-9
#: The number of the row that is chosen for each mesh axis so far.
_Choice = tuple[int, ...]
#: The placements of an op's outputs and then of its inputs, along one mesh axis.
_Row = Sequence[Placement | None]


class _OneRowPerAxis:
    """Stands in for the rows. torch iterates them once for each axis, and gets that axis's row."""

    def __init__(self, rows: Sequence[_Row]) -> None:
        self._rows = iter(rows)

    def __iter__(self) -> Iterator[_Row]:
        return itertools.islice(self._rows, 1)


def _is_strided(placements: Sequence[Placement]) -> bool:
    return any(isinstance(placement, StridedShard) for placement in placements)


class _Search:
    def __init__(
        self,
        mesh: DeviceMesh,
        schema: OpSchema,
        rows: Sequence[_Row],
        expand: Callable[[_OneRowPerAxis], OpStrategy],
        options: dict[str, Any],
    ) -> None:
        self.mesh, self.rows, self.expand = mesh, rows, expand
        self.positional = len(schema.args_strategy)
        self.sources = [
            each.strategies[0].output_spec for each in schema.args_strategy + schema.kwargs_strategy
        ]
        first_input = options.get("input_index", 1)
        self.targets = [[each for each in row[first_input:] if each is not None] for row in rows]
        strided = (source for source in self.sources if _is_strided(source.placements))
        #: What torch takes a strided shard in a target to mean: an order of shards, or not.
        self.strides_are_order = next(
            (source.use_strided_shard_as_shard_order for source in strided), None
        )
        self.allowed = [
            [
                number
                for number, row in enumerate(rows)
                if not options.get("inplace_op")
                or (self.targets[number][0] == own and row[0] in (own, None))
            ]
            for own in self.sources[0].placements
        ]
        self._prices: list[dict[tuple[Placement, ...], float]] = [{} for _ in self.sources]

    def plan(self, choice: _Choice) -> OpSpec | None:
        """Return torch's plan for one combination, or None if torch rules it out."""
        try:
            plans = self.expand(_OneRowPerAxis([self.rows[number] for number in choice])).strategies
        except RuntimeError:
            return None
        return plans[0] if plans else None

    def price(self, choice: _Choice) -> float:
        parts = []
        wanted = zip(*(self.targets[number] for number in choice), strict=True)
        for source, prices, target in zip(self.sources, self._prices, wanted, strict=True):
            if target not in prices:
                is_order = self.strides_are_order if _is_strided(target) else None
                spec = DTensorSpec(
                    self.mesh, target, source.tensor_meta, use_strided_shard_as_shard_order=is_order
                )
                prices[target] = redistribute_cost(source, spec)
            parts.append(prices[target])
        return sum(parts)

    def bound(
        self, source: DTensorSpec, axis: int, target: Placement, topology: MeshTopoInfo
    ) -> float:
        """Return the least that moving one input to ``target`` along one axis adds to the price."""
        own = source.placements[axis]
        if own == target or source.is_replicated():
            return 0.0
        if source.shard_order is None or (
            isinstance(target, StridedShard) and self.strides_are_order is not False
        ):
            return math.inf
        greedy = (
            DTensorSpec.is_default_device_order(source.shard_order)
            and self.strides_are_order is not False
        )
        if not greedy or cheapest_redistribution_is_forced():
            return 0.0  # torch's other planner may take any route.
        # The greedy planner goes from the last axis to the first, or the other way if nothing is
        # sharded. Each axis that it has passed may have cut the tensor once more.
        passed = range(axis + 1, self.mesh.ndim) if source.num_shards > 1 else range(axis)
        cuts = math.prod(
            self.mesh.size(each) for each in passed if not source.placements[each].is_shard()
        )
        gigabytes = spec_to_bytes(source) / source.num_shards / cuts / 1024**3
        return float(placement_transition_cost(own, target, topology, axis, gigabytes)[0])

    def cheapest(self) -> tuple[_Choice, OpSpec] | None:
        """Return the first combination of the lowest price."""
        topology = MeshTopoInfo.build_from_mesh(self.mesh)
        bounds = [
            {
                number: _ROUNDING
                * sum(
                    self.bound(s, axis, t, topology)
                    for s, t in zip(self.sources, self.targets[number], strict=True)
                )
                for number in numbers
            }
            for axis, numbers in enumerate(self.allowed)
        ]
        least = [min(each.values(), default=math.inf) for each in bounds]
        least_remaining = [sum(least[axis + 1 :]) for axis in range(len(bounds))]
        # Entries are (key, choice, bound so far); the last is None once the key is the true price.
        heap: list[tuple[float, _Choice, float | None]] = [(0.0, (), 0.0)]
        while heap:
            _, choice, so_far = heapq.heappop(heap)
            axis = len(choice)
            if so_far is None:
                if plan := self.plan(choice):
                    return choice, plan
            elif axis < len(bounds):
                for number, bound in bounds[axis].items():
                    entry = (
                        so_far + bound + least_remaining[axis],
                        (*choice, number),
                        so_far + bound,
                    )
                    heapq.heappush(heap, entry)
            else:
                try:
                    heapq.heappush(heap, (self.price(choice), choice, None))
                except (AssertionError, RuntimeError, ValueError):
                    # torch prices only the plans that it allows. Expanding this one drops it if
                    # torch would, and otherwise meets the error where torch would meet it.
                    self.plan(choice)
        return None

    def last_unmoved(self) -> tuple[_Choice, OpSpec] | None:
        """Among free plans torch prefers the last that leaves the arguments as they are."""
        unmoved = [
            [
                number
                for number in reversed(numbers)
                if all(
                    s.placements[axis] == t
                    for s, t in zip(
                        self.sources[: self.positional], self.targets[number], strict=False
                    )
                )
            ]
            for axis, numbers in enumerate(self.allowed)
        ]
        for choice in itertools.product(*unmoved):
            if (plan := self.plan(choice)) and self.price(choice) == 0:
                return choice, plan
        return None


def _can_search(
    mesh: DeviceMesh, schema: OpSchema, rows: Sequence[_Row], options: dict[str, Any]
) -> bool:
    """Whether the search applies. Prices of symbolic sizes cannot be ordered without guards."""
    inputs = schema.args_strategy + schema.kwargs_strategy
    specs = [plan.output_spec for each in inputs for plan in each.strategies]
    first_input = options.get("input_index", 1)
    return (
        len(specs) == len(inputs) > 0
        and mesh._is_current_rank_part_of_mesh()
        and all(spec.mesh == mesh and spec.tensor_meta for spec in specs)
        and all(type(size) is int for spec in specs for size in spec.shape)
        and all(sum(each is not None for each in row[first_input:]) == len(specs) for row in rows)
    )


def searching(original: Callable[..., OpStrategy]) -> Callable[..., OpStrategy]:
    def expand(
        mesh: DeviceMesh, schema: OpSchema, rows: Sequence[_Row], **options: Any
    ) -> OpStrategy:
        if _can_search(mesh, schema, rows, options):
            search = _Search(
                mesh, schema, rows, lambda r: original(mesh, schema, r, **options), options
            )
            # The cheapest plan and the last free one are both returned, in enumeration order,
            # because torch breaks their tie differently for the elements of a foreach op.
            if cheapest := search.cheapest():
                free = search.price(cheapest[0]) == 0
                found = dict(filter(None, [cheapest, search.last_unmoved() if free else None]))
                return OpStrategy([found[choice] for choice in sorted(found)])
        # If the search found no plan, torch's enumeration raises the error that explains why.
        return original(mesh, schema, rows, **options)

    return expand


@contextmanager
def plan_search() -> Iterator[None]:
    """Only single-axis rules look this function up when they run; other rules keep torch's."""
    with patches.PLAN_SEARCH.applied(searching):
        forget_decisions()
        yield
