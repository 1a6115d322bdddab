"""What a graph or a file cannot hold is refused, with its place. Each has a twin that is kept."""

import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate

import meshtrace
from meshtrace import UsageError
from tests.exporting import cases
from tests.exporting.cases import ONE_D
from tests.exporting.trainables import Weighted


class Shifted(nn.Module):
    def __init__(self, mesh, number, slope, persistent=False):
        super().__init__()
        self.mlp, self.number = cases.mlp(mesh).module, number
        self.register_buffer("slopes", torch.full((4,), float(slope)), persistent)

    def forward(self, x):
        return self.mlp(x) * self.slopes + self.number


def test_what_differs_between_real_ranks_is_refused_by_save_and_by_load(tmp_path):
    def on_rank(mesh):
        rank, x, said = mesh.get_rank(), torch.ones(3, 4), []
        for given in [(0, 1), (rank, 1), (1, rank), (1, rank, True)]:
            module = Shifted(mesh, *given)
            program = meshtrace.export(module, (x,))
            try:
                meshtrace.save(program, tmp_path / f"{rank}")
            except UsageError as error:
                said.append(str(error))
        dist.barrier()
        assert torch.equal(meshtrace.load(tmp_path / "0", mesh, module.state_dict())(x), module(x))

        # Rank 1 exports only once rank 0 has saved.
        module, x = Shifted(mesh, rank, 1), torch.ones(9, 4)
        if rank == 0:
            meshtrace.save(meshtrace.export(module, (x,)), tmp_path / "early")
        dist.barrier()
        if rank == 1:
            meshtrace.export(module, (x,))
            with pytest.raises(UsageError, match=r"another rank's: .*aten\.add.* at .*refused\.py"):
                meshtrace.load(tmp_path / "early", mesh, module.state_dict())
        return said

    for number, constant in meshtrace.run(on_rank, ONE_D):
        assert "aten.add.Tensor at tests/exporting/test_right_or_refused.py:" in number
        assert "the constant slopes differs between rank" in constant


class AsksForItsRank(nn.Module):
    def __init__(self, mesh, use):
        super().__init__()
        self.mlp, self.use = cases.mlp(mesh).module, use
        place = mesh.get_local_rank("tp")
        self.first = 4 * place
        self.register_buffer("slopes", torch.ones(4) * place, persistent=use != "buffer")

    def forward(self, x):
        return self.mlp(x) * self.slopes


class UsesItsRank(AsksForItsRank):
    def forward(self, x):
        return super().forward(x) + self.first


def test_with_no_peer_to_ask_the_constructor_is_read(mesh, tmp_path):
    def save(module):
        meshtrace.save(meshtrace.export(module, (torch.ones(3, 4),)), tmp_path / "p")

    with pytest.raises(UsageError, match=r"refused\.py:\d+ computes first from its rank"):
        save(UsesItsRank(mesh, ""))
    with pytest.raises(UsageError, match=r"refused\.py:\d+ computes slopes from its rank"):
        save(AsksForItsRank(mesh, "buffer"))
    assert not (tmp_path / "p").exists()
    save(AsksForItsRank(mesh, ""))


def counts(self, x):
    self.calls += 1
    return x * self.calls


def remembers(self, x):
    result, self.last = x + self.last, x.detach()
    return result


def starts(self, x):
    result, self.calls = (x if self.calls else -x), True
    return result


def grows(self, x):
    self.seen = torch.cat([self.seen, x.detach()])
    return x + self.seen.sum()


def counts_inside(self, x):
    self.statistics.calls += 1
    return x * self.statistics.calls


def caches(self, x):
    if self.calls < len(x):
        self.calls, self.last = len(x), torch.arange(len(x)).float()
    return x + self.last


def only_keeps(self, x):
    self.last = x.detach()
    return x * 2


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.filterwarnings("ignore:.*(assigned during export|side effects)")
def test_state_in_python_is_refused_unless_each_call_does_the_same(strict, monkeypatch):
    def exported(fn):
        module = Weighted(fn)
        module.calls, module.last = 0, torch.zeros(2)
        module.statistics = types.SimpleNamespace(calls=0)
        module.register_buffer("seen", torch.zeros(1))
        return meshtrace.export(module, (torch.ones(2),), strict=strict).module()

    for fn, name in [(counts, "calls"), (remembers, "last"), (starts, "calls"), (grows, "seen")]:
        with pytest.raises(UsageError, match=f"changes {name},"):
            exported(fn)
    with pytest.raises(UsageError, match="changes statistics,"):
        exported(counts_inside)
    assert exported(caches)(torch.ones(2)).tolist() == [1, 2]
    assert exported(only_keeps)(torch.ones(2)).tolist() == [2, 2]


KEPT = []


def keeps_a_gradient(self, x):
    (y := x * self.w).register_hook(lambda gradient: KEPT.append(gradient.norm()))
    return y


def sets_an_attribute(self, x):
    (y := x * self.w).register_hook(lambda gradient: setattr(self, "was_called", True))
    return y


def reads_a_value(self, x):
    (y := x * self.w).register_hook(lambda gradient: -gradient if gradient.sum() > 0 else None)
    return y


def reads_a_later_tensor(self, x):
    (y := x * self.w).register_hook(lambda gradient: gradient * later)
    later = y.sin()
    return later


def hooks_in_each_call(self, x):
    self.w.register_hook(torch.neg)
    return x * self.w


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (keeps_a_gradient, r"refused\.py:\d+ .* keeps a tensor in a Python variable"),
        (sets_an_attribute, r"refused\.py:\d+ .* sets was_called"),
        (reads_a_value, r"refused\.py:\d+ .* cannot be traced"),
        (reads_a_later_tensor, "reads_a_later_tensor.* computes only later"),
        (hooks_in_each_call, r"refused\.py:\d+ gives a parameter one more hook"),
    ],
)
def test_a_backward_that_no_graph_can_hold(fn, reason):
    with pytest.raises(UsageError, match=reason):
        meshtrace.export(Weighted(fn, w=torch.ones(2)), (torch.ones(2),), training=True)


def test_hooks_that_only_a_file_would_lack(mesh, tmp_path):
    def refused(hook_up, reason, *, afterwards=False):
        module, x = Weighted(lambda self, x: x * self.w, w=torch.ones(2)), torch.ones(2)
        _held = afterwards or hook_up(module.w)
        program = meshtrace.export(module, (x,), training=True)
        _held = hook_up(module.w) if afterwards else _held
        with pytest.raises(UsageError, match=reason):
            meshtrace.save(program, tmp_path / "p", mesh)
        program.module()(x).sum().backward()
        assert module.w.grad.tolist() == [-1, -1]

    def on_the_node(weight):
        node = weight.view_as(weight).grad_fn.next_functions[0][0]
        node.register_hook(lambda *_: weight.grad.neg_() is None or None)
        return node

    def past_its_argument(weight):
        weight.register_post_accumulate_grad_hook(lambda _: weight.grad.neg_() is None or None)

    refused(on_the_node, "w has the hook .* on its AccumulateGrad node")
    refused(past_its_argument, "w has the hook .*, whose backward")
    refused(lambda w: w.register_hook(lambda g: -g * w), "shares its memory with w")
    refused(lambda w: w.register_hook(torch.neg), "since it was exported", afterwards=True)


def test_a_gradient_with_other_placements_than_in_the_export(mesh):
    def gradient(*, redistributes, is_exported):
        def clipped(given):
            given = given.redistribute(placements=[Replicate()]) if redistributes else given
            return DTensor.from_local(given.to_local().clamp(max=0.5), mesh["tp"], given.placements)

        def forward(self, x):
            (weight := self.w * 2).register_hook(clipped)
            return x * weight.to_local(grad_placements=[Partial()])

        module = Weighted(forward, w=cases.put(torch.ones(2), mesh["tp"], Replicate()))
        x = torch.ones(2)
        run = meshtrace.export(module, (x,), training=True).module() if is_exported else module
        run(x).sum().backward()
        return module.w.grad.to_local().tolist()

    with pytest.raises(UsageError, match="Redistribute the gradient"):
        gradient(redistributes=False, is_exported=True)
    eager = gradient(redistributes=True, is_exported=False)
    assert gradient(redistributes=True, is_exported=True) == eager
