import msgspec
import pytest

from meshtrace import UsageError
from meshtrace.api.reviewing import review
from meshtrace.graph_checks.budgets.policies import Policies
from meshtrace.ir import Cause, TensorType
from meshtrace.ir.budget import Policy
from meshtrace.tracing.results import Run
from tests.builders import call, codes, trace_of
from tests.graph_checks.goldens.test_diff import diff

LAYERS = [call(module=f"layers.{i}.{part}", source="m.py:7") for i in range(3) for part in "ab"]
TRACE = trace_of([call("all_gather", "dp", phase="backward"), *LAYERS])


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        ("no all_gather over dp in forward", None),
        ("no all_gathers over dp", "found 1"),
        ("at most 36 KiB over tp", None),
        ("at most 36 KB over tp", "found 36 KiB (36,864 bytes)"),
        ("at least 8 collectives", "found 7"),
        ("exactly 2 all_reduces in each layer", None),
        ("exactly 1 all_reduce in each layers.*", "found 2 in layers.0 and 2 more"),
        ("exactly 3 in layers.*.a", None),
        ("no all_reduce in layer.0", "there is no module 'layer.0'"),
        ("no all_reduce over pp", "there is no mesh axis 'pp'"),
        ("no send in each block.*", "no module is a 'block.*'"),
    ],
)
def test_rules(rule, complaint):
    errors = review(Run(TRACE), Policies(Policy(budgets=(rule,)))).errors
    assert [complaint in finding.message for finding in errors] == ([True] if complaint else [])


@pytest.mark.parametrize(
    "rule", ["few gathers", "no allgather", "at most 1.5", "at most 2 iB", "no send over a over b"]
)
def test_bad_rules(rule):
    with pytest.raises(UsageError):
        Policies(Policy(budgets=(rule,))).check()


def test_unknown_sizes_do_not_pass_for_zero():
    trace = trace_of([call(inputs=(TensorType("float32", ("u0",), (None,)),))])
    assert codes(review(Run(trace), Policies(Policy(budgets=("at most 1 GiB",))))) == ["budget"]


def test_a_failed_assertion_prints_the_collectives():
    TRACE.collectives(axis="dp", phase="forward").assert_none()
    with pytest.raises(
        AssertionError, match=r"found 6(.|\n)*all_reduce\(sum\) tp(.|\n)*m.py:7 in layers"
    ):
        TRACE.collectives(axis="tp").assert_none()
    assert TRACE.collectives().costs.by("axis") == {("tp",): (6, 36864), ("dp",): (1, 4096)}


def test_a_cause_shows_in_a_diff_and_never_makes_one():
    caused = msgspec.structs.replace(
        call(), cause=Cause("implicit", "aten.mm.default", "tp: Partial -> Replicate")
    )
    assert diff([call()], [caused]) == ""
    assert "aten.mm needs tp: Partial -> Replicate (implicit)" in diff([], [caused])
