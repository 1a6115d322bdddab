"""Layers that are sharded by hand with one seed on all ranks, beside replicas that look alike."""

import pytest

BY_CLASS = """
import torch.nn.functional as F
from torch.distributed.nn.functional import all_gather, all_reduce
body, head = nn.Linear(4, 4).cuda(), nn.Linear(4, 6, bias={bias}).cuda()
model = {model}
optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)
rows, labels = torch.randn(4, world, 2, 4), torch.randint(0, 6 * world, (4, world, 2))
def loss_of(logits, y):
    own = y[:, None] == torch.arange(6 * rank, 6 * rank + 6).cuda()
    logits = {margin}
    return (all_reduce(logits.exp().sum(1)).log() - all_reduce((logits * own).sum(1))).mean()
for x, y in zip(rows[:, rank].cuda(), labels[:, rank].cuda()):
    x, y = torch.cat(all_gather(model(x))), torch.cat(all_gather(y))
    loss_of({logits}, y).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
PLAIN = {"bias": False, "model": "DDP(body)", "margin": "logits", "logits": "head(x)"}
HEADS = {
    "linear": {},
    "bias": {"bias": True, "logits": "x @ head.weight.T + head.bias"},
    "margin": {"margin": "logits - 0.3 * own", "logits": "F.linear(x, F.normalize(head.weight))"},
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_that_is_sharded_by_class_is_no_replica(traced, name):
    assert not traced(BY_CLASS.format(**PLAIN | HEADS[name])).findings


def test_the_body_before_it_still_is(traced):
    (finding,) = traced(BY_CLASS.format(**PLAIN | {"model": "body"})).findings
    assert finding.message.startswith("weight differs along world after step 1 (and 1 more weight)")


BY_TOKEN = """
from torch.distributed.nn.functional import all_gather, all_reduce
model = nn.ModuleDict({{"table": nn.Embedding(8, 4), "head": nn.Linear(4, 4)}}).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for ids in torch.randint(0, 8 * world, (4, world, 6)).cuda():
    {forward}
    model.head(x).square().mean().backward()
    optimizer.step()
"""


def test_an_embedding_is_a_shard_only_if_the_ranks_share_their_tokens(traced):
    own = "ids = ids[{}] - 8 * rank; mask = (ids >= 0) & (ids < 8)"
    forward = f"{own}; x = all_reduce(model.table(ids * mask) * mask[:, None])"
    assert not traced(BY_TOKEN.format(forward=forward.format(0))).findings
    gathered = "x = torch.cat(all_gather(model.table((ids[0] + rank) % 8)))"
    for fault in (forward.format("rank"), gathered):
        (finding,) = traced(BY_TOKEN.format(forward=fault)).errors
        assert "weight differs along world" in finding.message


def test_a_norm_before_sharded_layers_is_a_replica_though_no_model_holds_them(traced):
    text = """
        torch.manual_seed(rank)
        norm, up = nn.LayerNorm(4).cuda(), nn.Linear(4, 2).cuda()
        optimizer = torch.optim.SGD([*norm.parameters(), *up.parameters()])
        torch.manual_seed(0)
        for x in torch.randn(4, 2, 4).cuda():
            (x := norm(x)).register_hook(lambda gradient: {})
            up(x).square().sum().backward()
            optimizer.step()
    """
    assert [each.code for each in traced(text.format(None)).errors] == ["replicas-diverge"]
    assert not traced(text.format("dist.all_reduce(gradient)")).errors
