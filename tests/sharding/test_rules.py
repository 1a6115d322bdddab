import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import register_sharding
from torch.distributed.tensor.placement_types import _StridedShard

import meshtrace
from examples.basics import put
from meshtrace import UsageError, sharding

aten = torch.ops.aten
MM = ["S(0), R -> S(0)", "R, S(1) -> S(1)", "S(1), S(0) -> P"]


@pytest.fixture(autouse=True)
def stock_again():
    yield
    sharding.uninstall()


def cat_rows(tensors, dim):
    others = [d for d in range(tensors[0].ndim) if d != dim % tensors[0].ndim]
    return [f"{', '.join([f'S({d})'] * len(tensors))} -> S({d})" for d in others]


def running_sum_op(name):
    @torch.library.custom_op(f"rules::{name}", mutates_args=())
    def op(x: torch.Tensor, dim: int, bias: torch.Tensor | None = None) -> torch.Tensor:
        return x.cumsum(dim) + (0 if bias is None else bias)

    op.register_fake(lambda x, dim, bias=None: torch.empty_like(x))
    op.register_autograd(
        lambda ctx, grad: (op(grad.flip(ctx.dim), ctx.dim).flip(ctx.dim), None, None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "dim", inputs[1]),
    )
    return op


def running_sum_rows(x, dim, bias):
    return [f"S({d}), S({d}) -> S({d})" for d in range(x.ndim) if d != dim]


@pytest.mark.parametrize("search", [False, True])
def test_rules_give_right_values_and_no_needless_collective_on_gloo(search):
    def on_rank(mesh):
        if search:
            sharding.install(views=False)
        running_sum = running_sum_op("on_gloo")
        sharding.register_rule(running_sum, running_sum_rows)
        sharding.register_rule(aten.mm, MM, replace=True)
        sharding.register_rule(aten.cat, cat_rows, replace=True)
        sharding.register_rule(aten.sin, ["S(0) -> S(0)", "S(-1) -> S(1)"], replace=True)
        sharding.register_rule(aten._foreach_add.List, ["S(0), S(0) -> S(0)"], replace=True)
        a, b = torch.randn(8, 8), torch.randn(8, 8)
        rows, strided = (Shard(0), Shard(0)), (Replicate(), _StridedShard(0, split_factor=2))
        cases = [
            (torch.mm, (Shard(0), Shard(1)), (Replicate(), Shard(0)), (Shard(0), Partial())),
            (torch.mm, strided, (Replicate(), Replicate()), strided),
            (lambda x, y: torch.cat([x, y, x], 1), rows, rows, rows),
            (lambda x, y: x.sin(), (Shard(1), Shard(0)), rows, (Shard(1), Shard(0))),
            (lambda x, y: torch._foreach_add([x, y], [y, y])[0], rows, rows, rows),
            (lambda x, y: running_sum(x, 1), rows, rows, rows),
            (lambda x, y: running_sum(x, 1, y), rows, rows, rows),
        ]
        for fn, first, second, placements in cases:
            x, y = put(a, mesh, *first), put(b, mesh, *second)
            with CommDebugMode() as counter:
                result = fn(x, y)
            assert (result.placements, counter.get_total_counts()) == (placements, 0)
            torch.testing.assert_close(result.full_tensor(), fn(a, b))

        # The other dim is another decision, although nothing else about the call differs.
        for fn in (
            running_sum,
            torch.compile(lambda x, dim: running_sum(x, dim), backend="aot_eager"),
        ):
            for dim in (1, 0):
                x, whole = put(a, mesh, *rows, grad=True), a.clone().requires_grad_()
                (got := fn(x, dim).full_tensor()).backward(b)
                (expected := whole.cumsum(dim)).backward(b)
                torch.testing.assert_close((got, x.grad.full_tensor()), (expected, whole.grad))
        return True

    assert all(meshtrace.run(on_rank, {"dp": 2, "tp": 2}, timeout=200))


def test_a_second_rule_must_ask_and_uninstall_restores_the_first(mesh):
    x = DTensor.from_local(torch.ones(2, 2), mesh["tp"], [Shard(0)])
    with pytest.raises(UsageError, match=r"already \(torch's.*replace=True"):
        sharding.register_rule(aten.cos, [])
    assert x.cos().placements == (Shard(0),)
    sharding.register_rule(aten.cos, [], replace=True)
    assert x.cos().placements == (Replicate(),)
    with pytest.raises(UsageError, match="one of yours"):
        sharding.register_rule(aten.cos, [])
    sharding.uninstall()
    assert x.cos().placements == (Shard(0),)


def test_torchs_own_registration_is_not_silently_ignored(monkeypatch):
    for name, skip in (("first", ""), ("second", "one-rule")):
        monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", skip)
        sharding.register_rule(op := running_sum_op(name)._opoverload, running_sum_rows)
        if skip:
            register_sharding(op)(lambda *_: [])
        else:
            with pytest.raises(UsageError, match="cannot take this one"):
                register_sharding(op)(lambda *_: [])


@pytest.mark.parametrize(
    ("row", "problem", "column"),
    [
        ("S(0), X -> S(0)", "expected R, S(dim)", 6),
        ("S(0) R -> S(0)", "with commas between", 4),
        ("S(0), R", "needs `->`", 7),
        ("S(1), S(0) -> P(mean)", "unknown reduction 'mean'", 16),
        ("S(0) -> S(0)", "has 2 tensor inputs", 0),
        ("R, R -> R, R", "has 1 tensor outputs", 8),
    ],
)
def test_a_malformed_row_is_pointed_into(row, problem, column):
    with pytest.raises(UsageError) as error:
        sharding.register_rule(aten.mm, [row], replace=True)
    first, shown, pointer = str(error.value).splitlines()
    assert problem in first and (shown, pointer) == (f"  {row}", " " * (column + 2) + "^")


def test_ops_that_a_rule_would_never_reach():
    @torch.library.custom_op("rules::shapeless", mutates_args=())
    def shapeless(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    for op, words in (
        (aten.matmul, "decomposed"),
        (shapeless, "register_fake"),
        (torch.mm, "expected an op"),
    ):
        with pytest.raises(UsageError, match=words):
            sharding.register_rule(op, [], replace=True)


def test_check_rule():
    torch.manual_seed(0)
    a, b = torch.randn(4, 6), torch.randn(6, 8)
    sharding.register_rule(
        aten.mm, [MM[0], "S(1), S(0) -> R", "P, P -> P", "S(1), R -> P"], replace=True
    )
    report = sharding.check_rule(aten.mm, a, b)
    assert not report and report.right == MM[:1]
    assert report.wrong["S(1), S(0) -> R"] == "output 0 is P, not R"
    assert report.wrong["P, P -> P"] == "output 0 is not P, nor any other placement"
    assert "fails on the shards" in report.wrong["S(1), R -> P"]
    linear = ["P, R -> P", "R, P -> P", "P(avg), R -> P(avg)", "R, P(avg) -> P(avg)"]
    assert sorted(report.missing) == sorted([*MM[1:], *linear])
    assert sharding.check_rule(aten.cat, [a, a + 1], 1, rows=cat_rows).right == [
        "S(0), S(0) -> S(0)"
    ]
    assert sharding.check_rule(aten._foreach_add.List, [a], [a * 2], rows=["S(1), S(1) -> S(1)"])
    assert sharding.check_rule(aten.mm, a[:1], b, rows=MM).untried == MM[:1]


def test_check_rule_does_not_pass_by_accident():
    @torch.library.custom_op("rules::in_place", mutates_args=["x"])
    def in_place(x: torch.Tensor, *, dim: int = 0) -> None:
        x.copy_(x.cumsum(dim))

    torch.manual_seed(0)
    a, b = torch.randn(4, 6), torch.randn(6, 8)
    assert sharding.check_rule(aten.mm, a / 1000, b / 1000, rows=["S(1), S(0) -> R"]).wrong
    assert sharding.check_rule(
        aten._softmax, torch.randn(4, 4096).bfloat16(), 1, False, rows=["S(1) -> S(1)"]
    ).wrong
    assert not sharding.check_rule(aten.mm, a, b, rows=["S(2), R -> S(0)"])
    assert sharding.check_rule(in_place, a, rows=lambda x, dim: [f"S({dim}) ->"]).wrong
    assert sharding.check_rule(in_place, a, dim=1, rows=lambda x, dim: [f"S({1 - dim}) ->"])
    assert sharding.check_rule(aten.mm, a.cfloat(), b.cfloat(), rows=MM)
