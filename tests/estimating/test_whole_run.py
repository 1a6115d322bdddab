"""Memory outside the steady step, and outside the allocator. The sizes are worked out by hand."""

import pytest
from pytest import approx

from tests.builders import codes

GIB = 1 << 30
#: Eight layers of 4 GiB, sharded over eight ranks. A whole weight is freed only by the collector.
SHARDED = """
    with torch.device("{device}"):
        model = nn.Sequential(*(nn.Linear(32768, 32768, bias=False) for _ in range({layers})))
    for part in (*model, model):
        fully_shard(part, {options}); import gc; gc.collect()
    model.to_empty(device="{home}")
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(1, 31):
        optimizer.zero_grad()
        model(torch.randn(2, 32768).cuda() + rank).sum().backward()
        optimizer.step()
        if step == {step}:
            {then}
"""


def sharded(
    estimated, then="pass", step=20, device="meta", layers=8, options="", home="cuda", **more
):
    text = SHARDED.format(
        then=then, step=step, device=device, layers=layers, options=options, home=home
    )
    return estimated(text, "--nproc-per-node 8", **more)


def peaks(trace):
    return {
        each.phase: (each.step, round(each.bytes / GIB)) for each in trace.estimate.ranks[0].peaks
    }


def test_a_set_up_that_holds_the_whole_model(estimated):
    trace = sharded(estimated, device="cuda", layers=20, until=0)
    (finding,) = trace.errors
    assert finding.code == "out-of-memory" and "in the set-up" in finding.message
    assert finding.source == "train.py:22"
    assert peaks(trace)["set-up"][0] is None and trace.estimate.peak_bytes == 80.5 * GIB
    assert trace.estimate.step_bytes < 40 * GIB < trace.estimate.peak_bytes
    assert not sharded(estimated, layers=20, until=0).findings


GATHER = "state = [w.full_tensor(){move} for w in model.state_dict().values()]; rank or torch.save(state, 'a.pt'); del state"


@pytest.mark.parametrize("step", [2, 20])
def test_a_save_is_named_on_ranks_that_only_gather_and_counts_the_gradients(estimated, step):
    trace = sharded(estimated, GATHER.format(move=""), step, ranks=(0, 1), hardware="a100-40gb")
    (finding,) = trace.errors
    assert f"in the save after step {step} " in finding.message and finding.source == "train.py:32"
    assert finding.ranks == (0, 1) and peaks(trace)["save"] == (step, 4 + 4 + 32)


def test_a_save_through_the_host_fits_and_is_no_part_of_the_steps_time(estimated):
    plain, saving = (
        sharded(estimated, then, 2, until=0) for then in ("pass", GATHER.format(move=".cpu()"))
    )
    assert not saving.findings and saving.estimate.host_bytes == approx(8 * 32 * GIB, rel=0.01)
    assert saving.estimate.step_seconds == approx(plain.estimate.step_seconds, rel=0.01)


def test_an_evaluation_on_a_larger_batch(estimated):
    trace = sharded(
        estimated, "with torch.no_grad(): model(torch.empty(1 << 18, 32768, device='cuda'))"
    )
    assert (
        codes(trace) == ["out-of-memory"]
        and "in the evaluation after step 20" in trace.errors[0].message
    )


def test_a_checkpoint_that_is_loaded_onto_the_gpu(estimated):
    trace = estimated("""
        model = nn.Linear(65536, 65536, bias=False, device="cuda")
        torch.save(model.state_dict(), f"{rank}.pt")
        model.load_state_dict(torch.load(f"{rank}.pt", map_location="cuda"))
        model.weight.requires_grad_(False)
        list(losses())
    """)
    assert trace.estimate.ranks[0].peak_phase == "load" and peaks(trace)["load"] == (None, 32)


def test_offloading_takes_the_hosts_memory_and_the_time_of_its_copies(estimated, tmp_path):
    options = "offload_policy=torch.distributed.fsdp.CPUOffloadPolicy()"
    on_gpu, offloaded = (
        sharded(estimated, until=0),
        sharded(estimated, options=options, home="cpu", until=0),
    )
    assert not offloaded.findings and on_gpu.estimate.host_bytes < GIB
    assert 64 * GIB <= offloaded.estimate.host_bytes <= 72 * GIB
    assert offloaded.estimate.peak_bytes < on_gpu.estimate.peak_bytes - 4 * GIB
    assert offloaded.estimate.step_seconds > on_gpu.estimate.step_seconds + 1
    rates = "dense_bf16_tflop_per_s memory_gib memory_gb_per_s nvlink_gb_per_s_one_way network_gb_per_s_per_gpu"
    fields = [f"{name} = 99" for name in rates.split()]
    (tmp_path / "small.toml").write_text(
        "\n".join([*fields, "gpus_per_host = 8", "host_memory_gib = 60"])
    )
    small = sharded(estimated, options=options, home="cpu", until=0, hardware="small.toml")
    assert not small.estimate.fits and "the 60 GiB of a host" in small.errors[0].message


def test_the_context_and_nccl_decide_a_close_fit(estimated):
    text = "held = torch.empty({} << 20, dtype=torch.uint8, device='cuda'); list(losses())"
    close, roomy = (estimated(text.format(size)) for size in (80_500, 79_500))
    assert close.estimate.reserved_bytes < close.estimate.capacity_bytes
    assert (codes(close), codes(roomy)) == (["out-of-memory"], [])


def test_options_of_the_allocator_are_followed_or_named(estimated):
    env = {"PYTORCH_CUDA_ALLOC_CONF": "garbage_collection_threshold:0.6,roundup_power2_divisions:2"}
    estimate = estimated(
        "held = torch.empty(9 << 28, device='cuda'); list(losses())", env=env
    ).estimate
    assert round(estimate.reserved_bytes / GIB) == 12
    assert (
        "these options of the allocator were ignored: garbage_collection_threshold:0.6"
        in estimate.caveats
    )


GRAPH = """
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(40))).cuda()
    optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(4, 64).cuda()
    def step():
        torch.empty(1 << 30, device="cuda")
        model(x).sum().backward()
        optimizer.step()
    model(x).sum().backward()
    step()
    if {captures}:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    for _ in range(9):
        step()
"""


def test_a_cuda_graph_has_a_pool_of_its_own_and_needs_no_launches(estimated):
    eager, graph = (
        estimated(GRAPH.format(captures=n), "--nproc-per-node 1").estimate for n in (0, 1)
    )
    assert [round(each.reserved_bytes / GIB) for each in (eager, graph)] == [4, 8]
    assert graph.ranks[0].flops == eager.ranks[0].flops > 0
    assert graph.host_seconds < 1e-4 and eager.host_seconds > 1e-3


def test_flat_buffers_are_named_by_what_they_hold(estimated):
    (kind,) = estimated("""
        size, model = 1 << 28, nn.Linear(4, 4).cuda()
        shard, sums = (torch.empty(size, device="cuda", dtype=torch.bfloat16) for _ in "ab")
        master = nn.Parameter(torch.empty(size, device="cuda"))
        optimizer = torch.optim.SGD([master])
        for _ in range(3):
            dist.all_reduce(shard)
            model(torch.ones(4).cuda()).sum().backward()
            dist.all_reduce(sums)
            master.grad = sums.float()
            optimizer.step()
            shard.copy_(master.detach())
            master.grad = None
    """).estimate.ranks
    assert [
        round(kind.uses[use] / GIB, 1) for use in ("weights", "gradients", "communication")
    ] == [1.5, 1.5, 0]


def test_a_closure_is_estimated_as_the_same_step_without_one(estimated):
    text = """
        model, kept = DDP(nn.Linear(4096, 4096).cuda()), []
        optimizer = torch.optim.SGD(model.parameters())
        def closure():
            kept.append(torch.zeros(1 << 26, device="cuda"))
            model(torch.randn(4096, 4096, device="cuda") + rank).sum().backward()
        for _ in range(1000):
            {}; optimizer.zero_grad()
    """
    steps = ("closure(), optimizer.step()", "optimizer.step(closure)")
    plain, closed = (estimated(text.format(each), until=100).estimate for each in steps)
    assert closed.mfu == approx(plain.mfu, rel=0.01)
    # The GPU has room for about 311 of these 256 MiB.
    assert closed.ranks[0].growth.full_at == plain.ranks[0].growth.full_at == approx(311, abs=3)


def test_a_copy_of_the_model_that_is_made_in_each_step_is_freed(estimated):
    trace = estimated(
        """
        import copy
        model = nn.Linear(4096, 4096).cuda()
        for loss in losses(DDP(model), 10_000, lambda: torch.randn(2, 4096).cuda() + rank):
            with torch.no_grad():
                copy.deepcopy(model)(torch.randn(2, 4096).cuda())
        """,
        until=60,
    )
    assert not trace.findings, str(trace)


FOLDS = """
    import copy, gc
    gc.disable()  # Or a cycle might be collected by chance.
    def new():
        return nn.Sequential(*(nn.Linear(16384, 16384, device="cuda") for _ in range(4)))
    def fold():
        {make}
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(12):
            model(torch.randn(2, 16384).cuda() + rank).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            model(torch.randn(2, 16384).cuda())
    base = new().requires_grad_(False)
    for _ in range({folds}):
        fold()
"""


@pytest.mark.parametrize(
    "make",
    [
        "model = DDP(copy.deepcopy(base).requires_grad_())",
        pytest.param(
            "model = new(); model[0].requires_grad_(False); model = DDP(model)",
            marks=pytest.mark.long,
        ),
        pytest.param("gc.collect(); model = fully_shard(new())", marks=pytest.mark.long),
    ],
)
def test_a_model_that_the_script_has_trained_and_dropped_is_freed(estimated, make):
    one, six = (estimated(FOLDS.format(make=make, folds=n), until=100) for n in (1, 6))
    assert not six.findings, str(six)
    assert six.estimate.peak_bytes == approx(one.estimate.peak_bytes, rel=0.01)


@pytest.mark.long
def test_a_model_in_a_cycle_of_the_scripts_own_stays_alive(estimated):
    make = "model = DDP(new()); cycle = [model]; cycle.append(cycle)"
    one, two = (estimated(FOLDS.format(make=make, folds=n), until=100).estimate for n in (1, 2))
    assert two.peak_bytes - one.peak_bytes == approx(8 * GIB, rel=0.01)  # Weights and buckets.
    assert round(two.ranks[0].uses["weights"] / GIB) >= 8


REPLACED = """
    import gc
    gc.disable()
    def large():
        return torch.empty(32768, 32768, device="cuda")
    def layer():
        return nn.Linear(32768, 32768, bias=False, device="cuda").requires_grad_({trains})
    class Cache:
        def __init__(self):
            self.keys = large()
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.inner = nn.Linear(16, 32768).cuda(), nn.Sequential(layer())
            self.register_buffer("table", large())
            self.plain, self.layers, self.cache = large(), [(large(), 0)], Cache()
        def forward(self, x):
            x = self.inner(self.first(x)) + self.table[0] + self.plain[0]
            return x + self.layers[0][0][0] + self.cache.keys[0]
    net = Net()
    def train():
        optimizer = torch.optim.SGD([each for each in net.parameters() if each.requires_grad])
        for _ in range(12):
            net(torch.randn(2, 16).cuda()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    train()
    {place} = None
    {place} = {new}
    train()
"""


@pytest.mark.parametrize(
    "place, new, trains",
    [
        ("net.inner", "nn.Sequential(layer())", False),
        ("net.inner[0]", "layer()", True),
        ("net.inner[0].weight", "layer().weight", False),
        ("net.inner[0].weight", "layer().weight", True),
        ("net.table", "large()", False),
        ("net.plain", "large()", False),
        ("net.layers", "[(large(), 0)]", False),
        ("net.cache", "Cache()", False),
    ],
)
def test_what_the_script_replaces_in_its_model_is_freed(estimated, place, new, trains):
    text = REPLACED.format(place=place, new=new, trains=trains)
    trace = estimated(text, "--nproc-per-node 1", until=100)
    assert not trace.findings, str(trace)
    assert round(trace.estimate.peak_bytes / GIB) == 4 * (5 + trains)  # With a gradient, if any.


@pytest.mark.long
@pytest.mark.parametrize("dropped", ["first", "second"])
def test_a_model_is_freed_although_a_backward_went_through_it_and_another(estimated, dropped):
    text = f"""
        import gc
        gc.disable()
        first, second = (nn.Linear(32768, 32768, device="cuda") for _ in range(2))
        optimizer = torch.optim.SGD([first.bias, second.bias])
        first.weight.requires_grad = second.weight.requires_grad = False
        for _ in range(12):
            second(first(torch.randn(2, 32768).cuda())).sum().backward()
            optimizer.step()
        del {dropped}
        torch.empty(32768, 32768, device="cuda")
    """
    assert round(estimated(text, "--nproc-per-node 1").estimate.peak_bytes / GIB) == 8


THAWED = """
    model = nn.Sequential(*(nn.Linear(16384, 16384, device="cuda") for _ in range(3)))
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters()) if "SGD" in "{change}" else torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(40):
        if step == {step}:
            {change}
        model(torch.randn(65536, 16384, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    "change",
    [
        "model.requires_grad_()",
        pytest.param(
            "optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)", marks=pytest.mark.long
        ),
        pytest.param(
            "ema = [e.detach().clone() for e in model.parameters()]", marks=pytest.mark.long
        ),
        pytest.param(
            "del optimizer; model[2] = nn.Identity(); optimizer = torch.optim.AdamW(model.parameters(), fused=True); more = torch.empty(2**33, device='cuda')",
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_change_in_a_later_step_has_the_peak_that_it_has_in_a_traced_one(estimated, change):
    texts = (THAWED.format(step=step, change=change) for step in (0, 1, 20))
    first, *later = (estimated(e, "--nproc-per-node 1").estimate.peak_bytes for e in texts)
    assert later == [approx(first, rel=0.001)] * 2


@pytest.mark.long
def test_the_start_of_a_forward_under_fsdp1_is_no_evaluation(estimated):
    trace = estimated(
        """
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
        for model in (DDP(nn.Linear(64, 64).cuda()), FSDP(nn.Linear(4096, 64).cuda())):
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(6):
                model(torch.randn(2, model.module.in_features).cuda() + rank).sum().backward()
                optimizer.step()
        """
    )
    assert trace.reached.step == 12 and "evaluation" not in peaks(trace)


LATER_STAGE = """
    def train(rows, steps):
        model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        {loop}:
            (out := model(torch.randn(rows, 1024, device="cuda"))).mean().backward()
            if {is_due}:
                optimizer.step()
                optimizer.zero_grad()
    train(2, {steps})
    train(200_000, {later})
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("loop", "is_due"),
    [
        ("while (steps := steps - 1) >= 0", "True"),
        ("for _ in [0] * steps", "True"),
        ("for i in range(4 * steps)", "i % 4 == 3"),
    ],
)
def test_a_later_stage_needs_what_it_needs_when_it_is_followed_whole(estimated, loop, is_due):
    texts = (LATER_STAGE.format(loop=loop, is_due=is_due, steps=n, later=n) for n in (5, 500))
    whole, cut = (estimated(e, "--nproc-per-node 1", until=12).estimate for e in texts)
    assert cut.peak_bytes == approx(whole.peak_bytes, rel=0.001)
    assert cut.reserved_bytes == approx(whole.reserved_bytes, rel=0.01)


@pytest.mark.long
def test_a_change_in_the_skipped_steps_has_its_peak_in_the_last_rounds(estimated):
    text = THAWED.replace("range(40)", "range(3000)").replace("step == {step}", "step >= {step}")
    texts = (text.format(step=step, change="model.requires_grad_()") for step in (0, 2000))
    first, later = (estimated(e, "--nproc-per-node 1", until=12).estimate for e in texts)
    assert later.peak_bytes == approx(first.peak_bytes, rel=0.001) and not later.uncounted


@pytest.mark.long
def test_a_large_leak_is_found_although_its_first_steps_run_in_full(estimated):
    text = """
        model, kept = nn.Linear(4096, 4096).cuda(), []
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(100_000):
            (out := model(torch.randn(2048, 4096).cuda())).sum().backward(); optimizer.step()
            kept.append(out.detach())
    """
    growth = estimated(text, "--nproc-per-node 1", until=30).estimate.ranks[0].growth
    assert growth.bytes_a_step == 32 << 20
