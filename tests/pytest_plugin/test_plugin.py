import pytest

import meshtrace
from examples.basics import tp_mlp

PRELUDE = """
import pytest, meshtrace
from meshtrace.ir import *

def made(size=4, name="step"):
    tensors = (TensorType("float32", (size,)),)
    call = Collective(kind="all_reduce", axes=("tp",), reduce="sum", inputs=tensors, outputs=tensors)
    return Trace(program=name, mesh={"tp": 2}, traced_ranks=(0,), schedules=(Schedule((0,), (call,)),))
"""
SUITE = """
@pytest.mark.parametrize("size", [1, 2], ids=["a/b", "a_b"])
def test_sized(golden, size):
    golden.check(made(size))

class TestTwo:
    def test_checks(self, golden):
        golden.check(made(3))
        golden.check(made(4, "other"))

def test_named(request):
    request.getfixturevalue("golden").check(made(), name="test_mine")

def test_last(golden):
    golden.check(made())
"""
both = pytest.mark.parametrize("workers", [(), ("-n", "2")], ids=["serial", "xdist"])


@pytest.fixture
def run(pytester):
    def run(*arguments, suite=None):
        if suite is not None:
            pytester.makepyfile(test_model=PRELUDE + suite)
        return pytester.runpytest_subprocess("-p", "no:hypothesispytest", *arguments)

    run.goldens = lambda: sorted(path.name for path in pytester.path.glob("golden_graphs/*/*"))
    return run


@both
def test_missing_update_pass_change(run, workers):
    run(*workers, suite=SUITE).assert_outcomes(failed=5)
    run(*workers, "--golden-update").assert_outcomes(passed=5)
    assert len(run.goldens()) == 6 and "TestTwo.test_checks+other.golden" in run.goldens()
    result = run(*workers, suite=SUITE.replace("made(3)", "made(30)"))
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines(
        ["*1 collective resized*", "*pytest test_model.py::TestTwo::test_checks --golden-update"]
    )


@pytest.mark.extra
@both
def test_pruning_spares_tests_that_did_not_run(run, workers):
    run("--golden-update", suite=SUITE)
    before = run.goldens()
    skipped = SUITE.replace("def test_named", "@pytest.mark.skip\ndef test_named")
    run(*workers, "--golden-prune", "-k", "not sized", suite=skipped)
    run(*workers, "--golden-prune", "test_model.py::test_last")
    assert run.goldens() == before
    result = run(*workers, suite=skipped.partition("def test_last")[0])
    result.stdout.fnmatch_lines(["unused: *test_last.golden*"])
    assert run.goldens() == before
    run(*workers, "--golden-prune")
    assert set(before) - set(run.goldens()) == {"test_last.golden"}


@both
def test_two_tests_cannot_claim_one_file(run, workers):
    suite = "".join(f"def test_{n}(golden): golden.check(made(), name='x')\n" for n in "ab")
    result = run(*workers, "--golden-update", suite=suite)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*test_?* and *test_?* both claim the golden*"])


def test_a_failed_test_or_interrupted_run_writes_nothing(run):
    run("--golden-update", suite="def test_a(golden):\n golden.check(made())\n assert 0")
    suite = "def test_a(golden): golden.check(made())\ndef test_b(): raise KeyboardInterrupt"
    run("--golden-update", suite=suite)
    assert run.goldens() == []


@pytest.mark.extra
def test_a_program_defined_in_a_test(run):
    suite = """
def test_step(golden):
    @meshtrace.program(mesh={"tp": 2}, compile="manual")
    def step(mesh):
        import torch
        assert made().program == "step"
        return torch.distributed.barrier, ()
    assert golden.check(step).collectives()[0].kind == "barrier"
"""
    run("--golden-update", suite=suite).assert_outcomes(passed=1)
    assert run.goldens() == ["test_step.golden"]


def test_inline_is_rewritten_on_request(run, pytester, monkeypatch):
    suite = 'def test_a():\n    meshtrace.assert_inline(made(), """""")\n'
    run(suite=suite).assert_outcomes(failed=1)
    with monkeypatch.context() as patched:
        patched.setenv("EXPECTTEST_ACCEPT", "1")
        run()
    assert "all_reduce(sum) tp  f32[4] -> f32[4]" in (pytester.path / "test_model.py").read_text()
    run().assert_outcomes(passed=1)


def test_inline_compares_by_meaning():
    trace = meshtrace.trace(tp_mlp)
    expected = """
        mesh dp=2 tp=2
        forward
          all_reduce(sum) tp  f32[4,8] -> f32[4,8]
        backward
          all_reduce(sum) tp  f32[4,8] -> f32[4,8]  # the input's gradient
    """
    meshtrace.assert_inline(trace, expected)
    with pytest.raises(AssertionError, match="1 collective resized"):
        meshtrace.assert_inline(trace, expected.replace("4,8", "2,8", 2))


OTHER_PLUGIN = """
import pytest
def pytest_addoption(parser): parser.addoption("--golden-update", action="store_true")
@pytest.fixture
def golden(): return "theirs"
"""


@pytest.mark.parametrize("loads", ["first", "last", "as a conftest"])
def test_beside_a_plugin_with_the_same_names(run, pytester, monkeypatch, loads):
    pytester.makepyfile(**{"conftest" if loads == "as a conftest" else "other": OTHER_PLUGIN})
    flags = ["-p", "other"] if loads == "first" else []
    if loads == "last":
        monkeypatch.setenv("PYTEST_PLUGINS", "other")
    suite = """
def test_a(golden, meshtrace_golden):
    assert golden == "theirs"
    meshtrace_golden.check(made())
"""
    result = run(*flags, "--golden-update", suite=suite)
    result.stdout.fnmatch_lines(["*::test_a --meshtrace-update"])
    assert run.goldens() == []
    run(*flags, "--meshtrace-update").assert_outcomes(passed=1)
    assert run.goldens() == ["test_a.golden"]


@pytest.mark.parametrize(("ending", "written"), [("skip", ["test_a.golden"]), ("fail", [])])
def test_only_a_failed_subtest_blocks_an_update(run, ending, written):
    suite = f"""
def test_a(golden, subtests):
    golden.check(made())
    with subtests.test(): pytest.{ending}("no")
"""
    run("--golden-update", suite=suite)
    assert run.goldens() == written


def test_loaded_by_a_conftest(run, pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeconftest("pytest_plugins = ['meshtrace.pytest_plugin']")
    run("--golden-update", suite=SUITE).assert_outcomes(passed=5)
