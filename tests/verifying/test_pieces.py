"""Weights and masters that are cut by hand are put in their places, or said to be left out."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import meshtrace
from meshtrace.verifying.parts import Part
from meshtrace.verifying.pieces import place_pieces
from meshtrace.verifying.quantities import Quantity
from meshtrace.verifying.records import Record, Start, Whole
from tests.builders import codes
from tests.real_runs import job_of


def padded(places, multiple):
    return F.pad(places.flatten(), (0, -places.numel() % multiple), value=-1)


#: Each gives a rank's pieces of the numbered weights. -1 is padding.
LAYOUTS = {
    "flat": lambda ws, r, n: [padded(torch.cat([w.flatten() for w in ws]), n).chunk(n)[r]],
    "each": lambda ws, r, n: [padded(w, n).chunk(n)[r] for w in ws],
    "each, joined": lambda ws, r, n: [torch.cat([padded(w, n).chunk(n)[r] for w in ws])],
    "aligned, backwards": lambda ws, r, n: [
        torch.cat([padded(w, 8 * n) for w in ws[::-1]]).chunk(n)[r]
    ],
    "columns": lambda ws, r, n: [w.tensor_split(n, -1)[r] for w in ws],
    "strided": lambda ws, r, n: [w.flatten()[r::n] for w in ws],
    "owners": lambda ws, r, n: ws[r::n],
    "replicas": lambda ws, r, n: [padded(w, k := 2 + n % 2).chunk(k)[r % k] for w in ws],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_value_is_misplaced_and_each_that_is_left_out_is_counted(layout, dtype):
    """Each element's gradient is its own number, which tells where it belongs."""
    for seed in range(12):
        rng, world = random.Random(seed), 2 + seed % 3
        torch.manual_seed(seed)
        sizes = [rng.randint(3, 40) for _ in range(4)]
        makers = [torch.zeros, torch.ones, torch.randn]
        weights = [
            each.to(dtype).float()
            for n in sizes
            for each in (torch.randn(n, 48), rng.choice(makers)(n))
        ]
        values = F.pad(torch.cat([each.flatten() for each in weights]), (0, 1))
        numbers = torch.arange(len(values) - 1).split([each.numel() for each in weights])
        numbers = [each.view_as(weight) for each, weight in zip(numbers, weights, strict=True)]

        whole, records = Whole(), [Record() for _ in range(world)]
        is_alike = seed % 2 and layout != "replicas"
        for name, at in enumerate(LAYOUTS[layout](numbers, 0, 1) if is_alike else numbers):
            whole.starts[str(name)] = Start("weight", None, values[at])
            whole.values[Quantity("gradient", str(name), 1)] = at + 1.0
        for rank, record in enumerate(records):
            for name, at in enumerate(LAYOUTS[layout](numbers, rank, world)):
                record.starts[str(name)] = Start("weight", None, Part.of(values[at]))
                record.values[Quantity("gradient", str(name), 1)] = Part.of(at + 1.0)
        placed = place_pieces(records, [list(r.starts) for r in records], whole, list(whole.values))

        found = set()
        for quantity, held in placed.held.items():
            for part in held.values():
                assert part.values.equal(part.cut_from(whole.values[quantity])), seed
                found.update(part.values.tolist())
        left_out = sum(gap.detail[0] for gap in placed.gaps)
        assert len(found - {0}) + left_out == len(values) - 1
        if dtype is torch.float32 or layout != "strided":
            assert left_out <= sum(sizes) + 0.05 * len(values), seed


@pytest.mark.parametrize(
    ("arguments", "found"),
    [("each bf16", []), ("sum", ["wrong-gradient"]), ("owners", ["partly-compared"])],
)
def test_a_jobs_masters(arguments, found):
    trace = meshtrace.verify(job_of(2, "masters.py", *arguments.split(), steps=1), "eager")
    assert codes(trace) == found


@pytest.mark.parametrize(
    ("kind", "factor"), [("captured", 1), ("parameter", 1), ("hidden", 1), ("hidden", 2)]
)
def test_a_programs_masters(kind, factor):
    @meshtrace.program({"dp": 2}, compile="manual", backward=False)
    def program(mesh):
        layer, count, rank = nn.Linear(4, 4, bias=False), mesh.size(), mesh.get_rank()
        rows = torch.randn(4, 4).chunk(count)[rank]
        master = layer.weight.detach().flatten().chunk(count)[rank].clone()
        master = nn.Parameter(master) if kind == "parameter" else master
        optimizer, held = torch.optim.Adam([master]), None if kind == "hidden" else master

        def step(_):
            layer(rows).square().mean().backward()
            (own,) = optimizer.param_groups[0]["params"]
            own.grad = torch.empty_like(own)
            dist.reduce_scatter_tensor(own.grad, layer.weight.grad.flatten())
            own.grad /= max(count // factor, 1)
            optimizer.step()
            dist.all_gather_into_tensor(layer.weight.data.view(-1), own.detach())

        return step, (held,)

    assert codes(meshtrace.verify(program, "eager")) == ["wrong-gradient"] * (factor != 1)


FSDP = """
    from torch.distributed.fsdp import FullyShardedDataParallel
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)).cuda()
    x = torch.randn(4, 4).chunk(world)[rank].cuda()
    {}
    optimizer = torch.optim.Adam({})
    for _ in range(3):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
EVALUATED = "fully_shard(model[0]); torch.no_grad()(fully_shard(model))(x)"


@pytest.mark.parametrize(
    ("sharding", "weights", "said"),
    [
        ("model = FullyShardedDataParallel(model)", "model.parameters()", None),
        (EVALUATED, "model.parameters()", "shape [3, 4] whose memory was freed"),
        (f"{EVALUATED}; model.reshard()", "model.parameters()", None),
        ("old = list(model.parameters()); fully_shard(model)", "old", "nothing is trained"),
    ],
)
def test_the_weights_that_fsdp_leaves_to_an_optimizer(sharding, weights, said, script):
    trace = meshtrace.verify(job_of(2, script(FSDP.format(sharding, weights)), steps=2), "eager")
    assert [(each.code, said in each.message) for each in trace.findings] == (
        [("not-compared", True)] if said else []
    )
