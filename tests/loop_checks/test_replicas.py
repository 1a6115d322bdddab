"""Replicas that drift apart and weights that come untied, each beside its correct twin."""

import os

import pytest

import meshtrace
from tests.builders import codes, line_of
from tests.real_runs import job_of, on_gloo

LOOPS = int(os.getenv("RANDOM_LOOPS", 8))
BY_HAND = """
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "cp"))
    model = nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    torch.manual_seed(rank)
    for step in range(1, 9):
        x = torch.randn(2, 4, device="cuda")
        model(x).square().sum().backward()
        for axis in {axes}:
            for weight in model.parameters():
                dist.all_reduce(weight.grad, group=mesh.get_group(axis))
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("ranks", "name", "code", "said", "line"),
    [
        (2, "bypassed_wrapper.py", "replicas-diverge", "along world after step 1", "torch.rand"),
        (4, "unseeded_replicas.py", "replicas-diverge", "before step 1", "nn."),
        (2, "untied_by_sharding.py", "untied", "were one parameter", "parallelize_module"),
    ],
)
def test_a_fault_is_found_and_its_mended_twin_is_quiet(ranks, name, code, said, line):
    (finding,) = meshtrace.trace(job_of(ranks, name)).findings
    assert finding.code == code and said in finding.message and line in line_of(finding.source)
    assert not meshtrace.trace(job_of(ranks, name, "fixed")).findings


def test_the_parameter_the_axis_the_step_and_the_line_are_named(traced):
    text = BY_HAND.format(axes='["dp"] + ["cp"] * (step != 2)')
    (finding,) = traced(text, "--nproc-per-node 4").findings
    assert finding.message.splitlines()[:3] == [
        "weight differs along cp after step 2 (and 1 more weight)",
        "  It should be equal on ranks 0 and 1, since they share their gradient.",
        "  The ranks first differ at train.py:26, where they draw random numbers from generators in "
        "different states.",
    ]
    assert not traced(BY_HAND.format(axes='["dp", "cp"]'), "--nproc-per-node 4").findings


def test_weights_that_are_averaged_again_differ_by_design(traced):
    text = """
        model = nn.Linear(4, 4).cuda()
        torch.manual_seed(rank)
        for step, _ in enumerate(losses(model), 1):
            for weight in model.parameters() if step % {} == 0 else ():
                dist.all_reduce(weight.data, dist.ReduceOp.AVG)
    """
    assert not traced(text.format(2)).findings
    assert codes(traced(text.format(100))) == ["replicas-diverge"]
    assert not traced(text.format(100), allow=["replicas-diverge"]).findings


def test_compiled_code_passes_a_ranks_own_value_on(traced):
    text = """
        ddp = DDP(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)).cuda())
        torch.manual_seed(rank)
        list(losses(nn.Sequential(torch.compile({}))))
    """
    assert codes(traced(text.format("ddp.module"))) == ["replicas-diverge"]
    assert not traced(text.format("ddp")).findings


@pytest.mark.extra
def test_replicas_are_said_to_agree_exactly_if_they_do_on_gloo(tmp_path):
    jobs = {seed: (4, "random_loop.py", str(seed), str(tmp_path)) for seed in range(LOOPS)}
    assert all(on_gloo(jobs).values())
    agree = {n: len({p.read_bytes() for p in tmp_path.glob(f"{n}.*")}) == 1 for n in jobs}
    found = {seed: meshtrace.trace(job_of(*job)).errors for seed, job in jobs.items()}
    found = {seed: [each.code for each in errors] for seed, errors in found.items()}
    assert found == {seed: [] if agree[seed] else ["replicas-diverge"] for seed in jobs}
    assert LOOPS / 4 <= sum(agree.values()) <= LOOPS * 3 / 4


PROGRAM = """
    @meshtrace.program({{"dp": 2, "tp": 2}})
    def step(mesh):
        torch.manual_seed({seed})
        model = parallelize_module(nn.Sequential(nn.Linear(4, 4)), mesh["tp"], {{"0": ColwiseParallel()}})
        optimizer = torch.optim.SGD(model.parameters(), foreach=False)
        torch.manual_seed(mesh.get_local_rank("dp"))

        def run(model, x):
            model(x).square().sum().backward()
            for weight in model.parameters():
                dist.all_reduce(weight.grad.to_local(), group=mesh.get_group({axis!r}))
            optimizer.step()

        return run, (model, torch.randn(2, 4))
"""


@pytest.mark.parametrize(
    ("seed", "axis", "said"),
    [
        (0, "dp", None),
        (0, "tp", "0.weight differs along dp after step 1"),
        ("dist.get_rank()", "dp", "0.weight differs along dp before step 1"),
    ],
)
def test_a_programs_replicas_are_checked(seed, axis, said, write, cli):
    write("model.py", PROGRAM.format(seed=seed, axis=axis))
    (trace,) = cli("trace", "model.py", "--format", "json", "--compile", "manual").json
    messages = [each["message"].split(" (and")[0] for each in trace["findings"]]
    assert messages == [said] * bool(said)


@pytest.mark.parametrize(("groups", "code"), [("[own]", 1), ("[[0, 1], [2, 3]]", 0)])
def test_a_program_must_make_each_group_on_all_ranks(groups, code, write, cli):
    text = f"""
        @meshtrace.program({{"dp": 4}}, compile="manual")
        def step(mesh):
            own = [[0, 1], [2, 3]][dist.get_rank() // 2]
            group = [(ranks, dist.new_group(ranks)) for ranks in {groups}]
            group = next(each for ranks, each in group if ranks == own)
            return lambda x: (dist.all_reduce(x, group=group), x)[1], (torch.ones(2),)
    """
    write("model.py", text)
    result = cli("trace", "model.py")
    assert result.code == code and ("model.py:10" in result.out) == bool(code)


def test_a_tie_that_to_empty_cuts_is_found_unless_it_is_made_again(traced):
    text = """
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        model.to_empty(device="cuda")
        {}
        list(losses(DDP(model)))
    """
    (finding,) = traced(text.format("")).findings
    assert finding.code == "untied" and finding.message.startswith("0.weight and 1.weight were one")
    assert not traced(text.format("model[1].weight = model[0].weight")).findings


def test_a_blank_matrix_is_a_shard_only_in_a_model_that_is_cut_up(traced):
    text = """
        torch.manual_seed({})
        model = nn.Sequential(nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False)).cuda()
        nn.init.zeros_(model[1].weight)
        torch.manual_seed({})
        list(losses(model))
    """
    assert not traced(text.format("rank", 0)).findings
    assert "1 more weight" in traced(text.format(0, "rank")).errors[0].message


def test_a_ranks_own_slot_of_a_gather_is_its_input(traced):
    text = """
        model = nn.Linear(4, 4, bias=False).cuda()
        def averaged(gradient):
            dist.all_gather(parts := [torch.empty_like(gradient) for _ in range(world)], gradient)
            parts[{}] = gradient
            return torch.stack(parts).mean(0)
        model.weight.register_hook(averaged)
        torch.manual_seed(rank)
        list(losses(model))
    """
    assert not traced(text.format("rank")).findings
    assert codes(traced(text.format(0))) == ["replicas-diverge"]


@pytest.mark.parametrize(("placement", "code"), [("Replicate", 1), ("Partial", 0)])
def test_a_parameter_outside_any_module_has_its_gradient_judged(placement, code, write, cli):
    text = f"""
        @meshtrace.program({{"dp": 2}}, compile="manual")
        def step(mesh):
            w = nn.Parameter(distribute_tensor(torch.randn(8), mesh, [Replicate()]))
            x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
            return lambda w, x: w.to_local(grad_placements=[{placement}()]) * x.to_local(), (w, x)
    """
    write("model.py", text)
    result = cli("trace", "model.py")
    assert result.code == code and ("gradient of args[0] differs" in result.out) == bool(code)
