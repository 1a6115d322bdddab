import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dispatch import OpDispatcher
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OutputSharding

import meshtrace
from meshtrace._torch.dtensor import forget_decisions
from meshtrace.errors import UsageError
from meshtrace.sharding.subclass import DTensorBase

aten = torch.ops.aten


class Mine(DTensorBase):
    pass


class Tagged(DTensorBase):
    declared_state = ("tag",)
    tag = "none"


@pytest.fixture
def tp(mesh):
    yield mesh["tp"]
    torch._dynamo.reset()
    meshtrace.opaque.uninstall()


def tagged(tp, tag="a", shape=(2, 4), dim=0, grad=False):
    return Tagged.from_local(torch.ones(shape), tp, [Shard(dim)], tag=tag).requires_grad_(grad)


def kind(tensor):
    return type(tensor), getattr(tensor, "tag", None)


def compiled(fn, **options):
    return torch.compile(fn, backend="aot_eager", fullgraph=True, **options)


def test_dispatch_sees_every_op_and_none_of_a_plain_dtensor(tp):
    seen = []

    class Logged(DTensorBase):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_dispatch__(func, types, args, kwargs)

    plain = DTensor.from_local(torch.ones(2, 4), tp, [Shard(0)])
    x = Logged.from_dtensor(plain).requires_grad_()
    assert type(plain + plain) is DTensor and not seen
    loss = (plain * x).sin().t().sum()
    assert seen == [aten.mul.Tensor, aten.sin.default, aten.t.default, aten.sum.default]
    loss.backward()
    assert aten.cos.default in seen and type(x.grad) is Logged


def test_own_dispatcher_gives_its_handlers_rules_and_methods(tp):
    class Counting(OpDispatcher):
        calls = 0

        def unwrap_to_op_info(self, *args):
            self.calls += 1
            return super().unwrap_to_op_info(*args)

    class Own(DTensorBase):
        _op_dispatcher = Counting()

    def partial(schema):
        spec = schema.args_schema[0]
        return OutputSharding(DTensorSpec(spec.mesh, (Partial(),), spec.tensor_meta))

    Own._op_dispatcher._custom_op_handlers[aten.neg.default] = lambda op, args, kw: args[0] * 7
    Own._op_dispatcher.sharding_propagator.register_sharding_prop_rule(aten.abs.default, partial)
    plain = DTensor.from_local(torch.ones(2, 4), tp, [Replicate()])
    x = Own.from_dtensor(plain.clone())
    assert type(-x) is Own and (-x).to_local()[0, 0] == 7 and (-plain).to_local()[0, 0] == -1
    assert x.abs().placements == (Partial(),) and plain.abs().placements == (Replicate(),)
    before = Own._op_dispatcher.calls
    assert (x.sum(0).shape, x.sum(1).shape, torch.cat([x, x]).shape) == ((4,), (2,), (4, 4))
    assert x.add_(1) is x and type(x.t()) is Own
    assert Own._op_dispatcher.calls == before + 5
    assert compiled(lambda t: -t)(x).to_local()[0, 0] == 14


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + 1,
        lambda x: x.to_dtensor() * x,
        lambda x: x.view(4, 2, 2),
        lambda x: x.split(2, 1)[1],
        lambda x: x.max(1).values,
        lambda x: x.argmax(1),
        lambda x: torch.cat([x, x], 1),
        lambda x: x.double(),
        lambda x: x.redistribute(placements=[Replicate()]),
        nn.Parameter,
        copy.deepcopy,
        lambda x: copy.deepcopy(nn.ParameterList([nn.Parameter(x)]))[0],
    ],
)
def test_type_and_state_survive(tp, fn):
    assert kind(fn(tagged(tp))) == (Tagged, "a")
    assert type(fn(Mine.from_local(torch.ones(2, 4), tp, [Shard(0)]))) is Mine


def test_in_place_ops_keep_the_object_and_update_its_spec(tp):
    x = tagged(tp, shape=(1, 2, 4), dim=1)
    view = x[0]
    assert x.add_(tagged(tp, "b", (1, 2, 4), 1)) is x and view.to_local()[0, 0] == 2
    assert x.squeeze_(0) is x and kind(x) == (Tagged, "a")
    assert (x.shape, x._spec.shape, x.to_local().shape) == ((4, 4), (4, 4), (2, 4))
    assert x.placements == (Shard(0),) and x.t_().placements == (Shard(1),)
    assert x.unsqueeze_(2).shape == x._spec.shape == (4, 4, 1)
    out = tagged(tp, "out")
    assert torch.add(tagged(tp), 2, out=out) is out and out.tag == "out"
    assert out.to_local()[0, 0] == 3


def test_state_is_merged_by_element_and_by_the_hook(tp):
    class Joined(Tagged):
        @classmethod
        def merge_state(cls, func, operands):
            return {"tag": "".join(t.tag for t in operands)}

    a, b = tagged(tp), tagged(tp, "b")
    results = torch._foreach_mul([a, b, a.to_dtensor()], 2.0)
    assert list(map(kind, results)) == [(Tagged, "a"), (Tagged, "b"), (DTensor, None)]
    assert kind(b + a) == (Tagged, "b") and kind(a + Joined.from_dtensor(b)) == (Joined, "ab")


@pytest.mark.parametrize("prepare", [lambda fn: fn, compiled])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sin(),
        lambda x: x.to_local(),
        lambda x: x.full_tensor(),
        lambda x: x.redistribute(x.device_mesh, [Replicate()]),
    ],
)
def test_gradients_keep_type_and_state(tp, prepare, fn):
    x = nn.Parameter(tagged(tp))
    prepare(fn)(x).sum().backward()
    assert kind(x.grad) == (Tagged, "a")
    torch.optim.SGD([x], 0.1, momentum=0.9, foreach=True).step()
    assert kind(x) == (Tagged, "a")


def test_compile_guards_on_state(tp):
    graphs = []
    double = compiled(lambda x: x * 2)
    counted = torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)
    for tag in "aba":
        assert kind(double(tagged(tp, tag))) == kind(counted(tagged(tp, tag))) == (Tagged, tag)
    assert len(graphs) == 2


def test_compiled_code_makes_subclasses_and_reads_state(tp):
    def fn(local):
        x = Tagged.from_local(local, tp, [Shard(0)], tag="made") + 1
        return x * len(x.tag), Mine.from_dtensor(x)

    x, mine = compiled(fn)(torch.ones(2))
    assert kind(x) == (Tagged, "made") and type(mine) is Mine and x.to_local()[0] == 8


def test_compile_with_dynamic_sizes_and_another_tangent(tp):
    fn = compiled(lambda x: x * 2, dynamic=True)
    for width in (3, 5):
        x = tagged(tp, shape=(2, width), grad=True)
        fn(x).backward(tagged(tp, "other", (2, width)))
        assert type(x.grad) is Tagged and x.grad.shape == (4, width)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_type_and_state(tp, strict):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(tagged(tp, "weight"))

        def forward(self, local, x):
            made = Tagged.from_local(local, tp, [Shard(0)], tag="made") + 1
            moved = (x * 2).redistribute(tp, [Replicate()])
            return self.weight * x, moved, made, Mine.from_dtensor(x), x.to_dtensor(), x.to_local()

    args = torch.ones(2), tagged(tp)
    module = meshtrace.export(Model(), args, strict=strict).module()
    expected = [(Tagged, "weight"), (Tagged, "a"), (Tagged, "made"), (Mine, None), (DTensor, None)]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert list(map(kind, module(*args))) == [*expected, (torch.Tensor, None)]


def test_lowering_keeps_what_dispatch_does(tp):
    class Swapped(DTensorBase):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            func = aten.cos.default if func is aten.sin.default else func
            return super().__torch_dispatch__(func, types, args, kwargs)

    x = Swapped.from_local(torch.zeros(2), tp, [Shard(0)])
    lowered = meshtrace.lower(meshtrace.export(lambda t: t.sin(), (x,)))
    assert lowered.module()(torch.zeros(2)).tolist() == [1, 1]


def test_export_runs_an_overridden_method_once(tp):
    class Scaled(DTensorBase):
        def redistribute(self, *args, **kwargs):
            return super().redistribute(*args, **kwargs) * 2

    x = Scaled.from_local(torch.ones(2), tp, [Replicate()])
    module = meshtrace.export(lambda t: t.full_tensor(), (x,)).module()
    assert module(x).tolist() == x.full_tensor().tolist() == [2, 2]


def test_mistakes_are_explained(tp):
    x = tagged(tp)
    for message, mistake in {
        "has no state 'tog'": lambda: Tagged.from_dtensor(x, tog=1),
        "hashable and no tensor": lambda: Tagged.from_dtensor(x, tag=torch.ones(1)),
        "takes a DTensor": lambda: Mine.from_dtensor(torch.ones(1)),
        "a Tagged and a Mine": lambda: x + Mine.from_dtensor(x),
        "class default": lambda: type("Bad", (DTensorBase,), {"declared_state": ("unit",)}),
        "uses that name": lambda: type("Bad", (DTensorBase,), {"declared_state": ("shape",)}),
    }.items():
        with pytest.raises(UsageError, match=message):
            mistake()


def test_values_and_gradients_on_gloo():
    def on_rank(mesh):
        class Marked(DTensorBase):
            declared_state = ("tag",)
            tag = None

        dispatcher = OpDispatcher()

        class Own(Marked):
            _op_dispatcher = dispatcher

        def sharded(x, up, down):
            hidden = (type(up).from_local(x, mesh, [Replicate()], tag="t") @ up).tanh()
            return (hidden @ down).redistribute(mesh, [Replicate()]).to_local()

        torch.manual_seed(0)
        whole = [torch.randn(size, requires_grad=True) for size in ((3, 4), (4, 6), (6, 4))]
        expected = (whole[0] @ whole[1]).tanh() @ whole[2]
        expected.square().sum().backward()
        traced = torch.compile(sharded, backend="aot_eager", fullgraph=True)
        for cls, fn in ((Marked, sharded), (Own, sharded), (Marked, traced)):
            x = whole[0].detach().requires_grad_()
            shards = (distribute_tensor(whole[i].detach(), mesh, [Shard(2 - i)]) for i in (1, 2))
            weights = [nn.Parameter(cls.from_dtensor(shard, tag="t")) for shard in shards]
            result = fn(x, *weights)
            result.square().sum().backward()
            assert all((type(w.grad), w.grad.tag) == (cls, "t") for w in weights)
            gradients = [x.grad, *(w.grad.full_tensor() for w in weights)]
            torch.testing.assert_close([result, *gradients], [expected, *(t.grad for t in whole)])
        args = (x.detach(), *(w.detach() for w in weights))
        with torch.no_grad():
            torch.testing.assert_close(meshtrace.export(sharded, args).module()(*args), expected)
        return True

    assert meshtrace.run(on_rank, {"tp": 2}) == [True, True]


def test_trace_sees_the_collectives_of_a_subclass():
    def collectives(subclass):
        @meshtrace.program({"tp": 2})
        def program(mesh):
            class Traced(DTensorBase):
                pass

            def step(x, w):
                return (x @ w).relu().redistribute(mesh, [Replicate()]).to_local().sum()

            cls = Traced if subclass else DTensor
            x, w = (cls.from_local(torch.ones(4, 4), mesh, [Shard(dim)]) for dim in (1, 0))
            return step, (x, nn.Parameter(w))

        trace = meshtrace.trace(program)
        return trace.collectives(), [finding.code for finding in trace.findings]

    (found, findings), (expected, plain_findings) = collectives(True), collectives(False)
    assert found and findings == plain_findings
    assert [(c.kind, c.inputs) for c in found] == [(c.kind, c.inputs) for c in expected]


UNGUARDED = """
import os, torch, torch.distributed as dist
from torch._dynamo.variables.builder import VariableBuilder
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
look = lambda: [dict(vars(owner)) for owner in (DTensor, VariableBuilder, DTensor._op_dispatcher)]
before = look()
from meshtrace.sharding.subclass import DTensorBase
class Mine(DTensorBase): pass
assert look() == before
os.environ["MESHTRACE_SKIP_PATCHES"] = "subclass-state"
class Tagged(DTensorBase): declared_state, tag = ("tag",), None
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
mesh = init_device_mesh("cpu", (2,))
fn = torch.compile(lambda x: x * 2, backend="aot_eager", fullgraph=True)
print(*(fn(Tagged.from_local(torch.ones(2), mesh, tag=tag)).tag for tag in "ab"))
"""


def test_import_changes_nothing_and_state_is_stale_without_the_patch():
    done = subprocess.run([sys.executable, "-c", UNGUARDED], capture_output=True, text=True)
    assert done.stdout == "a a\n", done.stderr


@pytest.mark.parametrize("to_plain", [False, True])
@pytest.mark.parametrize("written", ["saved source", "source used later", "untracked source"])
def test_a_write_through_a_cast_is_refused_as_through_a_view(tp, written, to_plain):
    cast = Mine.to_dtensor if to_plain else Mine.from_dtensor
    x = (Mine if to_plain else DTensor).from_local(torch.ones(2), tp, [Shard(0)])
    weight = x.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="inplace"):
        if written == "saved source":
            loss = cast(weight.exp()).mul_(2)
        elif written == "source used later":
            cast(source := weight * 1).mul_(2)
            loss = source * source
        else:
            loss = cast(x) * weight
            x.mul_(5)
        loss.sum().backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compile", [lambda fn: fn, compiled])
def test_casts_in_every_grad_mode(tp, mode, compile):
    forget_decisions()  # One cached for another slice of the mesh would break torch's compile.
    x = DTensor.from_local(torch.ones(2), tp, [Shard(0)]).requires_grad_()
    with mode():
        y = compile(lambda x: Tagged.from_dtensor(x, tag="a") * 3)(x)
        plain = y.to_dtensor()
    assert kind(y) == (Tagged, "a") and kind(plain) == (DTensor, None)
    assert plain.to_local().tolist() == [3, 3] and type(x) is DTensor
    if mode is torch.enable_grad:
        plain.to_local().sum().backward()
        assert type(x.grad) is DTensor and x.grad.to_local().tolist() == [3, 3]
