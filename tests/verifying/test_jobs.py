"""`verify` for jobs: right ones pass, wrong ones fail, and runs that differ are not compared."""

import pytest

import meshtrace
from tests.builders import codes
from tests.real_runs import SCRIPTS, as_gloo_lists_it, job_of, on_gloo


def verified(arguments, ranks=2, **options):
    return meshtrace.verify(job_of(ranks, "one_batch.py", *arguments.split(), **options))


@pytest.mark.parametrize(
    ("ranks", "arguments"),
    [
        (2, "adam clip accumulate"),
        (2, "autocast zero"),
        (2, "by-hand compile"),
        (2, "batch-norm sync"),
        (4, "fsdp tp adam"),
        (2, "fsdp bf16"),
    ],
)
def test_a_right_job_passes(ranks, arguments):
    assert not verified(arguments, ranks).findings


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("by-hand sum adam", "wrong-gradient", "step 1"),
        ("by-hand clip-first", "wrong-gradient", "step 2"),
        ("batch-norm", "wrong-gradient", "SyncBatchNorm"),
        ("scaled-decay", "wrong-value", "step 1"),
        ("growing", "not-compared", "saw different data in step 1"),
        ("mixup own-seed", "not-compared", "Seed random"),
        ("mixup by-hand sum", "wrong-gradient", "step 1"),
        ("dropout", "not-compared", "Set dropout"),
        ("scaled-rate", "not-compared", "different learning rates"),
        ("other-start", "not-compared", "starts otherwise"),
    ],
)
def test_each_difference_is_told_for_what_it_is(arguments, code, said):
    (finding,) = verified(arguments).findings
    assert finding.code == code and said in finding.message


def test_a_mean_of_means_is_wrong_and_its_mended_twin_is_right():
    assert codes(meshtrace.verify(job_of(2, "mean_of_means.py"))) == ["wrong-gradient"]
    assert not meshtrace.verify(job_of(2, "mean_of_means.py", "fixed")).findings


def test_replicas_are_compared_where_the_data_differs():
    trace = meshtrace.verify(job_of(2, "bypassed_wrapper.py"))
    assert codes(trace) == ["not-compared", "replicas-diverge"]
    assert codes(meshtrace.verify(job_of(2, "bypassed_wrapper.py", "fixed"))) == ["not-compared"]


@pytest.mark.extra
@pytest.mark.parametrize("launcher", ["python", "torchrun --nproc-per-node 2"])
def test_a_reference_command_mends_a_batch_that_grows(launcher):
    reference = f"{launcher} {SCRIPTS}/one_batch.py"
    assert not verified("growing", 2, reference=reference).findings
    assert codes(verified("growing", reference=f"DATA_SEED=2 {reference}")) == ["not-compared"]


@pytest.mark.long
@pytest.mark.parametrize(("scales", "found"), [(True, []), (False, ["wrong-gradient"])])
def test_a_pipeline_is_held_against_the_whole_model(scales, found, script, tmp_path):
    text = f"""
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
        if world > 1:
            stage = PipelineStage(model := model[rank], rank, 2, torch.device("cuda"))
            schedule = ScheduleGPipe(stage, 2, F.mse_loss, scale_grads={scales})
        optimizer, data = torch.optim.SGD(model.parameters()), torch.Generator()
        for _ in range(3):
            x, y = torch.randn(2, 4, 4, generator=data).cuda()
            if world > 1:
                schedule.step(*[x] * (rank == 0), target=y)
            else:
                F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    assert codes(meshtrace.verify(job_of(2, script(text)))) == found


@pytest.mark.extra
def test_a_job_that_needs_its_peers_is_told_to_give_a_reference():
    (finding,) = meshtrace.verify(job_of(4, "fsdp_tp.py")).findings
    assert finding.code == "not-compared" and "give a reference command" in finding.message


def test_a_reference_that_we_cannot_simulate_is_no_finding(cli, script):
    script("""
        if world == 1:
            torch.cudnn_grid_sampler(*torch.ones(2, 1, 2, 2, 2, device="cuda"))
        list(losses())
    """)
    result = cli("verify", "--steps", 1, "--", "torchrun", "--nproc-per-node=2", "train.py")
    assert result.code == 2 and "could not simulate" in result.err
    assert "not-compared" not in result.out


@pytest.mark.extra
def test_a_run_on_real_ranks_leaves_no_file_and_has_gloos_calls(cli, tmp_path):
    words = (SCRIPTS / "habits.py", "checkpoints")
    result = cli(
        "trace",
        "--real",
        "--steps",
        9,
        "-o",
        "t.json",
        "--",
        "torchrun",
        "--nproc-per-node=2",
        *words,
    )
    assert result.code == 0 and [each.name for each in tmp_path.iterdir()] == ["t.json"]
    (trace,) = meshtrace.read_traces(tmp_path / "t.json")
    assert as_gloo_lists_it(trace) == on_gloo({"job": (2, *words)})["job"]


def test_one_rank_is_not_compared_with_itself():
    with pytest.raises(meshtrace.UsageError, match="compared with itself"):
        verified("", 1)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("written_over together function", None, None),
        ("written_over put-back", "wrong-gradient", "passes no gradient back"),
        ("own_first detached", "wrong-gradient", "passes no gradient back"),
        ("written_over own-seed", "not-compared", "saw different data"),
        ("supervised own-classes", "not-compared", "saw different data"),
    ],
)
def test_labels_that_are_laid_out_by_rank_are_no_other_data(arguments, code, said):
    trace = meshtrace.verify(job_of(2, "contrastive.py", *arguments.split(), steps=1), "eager")
    assert [(f.code, said in f.message) for f in trace.findings] == ([(code, True)] if code else [])
