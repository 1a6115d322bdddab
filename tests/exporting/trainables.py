"""Modules to train through an export. Each is built twice, and the second trains eagerly."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

from tests.exporting import cases
from tests.exporting.cases import put


class Weighted(nn.Module):
    def __init__(self, fn, **weights):
        super().__init__()
        self.fn = fn
        for name, value in weights.items():
            setattr(self, name, value if isinstance(value, nn.Module) else nn.Parameter(value))

    def forward(self, x):
        return self.fn(self, x)


def tensor_parallel(mesh):
    return cases.mlp(mesh).module, torch.randn(3, 4, requires_grad=True)


def uneven_shards(mesh):
    return cases.uneven_mlp(mesh).module, torch.randn(3, 4, requires_grad=True)


def sequence_parallel(mesh):
    module = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(module, mesh["tp"], plan), torch.randn(2, 3, 4) + mesh.get_rank()


def two_axes(mesh):
    def forward(self, x):
        rows = DTensor.from_local(x, mesh, [Shard(0), Replicate()])
        return (rows @ self.weight).tanh().full_tensor()

    module = Weighted(forward, weight=put(torch.randn(5, 7), mesh, Shard(0), Shard(1)))
    return module, (torch.randn(3, 5) + mesh.get_local_rank("dp")).requires_grad_()


def gradient_placements(mesh):
    """Each rank uses the whole weight on rows of its own, so its gradient is a partial sum."""
    tp = mesh["tp"]

    def forward(self, x):
        local = x @ self.weight.full_tensor(grad_placements=[Partial()])
        local = local + self.bias.to_local(grad_placements=[Partial()])
        total = DTensor.from_local(local.sum(0), tp, [Partial()], grad_placements=[Partial()])
        return total.full_tensor().square()

    weight, bias = put(torch.randn(4, 3), tp, Shard(0)), put(torch.randn(3), tp, Replicate())
    return Weighted(forward, weight=weight, bias=bias), torch.randn(2, 4) + mesh.get_rank()


def mixed_precision(mesh):
    tp, half = mesh["tp"], torch.bfloat16

    def forward(self, x):
        weight = self.weight.redistribute(
            tp, [Replicate()], forward_dtype=half, backward_dtype=half
        )
        hidden = x.to(half) @ weight.to_local(grad_placements=[Partial()])
        with torch.autocast("cpu", half):
            return self.head(hidden.float()).float()

    weight, head = put(torch.randn(4, 4), tp, Shard(0)), cases.mlp(mesh).module
    return Weighted(forward, weight=weight, head=head), torch.randn(9, 4) * (1 + mesh.get_rank())


def tied_and_frozen(mesh):
    module = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 4), nn.Linear(4, 6, bias=False))
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate()),
        "2": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(module, mesh["tp"], plan)
    module[2].weight = module[0].weight
    module[1].bias.requires_grad_(False)
    return module, torch.tensor([[0, 5, 3]])


@torch.library.custom_op("trainables::halve_gradient", mutates_args=())
def halve_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


halve_gradient.register_fake(torch.empty_like)
halve_gradient.register_autograd(lambda ctx, gradient: gradient / 2)


def ways_that_export_keeps(mesh):
    """The correct twins of what ``test_training`` sees refused."""

    def forward(self, x):
        with torch.no_grad():
            scale = self.mlp(x).abs().mean()
        y = checkpoint(self.mlp, x, use_reentrant=False)
        y = halve_gradient(y) * scale + y.detach() * y
        return funcol.all_reduce(self.norm(y), "sum", mesh["tp"])

    return Weighted(forward, mlp=cases.mlp(mesh).module, norm=nn.BatchNorm1d(4)), torch.randn(3, 4)


def teacher_under_autocast(mesh):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16), torch.autocast("cpu", cache_enabled=False):
            with torch.no_grad():
                target = self.teacher(x)
            return self.student(x) - target

    student, x = tensor_parallel(mesh)
    return Weighted(forward, teacher=nn.Linear(4, 4), student=student), x


class CopyToRanks(torch.autograd.Function):
    """Megatron's f: nothing in the forward, an all_reduce in the backward."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous()
        dist.all_reduce(gradient, group=ctx.group)
        return gradient, None


class SumOverRanks(torch.autograd.Function):
    """Megatron's g, the other way round."""

    @staticmethod
    def forward(ctx, x, group):
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Gate(torch.autograd.Function):
    """It has a context of its own, several results, and a backward that writes to what it saved."""

    @staticmethod
    def forward(x, weight, scale):
        return (x * weight).sigmoid() * scale, x.argmax(-1), x.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0] * 1, inputs[1])
        ctx.scale = inputs[2]

    @staticmethod
    def backward(ctx, gradient, _, other):
        x, weight = ctx.saved_tensors
        return gradient * weight * ctx.scale + other, x.mul_(gradient).sum(0), None


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def megatron_style(mesh):
    group, rank = mesh.get_group("tp"), mesh.get_local_rank("tp")
    copy_to_ranks = CopyToRanks.apply

    def forward(self, x):
        hidden, _, other = Gate.apply(copy_to_ranks(x, group) @ self.up, self.gate, 1.5)
        DoubleInPlace.apply(hidden := hidden + other)
        return SumOverRanks.apply(hidden @ self.down, group).tanh()

    up, gate, down = (torch.randn(2, *shape)[rank] for shape in [(4, 3), (3,), (3, 4)])
    return Weighted(forward, up=up, gate=gate, down=down), torch.randn(5, 4, requires_grad=True)


def hooks(mesh):
    """On an activation, on a weight from outside, and on a weight from its first forward."""
    mask, hooked = torch.tensor([1.0, 0, 2, 3]), []

    def reduce(weight):
        dist.all_reduce(weight.grad, group=mesh.get_group("tp"))

    def forward(self, x):
        if not any(each is self.shift for each in hooked):
            self.shift.register_post_accumulate_grad_hook(reduce)
            hooked.append(self.shift)
        y, factor = self.mlp(x) * self.scale, 1
        y.register_hook(lambda gradient: gradient.flip(0) * factor)
        y.register_hook(torch.neg).remove()
        factor = 2
        return y + self.shift * x

    module = Weighted(
        forward, mlp=cases.mlp(mesh).module, scale=torch.randn(4), shift=torch.randn(4)
    )
    module.scale.register_hook(lambda gradient: gradient * mask)
    return module, torch.randn(3, 4) + mesh.get_rank()


def function_of_a_dtensor(mesh):
    class Shrink(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient / gradient.abs().max()

    def forward(self, x):
        return x @ Shrink.apply(self.weight).full_tensor()

    return Weighted(forward, weight=put(torch.randn(4, 3), mesh["tp"], Shard(0))), torch.randn(2, 4)


def weight_used_twice_under_autocast(mesh):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = self.layer(x)
            with torch.no_grad():
                scale = y.abs().mean()
            return self.layer(self.layer(y * scale)).float()

    return Weighted(forward, layer=nn.Linear(16, 16)), torch.randn(9, 16)


def rebound_buffers(mesh):
    def forward(self, x):
        self.count = self.count + 1
        y = self.inner(x) * self.inner.mean * self.count
        self.inner.mean = (self.inner.mean + x.mean()) / 2
        return y

    module = Weighted(forward, inner=cases.mlp(mesh).module)
    module.register_buffer("count", torch.zeros(()))
    module.inner.register_buffer("mean", torch.ones(()))
    return module, torch.randn(3, 4)


def map_and_scan(mesh):
    def forward(self, x):
        rows = torch._higher_order_ops.map(lambda row, w: (row * w).sin(), self.mlp(x) * 1, self.w)
        return torch._higher_order_ops.scan(lambda c, r: (c + r, (c * r).tanh()), x[0] * 0, rows)[1]

    return Weighted(forward, mlp=cases.mlp(mesh).module, w=torch.randn(4)), torch.randn(3, 4)


def flex_attention_by_heads(mesh):
    flex._validate_device = lambda *_: None  # On the CPU it refuses a backward, which it does have.

    def forward(self, x):
        q, k, v = (self.get_submodule(n)(x).view(1, 16, 1, 8).transpose(1, 2) for n in "qkv")
        mask = flex.create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 16, 16, device="cpu")
        heads = flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + (j - i) / 8, mask)
        return self.o(heads.transpose(1, 2).flatten(2))

    module = Weighted(forward, **{name: nn.Linear(16, 16) for name in "qkvo"})
    plan = {name: RowwiseParallel() if name == "o" else ColwiseParallel() for name in "qkvo"}
    return parallelize_module(module, mesh["tp"], plan), torch.randn(1, 16, 16)


class MainGradient(torch.autograd.Function):
    """Megatron's linear: it reduces while it computes, and adds a gradient to a buffer."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x, weight, total, group):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        ctx.total, ctx.group = total, group
        return x @ weight, x.sum()

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient, other):
        x, weight = ctx.saved_tensors
        work = dist.all_reduce(of_x := gradient @ weight.t(), group=ctx.group, async_op=True)
        ctx.total.add_(x.t() @ gradient)
        work.wait()
        return of_x * (1 if other is None else 2), None, None, None


def a_function_under_autocast(mesh):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            with torch.no_grad():
                scale = (x @ self.w).float().mean()
            for _ in range(2):
                x, _ = MainGradient.apply(x @ self.w, self.w, self.total, mesh.get_group("tp"))
        return x * scale + self.shift.to(torch.float64).full_tensor().float()

    module = Weighted(forward, w=torch.randn(4, 4), shift=put(torch.randn(4), mesh["tp"], Shard(0)))
    module.register_buffer("total", torch.zeros(4, 4))
    return module, torch.randn(3, 4) + mesh.get_rank()


def state_that_moves_along(mesh):
    def forward(self, x):
        self.before, self.now = self.now, x.detach().mean() + self.now
        self.count += 1
        self.plain += 1
        y = self.mlp(x) * self.count * self.plain
        y.register_hook(lambda gradient: gradient * self.now + self.before)
        return y

    module = Weighted(forward, mlp=cases.mlp(mesh).module)
    for name in ("now", "before", "count"):
        module.register_buffer(name, torch.ones(()))
    module.plain = torch.ones(())
    return module, torch.randn(3, 4)


EASY_TO_DROP = [megatron_style, hooks, weight_used_twice_under_autocast, rebound_buffers]
ON_ONE_AXIS = [
    *EASY_TO_DROP,
    function_of_a_dtensor,
    a_function_under_autocast,
    state_that_moves_along,
    teacher_under_autocast,
    tensor_parallel,
    sequence_parallel,
    gradient_placements,
    mixed_precision,
    tied_and_frozen,
    ways_that_export_keeps,
]
