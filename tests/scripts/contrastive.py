"""One global batch of two views, shared out by chunk, and a loss over the gathered features.

Its arguments choose how the features are gathered, which loss is taken, and how views are fed.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

has = set(sys.argv).__contains__
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, own):
        whole = own.new_empty(world * len(own), *own.shape[1:])
        dist.all_gather_into_tensor(whole, own.contiguous())
        return whole

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous().clone()
        dist.all_reduce(gradient)
        return gradient.chunk(world)[rank]


def gathered(own):
    if has("function"):
        return Gather.apply(own)
    if has("put-back") or has("detached") or not own.requires_grad:
        if world == 1:
            return own
        parts = [torch.zeros_like(own) for _ in range(world)]
        dist.all_gather(parts, own.contiguous())
        if has("put-back"):
            parts[rank] = own
        return torch.cat(parts)
    return torch.cat(torch.distributed.nn.all_gather(own))


def written_over(a, b, _):
    """A rank has its own rows of the logits, so the indices depend on the number of ranks."""
    logits = torch.cat([a, b]) @ torch.cat([gathered(a), gathered(b)]).T / 0.5
    places = torch.arange(len(a), device="cuda") + rank * len(a)
    itself = torch.cat([places, places + world * len(a)])
    logits[torch.arange(len(logits)), itself] = -1e9
    return F.cross_entropy(logits, itself.roll(len(a)))


def own_first(a, b, _):
    """A rank puts its own features before the others', so each has the same labels."""
    logits = a @ gathered(b).roll(-rank * len(b), 0).T / 0.5
    return F.cross_entropy(logits, torch.tensor(list(range(len(a))), device="cuda"))


def supervised(a, b, classes):
    is_alike = (classes[:, None] == gathered(classes)[None]).float()
    chances = (a @ gathered(b).T / 0.5).log_softmax(1)
    return -((chances * is_alike).sum(1) / is_alike.sum(1)).mean()


losses = (written_over, own_first, supervised)
loss_of = next(each for each in losses if has(each.__name__))
torch.manual_seed(0)
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = torch.Generator().manual_seed(1 + rank * has("own-seed"))
for _ in range(4):
    images, classes = torch.randn(8, 8, generator=data), torch.randint(3, (8,), generator=data)
    views = [images + 0.1 * torch.randn(8, 8, generator=data) for _ in range(2)]
    first, second, classes = (each.chunk(world)[rank].cuda() for each in (*views, classes))
    if has("own-classes"):
        classes = torch.randint(50, classes.shape, device="cuda")
    if has("together"):
        a, b = F.normalize(model(torch.cat([first, second]))).chunk(2)
    else:
        a, b = F.normalize(model(first)), F.normalize(model(second))
    loss_of(a, b, classes).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
