"""`untrained` and `same-data`, each beside a twin that must stay quiet."""

import pytest


def only(trace):
    (finding,) = trace.findings
    return finding


TWO = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x, is_late):
        return FORWARD
net = Net().cuda()
SETUP
for step in range(20):
    net(torch.randn(2, 4).cuda(), step > 9).sum().backward()
    UPDATE
"""
BOTH, ALL = "self.head(self.body(x))", "optimizer = torch.optim.SGD(net.parameters())"
HEAD, STEP = "optimizer = torch.optim.SGD(net.head.parameters())", "optimizer.step()"
MASTERS = (
    "copies = [p.detach().clone() for p in net.parameters()]; optimizer = torch.optim.SGD(copies)"
)
INTO_MASTERS = "[setattr(c, 'grad', p.grad) for c, p in zip(copies, net.parameters())]; " + STEP
BACK = "; [p.data.copy_(c) for c, p in zip(copies, net.parameters())]"
BY_TURNS = "net.body.requires_grad_(step % 2 == 0)"
UNTRAINED = {
    "all is trained": (BOTH, ALL, STEP, None),
    "detached": ("self.head(self.body(x).detach())", ALL, STEP, "it gets no gradient"),
    "unused": ("self.head(x)", ALL, STEP, "it gets no gradient"),
    "used later": ("self.head(self.body(x) if is_late else x)", ALL, STEP, None),
    "left out": (BOTH, HEAD, STEP, "no optimizer holds it"),
    "frozen": (BOTH, f"{ALL}; net.body.requires_grad_(False)", STEP, None),
    "a teacher": ("self.head(torch.no_grad()(self.body)(x))", HEAD, STEP, None),
    "replaced": (BOTH, f"{ALL}; net.body = nn.Linear(4, 4).cuda()", STEP, "another tensor"),
    "never stepped": (
        BOTH,
        f"{HEAD}; other = torch.optim.SGD(net.body.parameters())",
        STEP,
        "never",
    ),
    "stepped seldom": (
        BOTH,
        f"{HEAD}; other = torch.optim.SGD(net.body.parameters())",
        f"{STEP}; step % 8 == 7 and other.step()",
        None,
    ),
    "masters": (BOTH, MASTERS, INTO_MASTERS + BACK, None),
    "masters never copied back": (BOTH, MASTERS, INTO_MASTERS, "It gets a gradient, but"),
    "zeroed too early": (BOTH, ALL, f"net.zero_grad(); {STEP}", "zero_grad() may come before"),
    "by hand, beside an idle optimizer": (
        BOTH,
        ALL,
        "[p.data.sub_(p.grad) for p in net.parameters()]; net.zero_grad()",
        None,
    ),
    "left out, and clamped": (
        BOTH,
        HEAD,
        f"{STEP}; [p.data.clamp_(0, 5) for p in net.body.parameters()]",
        "no optimizer holds it",
    ),
    "left out, and normalized": (
        BOTH,
        HEAD,
        f"{STEP}; [p.data.copy_(F.normalize(p.data, dim=0)) for p in net.body.parameters()]",
        "no optimizer holds it",
    ),
    "left out, and frozen by turns": (BOTH, HEAD, f"{STEP}; {BY_TURNS}", "no optimizer holds it"),
    "frozen by turns": (BOTH, ALL, f"{STEP}; {BY_TURNS}", None),
    "left out, and frozen for good": (
        BOTH,
        HEAD,
        f"{STEP}; net.body.requires_grad_(step < 5)",
        None,
    ),
    "by hand": (BOTH, "", "[p.data.sub_(p.grad) for p in net.parameters()]", None),
}


@pytest.mark.parametrize("name", UNTRAINED)
def test_untrained(traced, name):
    forward, setup, update, said = UNTRAINED[name]
    text = TWO.replace("FORWARD", forward).replace("SETUP", setup).replace("UPDATE", update)
    trace = traced(text, "--nproc-per-node 1")
    if said is None:
        assert not trace.findings
    else:
        assert only(trace).code == "untrained" and said in only(trace).message
        assert only(trace).message.startswith("body.weight does not change in 20 steps")


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("place", ["before the forward", "before the backward", "nowhere"])
def test_a_job_that_never_steps(traced, place, by_hand):
    trace = traced(f"""
        model = DDP(nn.Linear(4, 4).cuda())
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(40):
            {place == "before the forward"} and model.zero_grad()
            loss = model(torch.randn(2, 4).cuda() + rank).sum()
            {place == "before the backward"} and model.zero_grad()
            loss.backward()
            {by_hand} and [p.data.sub_(p.grad) for p in model.parameters()]
        """)
    assert ["is never called" in each.message for each in trace.findings] == [True] * (not by_hand)


@pytest.mark.parametrize("scale", ["nn.Parameter(ones).cuda()", "nn.Parameter(ones.cuda())"])
def test_a_weight_that_was_moved_before_its_module_got_it(traced, scale):
    setup = f"ones = torch.ones(4); net.scale = {scale}; {ALL}"
    text = TWO.replace("FORWARD", f"{BOTH} * self.scale").replace("SETUP", setup)
    text = text.replace("UPDATE", STEP).replace("backward()", "backward(retain_graph=True)")
    found = [each.message.split(",")[0] for each in traced(text, "--nproc-per-node 1").findings]
    said = "scale does not change in 20 steps\n  It is no parameter of its module"
    assert found == [said] * scale.endswith(").cuda()")


LOADING = """
from torch.utils.data import *
data = torch.randn(ROWS, 4)
model = MODEL
optimizer = torch.optim.SGD(model.parameters())
sampler = SAMPLER
for epoch in range(3):
    EPOCH
    for x in DataLoader(data, 2, sampler=sampler):
        model(x.cuda()).sum().backward()
        optimizer.step()
"""
SHARED, SET = "DistributedSampler(data)", "sampler.set_epoch(epoch)"
VALIDATE = "with torch.no_grad(): [model(x.cuda()) for x in DataLoader(data, 2, sampler=held_out)]"
SAME_DATA = {
    "healthy": ({}, None),
    "no sampler": ({"SAMPLER": "None", "EPOCH": "pass"}, "train on the same batches"),
    "one seed": ({"SAMPLER": "RandomSampler(data)", "EPOCH": "pass"}, "train on the same batches"),
    "fsdp": (
        {"SAMPLER": "None", "EPOCH": "pass", "MODEL": "fully_shard(nn.Linear(4, 4).cuda())"},
        "train on the same batches",
    ),
    "no set_epoch": ({"EPOCH": "pass"}, "set_epoch"),
    "no set_epoch, long epochs": ({"EPOCH": "pass", "ROWS": "400"}, "set_epoch"),
    "one epoch's number": ({"EPOCH": "sampler.set_epoch(5)"}, "set_epoch"),
    "not shuffled": ({"SAMPLER": "DistributedSampler(data, shuffle=False)", "EPOCH": "pass"}, None),
    "reseeded": (
        {"SAMPLER": "RandomSampler(data)", "EPOCH": "torch.manual_seed(rank)"},
        "same seed each time",
    ),
    "a new model for each fold": (
        {
            "EPOCH": "model = DDP(nn.Linear(4, 4).cuda()); optimizer = type(optimizer)(model.parameters())"
        },
        None,
    ),
    "only the evaluation's": (
        {"EPOCH": f"{SET}; held_out = {SHARED}\n    {VALIDATE}"},
        None,
    ),
}


@pytest.mark.parametrize("name", SAME_DATA)
def test_same_data(traced, name):
    changes, said = SAME_DATA[name]
    text = LOADING
    usual = {"ROWS": "16", "MODEL": "DDP(nn.Linear(4, 4).cuda())", "SAMPLER": SHARED, "EPOCH": SET}
    for word, value in (usual | changes).items():
        text = text.replace(word, value)
    trace = traced(text, until=30)
    if said is None:
        assert not trace.findings
    else:
        assert only(trace).code == "same-data" and said in only(trace).message


@pytest.mark.parametrize(
    ("shuffle", "batches", "is_wrong"),
    [
        (True, "itertools.cycle(loader)", True),
        (False, "itertools.cycle(loader)", False),
        (True, "(x for n in range(9) for x in (sampler.set_epoch(n) or loader))", False),
    ],
)
def test_an_epoch_that_is_kept_and_given_again(traced, shuffle, batches, is_wrong):
    trace = traced(f"""
        import itertools
        from torch.utils.data import *
        data, _ = random_split(torch.randn(32, 4), [24, 8])
        loader = DataLoader(data, 2, sampler=(sampler := DistributedSampler(data, shuffle={shuffle})))
        batches = {batches}
        for _ in losses(steps=30, batch=lambda: next(batches).cuda()): pass
        """)
    assert ["itertools.cycle" in each.message for each in trace.findings] == [True] * is_wrong


@pytest.mark.parametrize("seed", ["0", "rank"])
@pytest.mark.parametrize("ahead", [1, 30])
def test_a_rank_that_is_only_ahead_by_its_evaluation(traced, seed, ahead):
    trace = traced(f"""
        rows, model = torch.randn(999, 4), DDP(nn.Linear(4, 4).cuda())
        torch.manual_seed({seed})
        draw = lambda: rows[torch.randint(999, (2,))].cuda()
        waiting = [draw()]
        with torch.no_grad():
            [model.module(draw()) for _ in range({ahead} * (rank == 0))]
        list(losses(model, batch=lambda: waiting.pop() if waiting else draw()))
        """)
    assert ["batches ahead" in each.message for each in trace.findings] == [True] * (seed == "0")


def test_a_loader_that_each_step_starts_again(traced):
    trace = traced("""
        from torch.utils.data import *
        loader = DataLoader(data := torch.randn(32, 4), 2, sampler=DistributedSampler(data))
        list(losses(batch=lambda: next(iter(loader)).cuda()))
        """)
    assert "Each step starts the loader again" in only(trace).message


def test_large_batches_are_known_by_how_they_are_made(traced):
    loop = "for _ in losses(batch=lambda: torch.randn(2**19, 4, device='cuda')): pass"
    assert only(traced(loop)).code == "same-data"
    assert not traced(f"torch.manual_seed(rank)\n{loop}").findings


def test_one_batch_for_all_steps_is_a_benchmark(traced):
    assert not traced(
        "x = torch.randn(2, 4).cuda()\nfor _ in losses(batch=lambda: x): pass"
    ).findings


PARALLEL = """
from torch.distributed.tensor.parallel import *
mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)).cuda()
parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
COMPILE
fully_shard(model, mesh=mesh["dp"])
data = torch.Generator().manual_seed(SEED)
for _ in losses(model, batch=lambda: torch.randn(2, 4, generator=data).cuda()): pass
"""


@pytest.mark.parametrize(
    ("seed", "compiled", "expected"),
    [
        ("mesh['dp'].get_local_rank()", False, []),
        ("mesh['dp'].get_local_rank()", True, []),
        ("rank", False, ["replicas-diverge"]),
        ("rank", True, ["replicas-diverge"]),
        ("0", False, ["same-data"]),
    ],
)
def test_batches_under_tensor_parallelism(traced, seed, compiled, expected):
    compiling = "model[0].compile(backend='aot_eager')" if compiled else ""
    trace = traced(
        PARALLEL.replace("SEED", seed).replace("COMPILE", compiling), "--nproc-per-node 4"
    )
    assert [each.code for each in trace.findings] == expected
    axis = {"replicas-diverge": "along tp", "same-data": "along dp"}
    assert all(axis[each.code] in each.message for each in trace.findings)


def test_weights_that_are_told_apart_by_their_values(traced):
    """Lightning's fine-tuning adds a weight to the optimizer only if none there is equal to it."""
    trace = traced(
        """
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
        optimizer = torch.optim.SGD(held := list(model[1].parameters()))
        for step in range(9):
            model(torch.randn(2, 4).cuda()).sum().backward()
            optimizer.step()
            if step == 5:
                assert torch.equal(held[0], held[0])
                new = [p for p in model.parameters() if not any(p.equal(e) for e in held)]
                optimizer.add_param_group({"params": new})
        """,
        "--nproc-per-node 1",
    )
    assert not trace.findings


@pytest.mark.parametrize(
    ("skipping", "codes"), [("False", []), ("random.random() < 0.01", ["replicas-diverge"])]
)
def test_layers_that_each_rank_drops_by_chance(traced, skipping, codes):
    trace = traced(f"""
        import random
        class Net(nn.Sequential):
            def forward(self, x):
                for block in self[1:]:
                    x = x if random.random() < 0.15 else x + block(x)
                return self[0](x)
        model = DDP(Net(*(nn.Linear(4, 4) for _ in range(4))).cuda(), find_unused_parameters=True)
        optimizer = torch.optim.SGD(model.parameters())
        random.seed(rank)
        for step in range(3):
            model(torch.randn(2, 4).cuda() + rank).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            {skipping} or optimizer.step()
            optimizer.zero_grad()
        """)
    assert [each.code for each in trace.errors] == codes


@pytest.mark.parametrize(("decay", "codes"), [(0, []), (1, ["replicas-diverge"])])
def test_a_scripts_own_list_of_integers_excuses_no_drift(traced, decay, codes):
    trace = traced(f"""
        import random
        random.seed(rank)
        model = DDP(nn.Linear(4, 4).cuda())
        for _ in losses(model, steps=3):
            is_due = random.random() < 0.001
            dist.all_reduce(torch.tensor([is_due, 1], dtype=torch.int32).cuda())
            if is_due and {decay}:
                model.module.weight.data.mul_(0.5)
        """)
    assert [each.code for each in trace.errors] == codes
