"""A job goes wherever a program does."""

import pytest

import meshtrace
from tests.builders import ROOT

LOOP = "for loss in losses():\n    dist.all_reduce(loss)\n"
COMMAND = ["--", "torchrun", "--nproc-per-node", "2", "train.py"]
SAMPLE = ROOT / "tests/samples/job-3.golden"


def test_steps_are_told_apart_in_json_and_text(cli, script):
    script(LOOP)
    assert "steps 3-4" in cli("trace", "--full", "--steps", "4", "-o", "t.json", *COMMAND).out
    (trace,) = cli("trace", "t.json", "--format", "json").json
    (schedule,) = trace["schedules"]
    assert (trace["program"], trace["mesh"], schedule["steps"]) == ("train", {"world": 2}, 4)
    calls = [(call["step"], call["phase"], call["kind"]) for call in schedule["collectives"]]
    steady = [("backward", "all_reduce"), ("update", "all_reduce")]
    assert (
        [call[1:] for call in calls if call[0] == 4]
        == [call[1:] for call in calls if call[0] == 1]
        == steady
    )
    assert [kind for step, _, kind in calls if step == 2][:2] == [
        "broadcast"
    ] * 2  # DDP's new buckets
    assert {kind for step, _, kind in calls if step == 0} == {"all_gather", "broadcast"}


def test_check_diff_and_report(cli, script, tmp_path):
    script(LOOP)
    missing = cli("check", "--name", "small", *COMMAND)
    assert missing.code == 1 and "meshtrace check --name small --update -- torchrun" in missing.out
    assert cli("check", "--name", "small", "--update", *COMMAND).code == 0
    golden = tmp_path / "golden_graphs/train/small.golden"
    assert golden.read_text() == SAMPLE.read_text()
    assert cli("check", "--name", "small", "--steps", "5", *COMMAND).code == 0

    script(LOOP + "    dist.barrier()")
    changed = cli("check", "--name", "small", *COMMAND)
    assert changed.code == 1 and "+ barrier world" in changed.out and "train.py:23" in changed.out
    cli("trace", "-o", "new.json", *COMMAND)
    assert "steps 1-3: 1 collective added" in cli("diff", golden, "new.json").out
    cli("report", "--name", "small", "-o", "page.html", *COMMAND)
    page = (tmp_path / "page.html").read_text()
    assert "The set-up and all steps" in page and "golden-changed" in page


def test_a_change_in_the_set_up_fails_too(cli, script, tmp_path):
    script("dist.barrier()\n" + LOOP)
    cli("trace", "-o", "new.json", *COMMAND)
    result = cli("diff", SAMPLE, "new.json")
    assert result.code == 1 and "set-up: 1 collective added" in result.out


def test_a_job_in_a_folder_runs_beside_its_file_and_keeps_its_budgets(cli, script, tmp_path):
    (tmp_path / "jobs").mkdir()
    script(LOOP, "jobs/train.py")
    text = "import meshtrace\nddp = meshtrace.job('torchrun --nproc-per-node 2 train.py', budgets=[{!r}])"
    script(text.format("exactly 2 collectives"), "jobs/gate.py", header="")
    assert cli("check", "jobs", "--update").code == 0
    assert (tmp_path / "golden_graphs/gate/ddp.golden").exists()
    script(text.format("no all_reduce in update"), "jobs/gate.py", header="")
    broken = cli("check", "jobs")
    assert broken.code == 1 and "budget" in broken.out and "jobs/train.py:22" in broken.out


@pytest.mark.extra
def test_the_fixture(pytester, script):
    (pytester.path / "train.py").write_text(script(LOOP).read_text())
    pytester.makepyfile("""
        import meshtrace
        def test_job(golden):
            trace = golden.check(meshtrace.job("torchrun --nproc-per-node 2 train.py"))
            assert len(trace.collectives(phase="update")) == 1
    """)
    pytester.runpytest_inprocess().assert_outcomes(failed=1)
    pytester.runpytest_inprocess("--golden-update").assert_outcomes(passed=1)
    pytester.runpytest_inprocess().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("step 2", "step 3", "expected `step 2`"),
        ("set-up\n", "step 1\n", "set-up"),
    ],
)
def test_a_malformed_golden_of_a_job(cli, tmp_path, old, new, said):
    (tmp_path / "bad.golden").write_text(SAMPLE.read_text().replace(old, new))
    result = cli("diff", SAMPLE, "bad.golden")
    assert result.code == 2 and "bad.golden:" in result.err and said in result.err


def test_a_step_that_was_not_taken_cannot_be_selected(traced):
    with pytest.raises(meshtrace.UsageError, match="step"):
        traced("list(losses(steps=2))").collectives(step=3)
