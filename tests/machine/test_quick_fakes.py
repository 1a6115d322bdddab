"""What is remembered of an op, against torch's fake mode."""

import torch
from meshtrace.machine.tensors.quick_fakes import QuickFakes
from torch._subclasses import FakeTensorMode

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
    lambda x: (aten._scaled_dot_product_flash_attention.default, *[x.half()[None, None]] * 3),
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


def test_a_second_call_gives_what_the_fake_mode_gives_without_asking_it(monkeypatch):
    fakes = FakeTensorMode()
    quick, asked = QuickFakes(fakes), []
    slowly = quick._slowly
    monkeypatch.setattr(quick, "_slowly", lambda op, *rest: asked.append(op) or slowly(op, *rest))
    for _ in range(2):
        asked.clear()
        for call in CALLS:
            for make in LAYOUTS:
                with fakes:
                    (op, *args), (_, *same) = call(x := make()), call(twin := make())
                    expected = described(op(*same), twin)
                assert described(quick.run(op, args, {}), x) == expected, op
    assert set(asked) == {aten.t_.default, aten.resize_.default}
