import pytest

import meshtrace
from tests.real_runs import job_of, on_gloo

#: For each style and fault of scripts/resumed.py: a part of the first line of each error.
VERDICTS = {
    **{(style, ""): [] for style in ("ddp", "dcp", "full", "zero", "own", "root")},
    ("ddp", "no_optimizer"): ["exp_avg of 0.weight is not saved", "learning rate of step 5"],
    ("dcp", "no_optimizer"): ["exp_avg of 0.weight is not saved", "learning rate of step 5"],
    ("ddp", "unused_optimizer"): ["is saved, but not loaded", "learning rate of step 5"],
    ("ddp", "no_scheduler"): ["learning rate of step 6 is 0.025 after the restart, and 0.00833"],
    ("ddp", "no_step"): ["step count is not restored: step is 1 after the restart, and 5"],
    ("ddp", "no_average"): ["average.0.weight is not saved"],
    ("ddp", "data"): ["the data starts over: step 5"],
    ("ddp", "reset"): ["2.weight is saved, but not loaded (and 1 more)"],
    ("ddp", "swapped"): ["0.weight is loaded from the saved 2.weight"],
    ("ddp", "stale"): ["0.weight is saved as it was after step 2"],
    ("own", "rank_0"): ["is saved from rank 0 alone", "exp_avg of own is saved from"],
    ("root", "late"): ["0.weight is saved, but not loaded on rank 1"],
    ("ddp", "assign"): ["0.weight is no longer updated after the restart"],
    ("ddp", "copy"): [],
}


def resumed(tmp_path, *arguments, ranks=2, then=None):
    job = job_of(ranks, "resumed.py", tmp_path, *arguments)
    return meshtrace.resume(job, then and job_of(then, "resumed.py", tmp_path, *arguments).command)


def assert_errors(trace, expected):
    lines = [f"{each.code} {each.message.splitlines()[0]}" for each in trace.errors]
    assert len(lines) == len(expected), lines
    assert all(any(part in line for line in lines) for part in expected), lines
    assert all(line.startswith("wrong-resume") for line in lines)


@pytest.mark.parametrize(("style", "fault"), VERDICTS)
@pytest.mark.every(5)
def test_what_is_lost_is_named(tmp_path, style, fault):
    trace = resumed(tmp_path, style, fault)
    assert_errors(trace, VERDICTS[style, fault])
    assert trace.findings == trace.errors and trace.resumed.step == 4
    assert list(tmp_path.iterdir()) == []


@pytest.mark.extra
def test_the_verdicts_are_those_of_real_resumes(tmp_path):
    """A real restart is right if it logs what the run that went on has logged."""
    jobs = {}
    for style, fault in VERDICTS:
        (folder := tmp_path / f"{style}-{fault}").mkdir()
        jobs |= {f"{folder}{n}": (2, "resumed.py", str(folder), style, fault) for n in (1, 2)}
    assert all(on_gloo(jobs).values())
    for (style, fault), errors in VERDICTS.items():
        log = (tmp_path / f"{style}-{fault}" / "log").read_text().splitlines()
        assert (log[7:] == log[4:7]) == (not errors), (style, fault, log)


def test_a_finding_has_the_lines_of_the_save_and_the_load(tmp_path):
    lines = job_of(1, "resumed.py").command[-1]
    text = open(lines).read().splitlines()  # noqa: SIM115
    save = next(n for n, line in enumerate(text, 1) if "torch.save(" in line)
    load = next(n for n, line in enumerate(text, 1) if "torch.load(file_of_rank" in line)
    (error,) = resumed(tmp_path, "ddp", "reset").errors
    assert f"resumed.py:{save} after step 4, and loads at " in error.message
    assert error.source.endswith(f"resumed.py:{load}") and error.module == "2"


def test_random_state_is_only_a_warning(tmp_path):
    (finding,) = resumed(tmp_path, "ddp", "dropout").findings
    assert (finding.code, finding.severity) == ("wrong-resume", "warning")
    assert "generator for the GPU" in finding.message


@pytest.mark.extra
@pytest.mark.parametrize(
    ("style", "fault", "before", "after", "errors"),
    [
        ("dcp", "", 2, 4, []),
        ("dcp", "", 8, 2, []),
        ("full", "", 4, 1, []),
        ("dcp", "data", 2, 4, ["the data starts over"]),
        ("ddp", "no_scheduler", 4, 2, ["learning rate of step 6"]),
    ],
)
def test_on_another_number_of_ranks(tmp_path, style, fault, before, after, errors):
    assert_errors(resumed(tmp_path, style, fault, ranks=before, then=after), errors)


@pytest.mark.extra
def test_a_large_job_is_resumed_on_a_few_of_its_ranks(tmp_path):
    trace = resumed(tmp_path, "dcp", ranks=8)
    assert not trace.findings and len(trace.traced_ranks) < 8


SAVES = """
model = DDP(nn.Linear(4, 4).cuda())
start = 0
if "--resume" in sys.argv:
    start, weights = torch.load("last.pt")
    model.load_state_dict(weights)
for step, _ in enumerate(losses(model, steps=2500 - start), start + 1):
    if step % EVERY == 0 and rank == 0:
        torch.save((step, model.state_dict()), "last.pt")
"""


@pytest.mark.extra
def test_the_command(cli, script):
    script(SAVES.replace("EVERY", "1200"))
    command = "torchrun --nproc-per-node 2 train.py"
    done = cli("resume", "--with", f"{command} --resume", "--", *command.split())
    assert done.code == 0, done
    assert "it saves at train.py:28 after step 1,200, and loads at train.py:24" in done.out
    assert any(line.startswith("ok  train") for line in done.out.splitlines()[:2])


@pytest.mark.parametrize(
    ("every", "said"),
    [(9999, "never saves a checkpoint in 20 steps"), (5, "never loads the checkpoint that it")],
)
def test_a_job_that_never_saves_or_loads_is_told_so(cli, script, every, said):
    script(SAVES.replace("EVERY", str(every)).replace("2500", "20"))
    done = cli("resume", "--", "torchrun", "--nproc-per-node", 2, "train.py")
    assert done.code == 2 and said in done.err


def test_a_program_has_nothing_to_resume(cli, write):
    write("p.py", "@meshtrace.program(mesh={'tp': 2})\ndef p(mesh): ...")
    done = cli("resume", "p.py")
    assert done.code == 2 and "resume takes a job, and p is a program" in done.err


@pytest.mark.stacks
@pytest.mark.parametrize(
    ("arguments", "errors"),
    [
        *((stack, []) for stack in ("hf", "hf_fsdp", "lightning", "zero1", "zero2", "zero3")),
        ("hf only_model", ["is not saved", "learning rate"]),
        ("hf no_skip", ["the data starts over"]),
        ("lightning only_weights", ["is saved, but not loaded", "learning rate", "starts over"]),
        ("zero2 no_moments", ["is saved, but not loaded", "learning rate of step 6 is 0 "]),
    ],
)
def test_trainers(tmp_path, arguments, errors):
    trace = meshtrace.resume(job_of(2, "resumed_trainers.py", *arguments.split(), cwd=tmp_path))
    assert_errors(trace, errors)
    assert errors or not trace.findings


def test_a_batch_that_is_drawn_during_the_step_before_is_random_state(script, tmp_path):
    script("""
        model, rows = DDP(nn.Linear(4, 4).cuda()), torch.randn(99, 4) + rank
        optimizer, first = torch.optim.SGD(model.parameters()), 0
        if os.path.exists("last.pt"):
            first, weights = torch.load("last.pt")
            model.load_state_dict(weights)
        x = rows[torch.randint(99, (2,))]
        for step in range(first, 12):
            loss, x = model(x.cuda()).sum(), rows[torch.randint(99, (2,))]
            loss.backward()
            optimizer.step()
            if step == 5 and rank == 0:
                torch.save((step + 1, model.state_dict()), "last.pt")
        """)
    trace = meshtrace.resume(meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path))
    (finding,) = trace.findings
    assert finding.severity == "warning" and "generator for the CPU" in finding.message


SHADOWED = """
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8)).cuda())
optimizer, first = torch.optim.SGD(model.parameters()), 0
class Kept: ...
kept = Kept()
kept.all = {{name: each.detach(){copy} for name, each in model.named_parameters()}}
if os.path.exists("last.pt"):
    first, weights, saved = torch.load("last.pt", map_location={{"cuda:0": f"cuda:{{rank}}"}})
    model.load_state_dict(weights)
    {load}
{hide}
for step in range(first, 9):
    model(torch.full((2, 8), 1.0 + rank + step).cuda()).sum().backward()
    optimizer.step()
    for name, weight in model.state_dict().items():
        {update}
    if step == {step} and rank == 0:
        torch.save((step + 1, model.state_dict(), {saved}), "last.pt")
"""
AVERAGE = {
    "copy": ".clone()",
    "update": "kept.all[name].lerp_(weight, 0.1)",
    "saved": "kept.all",
    "load": "kept.all = saved",
    "step": 4,
    "hide": "",
}
IN_A_HOOK = {"hide": "hooks = [kept]; del kept", "update": "hooks[0].all[name].lerp_(weight, 0.1)"}
ON_THE_HOST = {"copy": ".cpu()", "update": "kept.all[name] = kept.all[name] / 2 + weight.cpu() / 2"}
LOST = {"saved": "None", "load": "pass"}
SHADOWS = {
    "an average": ({}, None),
    "not saved": (LOST, "kept.all['module.0.weight'] is not saved (and 3 more)"),
    "not loaded": ({"load": "pass"}, "is saved, but not loaded"),
    "saved after one step": ({"step": 0}, None),
    "in a list of hooks": (LOST | IN_A_HOOK, "Kept.all['module.0.weight'] is not saved"),
    "loaded in place": ({"load": "[kept.all[n].copy_(saved[n]) for n in saved]"}, None),
    "on the host": (ON_THE_HOST, None),
    "on the host, not saved": (ON_THE_HOST | LOST, "is not saved"),
    "views of the weights": (LOST | {"copy": "", "update": "pass"}, None),
    "the first weights": (LOST | {"update": "pass"}, None),
    "a staging copy": (LOST | {"update": "kept.all[name].copy_(weight)"}, None),
}


@pytest.mark.long
@pytest.mark.parametrize("name", SHADOWS)
def test_an_average_in_a_dict(script, tmp_path, name):
    changes, error = SHADOWS[name]
    script(SHADOWED.format(**AVERAGE | changes))
    trace = meshtrace.resume(meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path))
    assert_errors(trace, [error] if error else [])


STAGES = """
from torch.distributed.fsdp import FullyShardedDataParallel as Flat
net = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8), nn.LayerNorm(8)).cuda()
first, weights, state = torch.load("last.pt", "cpu") if os.path.exists("last.pt") else (0, 0, 0)
first and net.load_state_dict(weights)
model = {wrapper}
optimizer, is_flat = torch.optim.Adam(model.parameters()), isinstance(model, Flat)
if first and {loads}:
    optimizer.load_state_dict(Flat.optim_state_dict_to_load(model, optimizer, state) if is_flat else state)
for step in range(first, 9):
    {before}
    model(torch.full((2, 8), 1.0 + rank + step).cuda()).sum().backward()
    {between}
    optimizer.step()
    optimizer.zero_grad()
    if step == 4:
        with torch.no_grad():
            model(torch.ones(3, 8).cuda())
        state = Flat.optim_state_dict(model, optimizer) if is_flat else optimizer.state_dict()
        state = (5, (model if is_flat else net).state_dict(), state)
        rank or torch.save(state, "last.pt")
"""
FLAT, NEW = (
    "Flat(net, use_orig_params=True)",
    "optimizer = torch.optim.SGD(net.parameters(), 1, 0.9)",
)
ONE_EACH = "Flat(net, use_orig_params=True, auto_wrap_policy=lambda **_: True)"
LATE_STATES = {
    "flat": ({"wrapper": FLAT}, False),
    "flat, a weight on each rank": ({"wrapper": ONE_EACH}, False),
    "flat, not loaded": ({"wrapper": FLAT, "loads": False}, True),
    "first updated after the save": ({"between": "step < 5 and net[1].zero_grad()"}, False),
    "a new optimizer after the save": ({"before": f"if step == 5: {NEW}", "loads": False}, False),
    "a new optimizer a step later": ({"before": f"if step == 6: {NEW}", "loads": False}, True),
}


@pytest.mark.long
@pytest.mark.parametrize("name", LATE_STATES)
def test_only_state_that_the_job_goes_on_with_must_be_loaded(script, tmp_path, name):
    changes, is_wrong = LATE_STATES[name]
    usual = {"wrapper": "DDP(net)", "loads": True, "before": "", "between": ""}
    script(STAGES.format(**usual | changes))
    trace = meshtrace.resume(meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path))
    assert {each.code for each in trace.findings} == ({"wrong-resume"} if is_wrong else set())


def test_attention_in_an_evaluation_does_not_excuse_another_batch(script, tmp_path):
    script("""
        model, first = DDP(nn.TransformerEncoderLayer(16, 2, dropout=0).cuda()), 0
        optimizer = torch.optim.SGD(model.parameters())
        if os.path.exists("last.pt"):
            first, weights = torch.load("last.pt", "cpu")
            model.load_state_dict(weights)
        for step, x in zip(range(first, 9), torch.arange(9 * 32.0).view(9, 2, 1, 16).cuda() + rank):
            model(x).sum().backward()
            optimizer.step()
            if step == 4:
                torch.no_grad()(model)(x)
                rank or torch.save((5, model.state_dict()), "last.pt")
        """)
    trace = meshtrace.resume(meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path))
    assert_errors(trace, ["the data starts over"])


@pytest.mark.parametrize(("seed", "severities"), [("rank", ["warning"]), ("epoch", [])])
def test_an_order_that_the_default_generator_chose(script, tmp_path, seed, severities):
    script(f"""
        model, done = DDP(nn.Linear(4, 4).cuda()), 0
        optimizer, rows = torch.optim.SGD(model.parameters()), torch.randn(16, 4) + rank
        if os.path.exists("last.pt"):
            done, weights = torch.load("last.pt", "cpu")
            model.load_state_dict(weights)
        for epoch in range(done // 8, 3):
            {seed == "epoch"} and torch.manual_seed(epoch)
            for step, x in enumerate(torch.utils.data.DataLoader(rows, 2, True), 8 * epoch + 1):
                if step > done:
                    model(x.cuda()).sum().backward()
                    optimizer.step()
                    rank or step != 11 or torch.save((step, model.state_dict()), "last.pt")
        """)
    trace = meshtrace.resume(meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path))
    assert [each.severity for each in trace.findings] == severities


BEFORE_DDP = """
from safetensors.torch import load_file, save_file
net, first = nn.Linear(8, 8).cuda(), 5 * os.path.exists("last")
net.heat = nn.Parameter(torch.ones(()).cuda())
first and net.load_state_dict({{k: v for k, v in load_file("last").items() if k != "{lost}"}}, False)
model, optimizer = DDP(net), torch.optim.SGD(net.parameters())
for step in range(first, 9):
    (model(torch.ones(2, 8).cuda()) * net.heat).sum().backward()
    optimizer.step()
    step == 4 and not rank and save_file(net.state_dict(), "last")
"""


@pytest.mark.long
@pytest.mark.parametrize("lost", ["", "bias", "heat"])
def test_weights_that_are_loaded_before_ddp_sends_them_out(script, tmp_path, lost):
    script(BEFORE_DDP.format(lost=lost))
    trace = meshtrace.resume(meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path))
    assert_errors(trace, [f"{lost} is saved, but not loaded"] if lost else [])


def test_a_shard_that_is_empty_on_more_ranks(script, tmp_path):
    script("""
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        model, first = fully_shard(nn.Linear(8, 1).cuda()), 5 * os.path.exists("last")
        optimizer = torch.optim.Adam(model.parameters())
        state = lambda: dict(zip(KEYS, get_state_dict(model, optimizer)))
        KEYS = ("model_state_dict", "optim_state_dict")
        if first:
            dcp.load(saved := state(), checkpoint_id="last")
            set_state_dict(model, optimizer, **saved)
        for step in range(first, 9):
            model(torch.ones(2, 8).cuda()).sum().backward()
            optimizer.step()
            step == 4 and dcp.save(state(), checkpoint_id="last")
        """)
    job = meshtrace.job("torchrun --nproc-per-node 1 train.py", cwd=tmp_path)
    assert_errors(meshtrace.resume(job, "torchrun --nproc-per-node 2 train.py"), [])


@pytest.mark.long
@pytest.mark.parametrize("data", ["step", "step - first"])
def test_a_forward_that_makes_the_updates_itself(script, tmp_path, data):
    script(f"""
        class Both(nn.Sequential):
            def forward(self, x):
                for net, optimizer in zip(self, optimizers):
                    (loss := net(x).sum()).backward()
                    optimizer.step()
                return loss.clone()
        model, first = Both(nn.Linear(8, 8), nn.Linear(8, 8)).cuda(), 4 * os.path.exists("last")
        optimizers = [torch.optim.SGD(each.parameters()) for each in model]
        first and model.load_state_dict(torch.load("last"))
        for step in range(first, 9):
            model(torch.full((2, 8), 1.0 + {data}).cuda())
            step == 3 and torch.save(model.state_dict(), "last")
        """)
    trace = meshtrace.resume(meshtrace.job("torchrun --nproc-per-node 1 train.py", cwd=tmp_path))
    assert_errors(trace, [] if data == "step" else ["the data starts over"])
