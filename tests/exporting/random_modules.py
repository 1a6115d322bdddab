"""Seeded random modules, plain and parallel. Some of them raise, and that is meant."""

import random

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from tests.exporting.cases import put


class Pending(Partial):
    """A placement of a user's own."""


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().amax()
    return x / (1 + scale)


#: Each takes a [4, 6] tensor, the module and a random choice, and gives a [4, 6] tensor or raises.
ANY = [
    lambda x, m, n: x @ m.weight,
    lambda x, m, n: nn.functional.linear(x, m.weight, m.bias),
    lambda x, m, n: nn.functional.layer_norm(x, (6,), m.bias),
    lambda x, m, n: x.softmax(n % 2),
    lambda x, m, n: x.tanh() + x.sum(n % 2, keepdim=True),
    lambda x, m, n: x.reshape([(24,), (2, 12), (3, 8), (2, 2, 6)][n % 4]).reshape(4, 6),
    lambda x, m, n: x.contiguous().view([(24,), (3, 8), (4, 2, 3), (5, 5)][n % 4]).reshape(4, 6),
    lambda x, m, n: torch.cat(x.chunk(2, n % 2)[::-1], n % 2),
    lambda x, m, n: x.t().sin().t(),
    lambda x, m, n: x + x[n % 6],
    lambda x, m, n: x * m.count.add_(1),
    lambda x, m, n: without_gradient(x),
]
PLAIN = [
    lambda x, m, n: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    lambda x, m, n: torch.vmap(torch.cumsum, (0, None))(x, 0),
]
PARALLEL = [
    lambda x, m, n: x.redistribute(placements=[[Shard(0), Shard(1), Replicate()][n % 3]]),
    lambda x, m, n: DTensor.from_local(x.to_local() * 2, x.device_mesh, x.placements),
    lambda x, m, n: DTensor.from_local(x.full_tensor(), x.device_mesh, [Pending()]).redistribute(
        placements=[Replicate()]
    ),
]


class Random(nn.Module):
    """The seed also decides whether it is parallel, and whether it gathers what it returns."""

    def __init__(self, seed, mesh):
        super().__init__()
        draw = random.Random(seed)
        torch.manual_seed(seed)
        is_parallel, self.gathers = seed % 3 > 0, seed % 3 == 2

        def placed(*shape):
            placement = draw.choice([Replicate(), *map(Shard, range(len(shape)))])
            return put(torch.randn(shape), mesh, placement) if is_parallel else torch.randn(shape)

        self.weight, self.bias = nn.Parameter(placed(6, 6)), nn.Parameter(placed(6))
        self.register_buffer("count", placed(6))
        choices = ANY + (PARALLEL if self.gathers else [] if is_parallel else PLAIN)
        self.steps = [(draw.choice(choices), draw.randrange(12)) for _ in range(draw.randint(2, 4))]
        self.example = (placed(4, 6),)

    def forward(self, x):
        for step, choice in self.steps:
            x = step(x, self, choice)
        return whole(x) if self.gathers else x
