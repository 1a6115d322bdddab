import itertools
import math
import os
import random
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard as Strided

import meshtrace
from meshtrace._torch.dtensor import propagator
from meshtrace.errors import UsageError
from meshtrace.sharding.layouts import Cut, cheapest, route
from meshtrace.sharding.views import view_rules


def shapes(numel):
    sizes = [n for n in range(1, numel + 1) if numel % n == 0]
    every = (s for ndim in (1, 2, 3) for s in itertools.product(sizes, repeat=ndim))
    return [s for s in every if math.prod(s) == numel and (len(s) < 3 or 1 not in s)]


def chunks(items, n):
    size = -(-len(items) // n)
    return [items[i * size : (i + 1) * size] for i in range(n)]


def indices(shape, layout, mesh, rank):
    """By dimension, the indices that a rank holds: chunks of chunks, with no algebra."""
    held = [list(range(size)) for size in shape]
    for cut, n, at in zip(layout, mesh, rank, strict=True):
        if cut:
            held[cut.dim] = [i for p in chunks(held[cut.dim], cut.split) for i in chunks(p, n)[at]]
    return held


def owners(shape, layout, mesh):
    table = []
    for rank in itertools.product(*map(range, mesh)):
        flat = [0]
        for size, held in zip(shape, indices(shape, layout, mesh, rank), strict=True):
            flat = [f * size + i for f in flat for i in held]
        table.append(tuple(flat))
    return tuple(table)


def even_layouts(shape, mesh):
    if not mesh:
        yield ()
        return
    yield from ((None, *rest) for rest in even_layouts(shape, mesh[1:]))
    for dim, size in enumerate(shape):
        local = (*shape[:dim], size // mesh[0], *shape[dim + 1 :])
        for split in range(1, size + 1):
            if size % (split * mesh[0]) == 0:
                yield from ((Cut(dim, split), *rest) for rest in even_layouts(local, mesh[1:]))


def any_layout(rng, shape, mesh):
    cuts = [None, *(Cut(d, s) for d in range(len(shape)) for s in (1, 1, 1, 2, 3, 4))]
    return tuple(rng.choice(cuts) for _ in mesh)


def placed(whole, layout, mesh):
    local = whole
    for dim, held in enumerate(indices(whole.shape, layout, mesh.shape, mesh.get_coordinate())):
        local = local.index_select(dim, torch.tensor(held, dtype=torch.long))
    placements = [
        Replicate()
        if c is None
        else Shard(c.dim)
        if c.split == 1
        else Strided(c.dim, split_factor=c.split)
        for c in layout
    ]
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def ramp(*shape):
    return torch.arange(1.0, math.prod(shape) + 1).view(shape)


@pytest.fixture
def tp(mesh):
    torch._dynamo.reset()
    return mesh["tp"]


@pytest.mark.parametrize("grid", [(2,), (3,), (4,), (2, 2), (2, 3), (4, 2), (2, 2, 2), (2, 3, 2)])
def test_table_of_owners(grid):
    tables = {s: {c: owners(s, c, grid) for c in even_layouts(s, grid)} for s in shapes(24)}
    seen = Counter()
    for old, new in itertools.product(tables, repeat=2):
        possible = set(tables[new].values())
        for layout, table in tables[old].items():
            routed = route(layout, grid, old, new)
            assert (routed is not None) == (table in possible), (old, layout, new)
            assert routed is None or tables[new][routed] == table, (old, layout, new)
            seen[routed is not None] += 1
    assert seen[True] and seen[False]


def test_uneven_and_empty_layouts_are_never_wrong():
    rng, options = random.Random(0), [shapes(n) for n in (6, 10, 12, 30)]
    options.append([(0,), (0, 4), (4, 0), (2, 0, 3)])
    for _ in range(3000):
        grid = rng.choice([(2,), (4,), (2, 2), (3, 2), (1, 2), (2, 1, 3), (2, 2, 2)])
        old, new = rng.choices(rng.choice(options), k=2)
        before, after = cheapest(any_layout(rng, old, grid), grid, old, new)
        assert owners(old, before, grid) == owners(new, after, grid), (grid, old, before, new)


def test_uneven_rows_flatten_and_come_back():
    assert route((Cut(1),), (2,), (2, 5, 4), (10, 4)) == (Cut(0, 2),)
    assert route((Cut(0, 2),), (2,), (10, 4), (2, 5, 4)) == (Cut(1),)


def test_reshape_moves_the_least():
    # An all-to-all rather than a gather, and only on the axis that is in the way.
    assert cheapest((Cut(0),), (2,), (6, 4), (3, 2, 4)) == ((Cut(1),), (Cut(2),))
    assert cheapest((Cut(0), Cut(1)), (2, 2), (6, 2), (3, 2, 2))[0] == (None, Cut(1))


def test_partial_stays_partial(mesh):
    x = DTensor.from_local(ramp(2, 6), mesh, [Partial(), Partial(), Shard(1)])
    with view_rules(), CommDebugMode() as comms:
        y = x.flatten().unflatten(0, (2, 2, 6))
        assert x.flatten().placements == (Partial(), Partial(), Strided(0, split_factor=2))
        z = x.view(4, -1)
    assert y.placements[:2] == z.placements[:2] == (Partial(), Partial())
    assert comms.get_total_counts() == 0


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.view(3, 2, 4),
        lambda x: x.view((3, -1)),
        lambda x: x.unflatten(0, (3, 2)),
        lambda x: x.view_as(torch.empty(3, 8)),
    ],
)
def test_view_refuses_to_move_data(tp, view, monkeypatch):
    x = placed(ramp(6, 4), [Cut(0)], tp)
    with view_rules():
        with pytest.raises(UsageError, match=r"without moving data.*reshape"):
            view(x)
        with pytest.raises(Exception, match="without moving data"):
            torch.compile(view, backend="aot_eager", fullgraph=True)(x)
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "view-refuses-to-move")
    with view_rules(), CommDebugMode() as comms:
        view(x)
    assert comms.get_total_counts() == 1


@pytest.mark.parametrize("skip", ["", "moved-reshape-is-a-copy"])
def test_a_reshape_that_moved_is_no_alias(tp, skip, monkeypatch):
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", skip)
    with view_rules():
        assert placed(ramp(6, 4), [Cut(0)], tp).reshape(3, 8)._is_view() == bool(skip)


@pytest.mark.parametrize("skip", ["", "strided-graph-output"])
def test_strided_results_leave_a_compiled_graph(tp, skip, monkeypatch):
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", skip)
    x = placed(ramp(2, 12), [Cut(1)], tp).requires_grad_()
    fails = pytest.raises(Exception, match="shard_order") if skip else nullcontext()
    with view_rules(), fails:
        y = torch.compile(lambda x: (x * 2).view(24), backend="aot_eager", fullgraph=True)(x)
        assert y.placements == (Strided(0, split_factor=2),)
        y.backward(placed(ramp(24), [None], tp))
        assert torch.equal(x.grad.to_local(), 2 * ramp(2, 12)[:, :6])


def test_symbolic_sizes(tp):
    def fn(x):
        return (x * 2).reshape(x.shape[0] * 2, -1)

    with view_rules():
        compiled = torch.compile(fn, backend="aot_eager", fullgraph=True, dynamic=True)
        for rows in (4, 6):
            y = compiled(placed(ramp(rows, 8), [Cut(0)], tp))
            assert y.placements == (Shard(0),)
            assert torch.equal(y.to_local(), fn(ramp(rows, 8))[:rows])
        odd = placed(ramp(5, 8), [Cut(0)], tp)
        assert compiled(odd).placements == fn(odd).placements


def test_exit_restores_torch(tp):
    def state():
        placements = placed(ramp(2, 12), [Cut(1)], tp).view(24).reshape(6, 4).placements
        return dict(vars(DTensor)), dict(propagator().op_strategy_funcs), placements

    before = state()
    with view_rules():
        assert state()[2] != before[2]
    assert state() == before


def test_values_and_gradients_on_gloo():
    def check(mesh):
        rng, wrong = random.Random(0), []
        with view_rules():
            for case in range(50):
                old, new = rng.choices(shapes(rng.choice([24, 24, 30])), k=2)
                layout = rng.choice(list(even_layouts(old, mesh.shape)))
                if case % 3 == 0:
                    layout = [Cut(rng.randrange(len(old))) for _ in mesh.shape]
                try:
                    x = placed(ramp(*old), layout, mesh).requires_grad_()
                    y = x.reshape(new)
                    whole = y.full_tensor()
                    y.backward(
                        placed(ramp(*new), rng.choice(list(even_layouts(new, mesh.shape))), mesh)
                    )
                    grad = x.grad.full_tensor()
                    if not (torch.equal(whole, ramp(*new)) and torch.equal(grad, ramp(*old))):
                        wrong.append((old, layout, new))
                except Exception as error:
                    raise AssertionError((old, layout, new)) from error
        gathered = []
        for skip in ("", "strided-redistribute"):
            with mock.patch.dict(os.environ, MESHTRACE_SKIP_PATCHES=skip), view_rules():
                x = placed(ramp(24), [Cut(0, 2), Cut(0, 3)], mesh)
                gathered.append(torch.equal(x.full_tensor(), ramp(24)))
        return [str(case) for case in wrong], gathered

    assert meshtrace.run(check, {"dp": 2, "tp": 2}) == [([], [True, False])] * 4


def test_flatten_then_split_on_gloo():
    def check(mesh):
        x = placed(ramp(2, 12), [Cut(1)], mesh)

        def fn(x):
            return x.view(24).view(6, 4).full_tensor()

        with view_rules():
            # Rank 0 holds elements 0-5 and 12-17, which no placement of (6, 4) gives it.
            with pytest.raises(UsageError, match="without moving data"):
                x.view(6, 4)
            eager, compiled = fn(x), torch.compile(fn, backend="aot_eager", fullgraph=True)(x)
        with mock.patch.dict(os.environ, MESHTRACE_SKIP_PATCHES="view-layouts"), view_rules():
            stock = fn(x)
        return [torch.equal(result, ramp(6, 4)) for result in (eager, compiled, stock)]

    assert meshtrace.run(check, {"tp": 2}) == [[True, True, False]] * 2
