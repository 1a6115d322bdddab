"""Whose fault a failure is, and which line a call is shown at."""

import pytest

from tests.builders import codes

JOB = ("--", "torchrun", "--nproc-per-node=2", "train.py")
#: The script stands in for a slip in our own code, by breaking a function that each op goes through.
BREAKS_US = """
    import meshtrace.capture.received
    meshtrace.capture.received.Received.see_op = None
    list(losses())
"""


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BREAKS_US, "TypeError"),
        ("torch._C._cuda_no_such_binding()", "_cuda_no_such_binding"),
        ("assert next(losses()).item() != 1, 'a stand-in'", "is a stand-in"),
    ],
)
def test_a_failure_of_ours_says_so_with_status_2(text, words, cli, script):
    script(text)
    result = cli("trace", *JOB)
    assert result.code == 2 and "could not simulate" in result.err and words in result.err
    assert "at train.py:" in result.err and "rank-failed" not in result.out
    assert "Traceback" not in result.err and "Traceback" in cli("trace", "--verbose", *JOB).err


@pytest.mark.parametrize(
    "text",
    [
        "torch.ones(2, 3, device='cuda') @ torch.ones(2, 3, device='cuda')",
        "dist.all_reduce(torch.ones(2).cuda(), no_such_option=1)",
        "raise RuntimeError('INTERNAL ASSERT FAILED')",
        "next(losses()).item(); {}['missing']",
        "if next(losses()).item() < 9: loging.info('a typo')",
        "if next(losses()).item() < 9: torch.ones(2).view(3)",
        "torch.cuda.get_device_properties(0).total_mem",
    ],
)
def test_a_failure_of_the_scripts_is_a_finding(text, traced):
    (error,) = traced(text).errors
    assert (error.code, error.source) == ("rank-failed", "train.py:21")


def test_the_last_line_of_a_cause_is_kept(traced):
    text = """
        import torch.distributed.checkpoint as dcp
        dcp.save({"old": torch.ones(2)}, checkpoint_id="saved")
        dcp.load({"new": torch.ones(2)}, checkpoint_id="saved")
    """
    assert "Missing key" in traced(text).errors[0].message


def test_a_call_inside_a_package_shows_the_users_own_line_first(traced, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "engine.py").write_text(
        "import torch.distributed as dist\ndef save():\n    dist.barrier()\n"
    )
    text = """
        import engine
        next(losses())
        if rank == 0:
            engine.save()
    """
    trace = traced(text, env={"PYTHONPATH": str(packages)})
    (call,) = trace.collectives("barrier")
    assert (call.source, call.library) == ("train.py:24", "engine.py:3")
    assert codes(trace) == ["rank-mismatch"] and trace.errors[0].source == "train.py:24"
    assert "train.py:24 via engine.py:3" in trace.errors[0].message
