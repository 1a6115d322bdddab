"""Training through an exported program on real gloo ranks, against the module itself."""

import contextlib
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.checkpoint import checkpoint

import meshtrace
from meshtrace import UsageError
from tests.builders import ROOT
from tests.exporting import cases, trainables
from tests.exporting.cases import ONE_D, TWO_D
from tests.exporting.trainables import Weighted


def built(build, mesh):
    torch.manual_seed(0)
    return build(mesh)


def local(tensor):
    if isinstance(tensor, DTensor):
        return tensor.to_local().detach().clone(), tensor.placements
    return None if tensor is None else tensor.detach().clone(), ()


def three_steps(module, x):
    """Every gradient of every step, and the state at the end."""
    seen, named = {}, dict(module.named_parameters())
    optimizer = torch.optim.AdamW(named.values(), lr=0.1, foreach=False)
    for step in range(3):
        x.grad = None
        optimizer.zero_grad()
        module(x).square().mean().backward()
        seen |= {(step, name): local(each.grad) for name, each in {**named, "x": x}.items()}
        optimizer.step()
    return seen | {name: local(each) for name, each in module.state_dict().items()}


def assert_same(ours, eager, what):
    assert ours.keys() == eager.keys(), what
    for key, (value, placements) in eager.items():
        assert ours[key][1] == placements, (what, key)
        torch.testing.assert_close(ours[key][0], value, rtol=0, atol=0, msg=f"{what} {key}")


@pytest.mark.parametrize(
    ("builds", "sizes", "strict"),
    [
        (trainables.ON_ONE_AXIS, ONE_D, False),
        ([trainables.two_axes, trainables.uneven_shards], TWO_D, False),
        (
            [trainables.gradient_placements, trainables.tied_and_frozen, *trainables.EASY_TO_DROP],
            ONE_D,
            True,
        ),
        ([trainables.map_and_scan, trainables.flex_attention_by_heads], ONE_D, False),
    ],
    ids=["one axis", "two axes", "strict", "higher-order ops"],
)
@pytest.mark.extra
def test_three_steps_equal_eagers_bit_for_bit(builds, sizes, strict, tmp_path):
    def on_rank(mesh):
        for build in builds:
            eager = three_steps(*built(build, mesh))
            module, x = built(build, mesh)
            with torch.no_grad():
                program = meshtrace.export(module, (x,), strict=strict, training=True)
            if mesh.get_rank() == 1:
                meshtrace.save(program, tmp_path / build.__name__, mesh)
            dist.barrier()
            assert_same(three_steps(program.module(), x), eager, build.__name__)
            loaded = meshtrace.load(
                tmp_path / build.__name__, mesh, built(build, mesh)[0].state_dict()
            )
            assert_same(three_steps(loaded, x), eager, f"{build.__name__}, loaded")
        return True

    assert all(meshtrace.run(on_rank, sizes, timeout=240))


@pytest.mark.extra
def test_exported_and_loaded_modules_compile_whole(tmp_path):
    def on_rank(mesh):
        build, path = trainables.gradient_placements, tmp_path / str(mesh.get_rank())
        eager = three_steps(*built(build, mesh))
        module, x = built(build, mesh)
        program = meshtrace.export(module, (x,), training=True)
        meshtrace.save(program, path)
        for each in (
            program.module(),
            meshtrace.load(path, mesh, built(build, mesh)[0].state_dict()),
        ):
            each.compile(backend="aot_eager", fullgraph=True)
            assert_same(three_steps(each, x), eager, type(each).__name__)

        exported = meshtrace.export(module, (x,)).module()
        for fn in (exported, exported.forward):
            output = torch.compile(fn, backend="aot_eager", fullgraph=True)(x)
            torch.testing.assert_close(output, module(x))
            with pytest.raises(meshtrace.MeshtraceError, match="for inference"):
                output.sum().backward()
        return True

    assert all(meshtrace.run(on_rank, ONE_D))


def test_the_file_keeps_ties_frozen_weights_and_the_mode(mesh, tmp_path):
    module, x = trainables.tied_and_frozen(mesh)
    meshtrace.save(meshtrace.export(module, (x,), training=True), tmp_path / "p")
    state = module.state_dict()
    for path in (tmp_path / "p", ROOT / "tests/samples/program-2.mtp"):
        for left_out in ("", "0.weight", "2.weight"):
            loaded = meshtrace.load(path, mesh, {k: v for k, v in state.items() if k != left_out})
            assert loaded.get_parameter("0.weight") is loaded.get_parameter("2.weight")
            assert [(name, each.requires_grad) for name, each in loaded.named_parameters()] == [
                ("0.weight", True),
                ("1.weight", True),
                ("1.bias", False),
            ]
    assert loaded.train() is loaded
    with pytest.raises(NotImplementedError, match="export the module again after its eval"):
        loaded.eval()
    with pytest.raises(UsageError, match=r"2\.weight is tied to 0\.weight, and has other values"):
        meshtrace.load(tmp_path / "p", mesh, {**state, "2.weight": state["2.weight"] + 1})


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


reverse = Reverse.apply


def function(y):
    return reverse(y)


def function_in_a_branch(y):
    return torch.cond(y.sum() > 0, lambda y: Reverse.apply(y * 2), lambda y: y + 1, (y,))


def reentrant_checkpoint(y):
    return checkpoint(torch.sin, y, use_reentrant=True)


def node_hook(y):
    return y.grad_fn.register_prehook(lambda gradients: (-gradients[0],)) and y


def in_place_collective(y):
    return dist.all_reduce(y) or y


def data(y):
    return y * y.data


def inference_mode(y):
    return y * torch.inference_mode()(torch.sin)(y).clone()


def inner_gradient(y):
    return y * torch.autograd.grad(y.square().sum(), y, retain_graph=True)[0]


def inner_transform(y):
    return torch.func.grad(torch.sum)(y)


def packed(y):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t.float()):
        return y.sin()


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (function_in_a_branch, "autograd function"),
        (reentrant_checkpoint, "use_reentrant=False"),
        (node_hook, "reaches into autograd's graph"),
        (in_place_collective, "calls a collective in place"),
        (data, "uses .data"),
        (inference_mode, "inference_mode"),
        (inner_gradient, "takes a gradient inside the forward"),
        (inner_transform, "takes a gradient inside the forward"),
        (packed, "saved_tensors_hooks"),
    ],
)
def test_what_export_would_drop_is_refused_with_its_line(fn, reason, mesh):
    module = Weighted(lambda self, x: fn(self.mlp(x) * 2), mlp=cases.mlp(mesh).module)
    lines, first = inspect.getsourcelines(fn)
    for strict in (False, True):
        with pytest.raises(UsageError) as error:
            meshtrace.export(module, (torch.ones(3, 4),), strict=strict, training=True)
        assert reason in str(error.value)
        assert f"test_training.py:{first + len(lines) - 1} " in str(error.value)


@pytest.mark.parametrize(
    ("skip", "gradient"), [("", -1), ("export-functions", 1), ("export-forward", None)]
)
def test_only_with_its_patches_does_a_function_keep_its_backward(skip, gradient, monkeypatch):
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", skip)
    x = torch.ones(1, requires_grad=True)
    with contextlib.suppress(UsageError):
        meshtrace.export(function, (x,), training=True).module()(x).backward()
    assert x.grad == gradient


def test_without_its_patch_no_grad_is_lost_inside_autocast(mesh, monkeypatch):
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "export-grad-modes")
    module, x = trainables.teacher_under_autocast(mesh)
    meshtrace.export(module, (x,), training=True).module()(x).sum().backward()
    assert module.teacher.weight.grad is not None


def test_the_keys_of_an_input_may_come_in_any_order(mesh, tmp_path):
    ones = torch.ones(2)
    given = {"a": ones, "b": cases.put(ones, mesh["tp"], Replicate()).requires_grad_()}
    module = cases.Lambda(lambda _, x: reverse(x["a"]) * x["b"].to_local())
    program = meshtrace.export(module, (given,), training=True)
    meshtrace.save(program, tmp_path / "p")
    for each in (program.module(), meshtrace.load(tmp_path / "p", mesh, {})):
        assert each({"b": given["b"], "a": ones * 3}).tolist() == [3, 3]
        with pytest.raises(UsageError, match="x_a took no gradient"):
            each({"b": given["b"], "a": torch.ones(2, requires_grad=True)})


def test_hooks_of_modules_and_weights_outside_them_are_refused(mesh):
    x, hooked = torch.ones(4), nn.Sequential(nn.Linear(4, 4))
    hooked[0].register_full_backward_hook(print)
    layer, holder = nn.Linear(4, 4), Weighted(lambda self, x: x * self.scale)
    holder.scale = torch.ones(4, requires_grad=True)
    for module, reason in [
        (hooked, "0 has the backward hook print"),
        (replicate(nn.Linear(4, 4)), "DDP averages the gradients of"),
        (lambda x: layer(x), "takes a gradient but is no parameter"),
        (Weighted(lambda self, x: x * self.w.requires_grad_(False), w=x + 1), "freezes a tensor"),
        (Weighted(lambda self, x: setattr(self.w, "requires_grad", False), w=x + 1), "freezes a"),
        (cases.Lambda(lambda self, x: setattr(self.b, "data", x), b=x + 1), r"uses \.data"),
        (holder, "takes a gradient but is no parameter"),
    ]:
        with pytest.raises(UsageError, match=reason):
            meshtrace.export(module, (x,), training=True)
    meshtrace.export(layer.forward, (x,), training=True).module()(x).sum().backward()
    assert layer.bias.grad.tolist() == [1] * 4


def test_a_function_of_frozen_tensors_is_kept_until_they_thaw(mesh, tmp_path):
    module = Weighted(lambda self, x: self.mlp(reverse(x)), mlp=cases.mlp(mesh).module)
    program = meshtrace.export(module, (torch.ones(3, 4),), training=True)
    meshtrace.save(program, tmp_path / "p")
    for each in (program.module(), meshtrace.load(tmp_path / "p", mesh, module.state_dict())):
        each(torch.ones(3, 4)).sum().backward()
        assert all(weight.grad is not None for weight in each.parameters())
        with pytest.raises(UsageError, match=r"x took no gradient .*training\.py:\d+ .*Reverse"):
            each(torch.ones(3, 4, requires_grad=True))


def test_a_lowered_program_is_for_inference(mesh):
    module, x = trainables.tensor_parallel(mesh)
    program = meshtrace.export(module, (x,), training=True)
    for each in (meshtrace.lower(program), program.run_decompositions()):
        with pytest.raises(meshtrace.MeshtraceError, match="without lowering"):
            each.module()(x).sum().backward()


def test_a_program_traces_and_verifies_its_backward():
    @meshtrace.program(ONE_D, compile="export", compile_options={"training": True})
    def exported(mesh):
        model = cases.mlp(mesh).module
        return (lambda x: model(x)), (torch.ones(3, 4, requires_grad=True),)

    def calls(trace):
        assert not trace.findings, str(trace)
        return [(c.phase, c.kind, c.module, c.cause) for c in trace.collectives()]

    ours = calls(meshtrace.trace(exported))
    assert ours == calls(meshtrace.trace(exported.with_options(compile="manual")))
    assert [phase for phase, *_ in ours] == ["forward", "backward"]
    assert not meshtrace.verify(exported).findings


def test_a_file_of_format_3_keeps_its_backward(mesh):
    module, x = trainables.function_of_a_dtensor(mesh)
    loaded = meshtrace.load(ROOT / "tests/samples/program-3.mtp", mesh, module.state_dict())
    for each in (module, loaded):
        each(x).sum().backward()
    assert torch.equal(loaded.weight.grad.to_local(), module.weight.grad.to_local())
    assert loaded.weight.grad.to_local().abs().max() == 1


def test_only_with_its_patch_is_an_asynchronous_call_exported(mesh, monkeypatch):
    module, x = trainables.a_function_under_autocast(mesh)
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "export-async")
    with pytest.raises(UsageError, match="async"):
        meshtrace.export(module, (x,), training=True)


def test_compiling_keeps_a_custom_backward(mesh, tmp_path):
    eager = three_steps(*built(trainables.megatron_style, mesh))
    module, x = built(trainables.megatron_style, mesh)
    meshtrace.save(program := meshtrace.export(module, (x,), training=True), tmp_path / "p", mesh)
    state = built(trainables.megatron_style, mesh)[0].state_dict()
    for each in (program.module(), meshtrace.load(tmp_path / "p", mesh, state)):
        each.compile(backend="aot_eager")
        assert_same(three_steps(each, x), eager, type(each).__name__)
