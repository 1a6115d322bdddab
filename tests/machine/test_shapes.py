"""The results of ops on blank tensors, against those of the CPU's kernels."""

import torch

from meshtrace._torch.storages import is_blank, mark_blank
from meshtrace.machine.tensors import shapes
from meshtrace.machine.tensors.mode import ValuesMode

aten = torch.ops.aten
CALLS = [
    lambda x: (aten.add.Tensor, x, 1),
    lambda x: (aten.add.Tensor, x, 1.0),
    lambda x: (aten.add.Tensor, x, True),
    lambda x: (aten.add.Tensor, x, x),
    lambda x: (aten.mul_.Tensor, x, x.clone()),
    lambda x: (aten.mul_.Tensor, x, 2),
    lambda x: (aten.sum.dim_IntList, x, [0]),
    lambda x: (aten.sum.dim_IntList, x, [1]),
    lambda x: (aten.max.dim, x, 1),
    lambda x: (aten.cat.default, [x, x], 1),
    lambda x: (aten.t.default, x),
    lambda x: (aten.slice.Tensor, x, 1, 1),
    lambda x: (aten.unbind.int, x),
    lambda x: (aten.to.dtype, x, torch.float32),
    lambda x: (aten.to.device, x, torch.device("cpu"), torch.float64),
    lambda x: (aten.contiguous.default, x),
    lambda x: (aten.t_.default, x),
    lambda x: (aten.resize_.default, x, [9, 9]),
    lambda x: (aten._foreach_mul.Scalar, [x, x[0]], 2.5),
    lambda x: (aten._foreach_zero_.default, [x]),
    lambda x: (aten.ones.default, [3]),
    lambda x: (aten.arange.start_step, 0.0, float(len(x)), 0.5),
]
LAYOUTS = [
    lambda: torch.empty(4, 6),
    lambda: torch.empty(6, 4).t(),
    lambda: torch.empty(5, 6)[1:],
    lambda: torch.empty(4, 6, dtype=torch.int32),
    lambda: torch.empty(2, 6, dtype=torch.bfloat16),
]


def described(result, x):
    tensors = [each for each in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(each)]
    return [
        (
            t.shape,
            t.stride(),
            t.storage_offset(),
            t.dtype,
            t is x,
            t.untyped_storage() is x.untyped_storage(),
        )
        for t in (*tensors, x)
    ]


def test_blanks_are_laid_out_as_real_results_are_and_a_second_call_asks_no_fake_mode(monkeypatch):
    mode, asked, recipe = ValuesMode(keeps_weights=False), [], shapes._FakeCall.recipe
    monkeypatch.setattr(
        shapes._FakeCall,
        "recipe",
        lambda call, op, *rest: asked.append(op) or recipe(call, op, *rest),
    )
    for _ in range(2):
        asked.clear()
        for call in CALLS:
            for make in LAYOUTS:
                (op, *args), (_, *same) = call(x := make()), call(twin := make())
                mark_blank(x.untyped_storage())
                with mode:
                    result = op(*args)
                assert described(result, x) == described(op(*same), twin), op
    assert not asked


def test_an_out_tensor_grows_without_memory():
    with ValuesMode(keeps_weights=False):
        x, out = torch.empty(1 << 20, 1 << 18), torch.empty(0)
        assert torch.add(x, 1, out=out) is out and out.shape == x.shape and is_blank(out)
        assert x.resize_(1 << 39).untyped_storage().nbytes() == 1 << 41
