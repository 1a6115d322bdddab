import pytest

import meshtrace
from examples import basics
from meshtrace import UsageError
from meshtrace.graph_checks.budgets.policies import Policies
from meshtrace.ir.budget import Policy
from tests.builders import ROOT, codes

PLACE = ("layers.3.mlp.up", "src/models/moe.py:41")


@pytest.mark.parametrize(
    ("scope", "covers"),
    [
        ("", True),
        ("in layers.*.mlp", True),
        ("in layers.3", True),
        ("in layers.30", False),
        ("in mlp", False),
        ("at moe.py", True),
        ("at oe.py", False),
        ("at src/", True),
        (f"at {ROOT}/src/models/moe.py", True),
        ("at models/*.py:41", True),
        ("at moe.py:4", False),
        (f"at {ROOT.name}/src/models/moe.py", True),
        (f"at ../{ROOT.name}/src", True),
        ("in layers at moe.py:41", True),
        ("in head at moe.py:41", False),
    ],
)
def test_scopes(scope, covers, monkeypatch):
    monkeypatch.chdir(ROOT)
    policies = Policies(Policy(allow=(f"recompile {scope}",)))
    assert policies.verdict("recompile", *PLACE) == ("allow" if covers else None)
    assert policies.verdict("graph-break", *PLACE) is None


def test_the_narrowest_rule_of_the_strongest_policy_wins():
    program = Policy(forbid=("recompile",), allow=("recompile in layers",))
    assert Policies(program).verdict("recompile", *PLACE) == "allow"
    assert Policies(program).verdict("recompile", "head", None) == "forbid"
    assert Policies(Policy(forbid=("recompile",)), program).verdict("recompile", *PLACE) == "forbid"


def test_scoped_rules_of_a_program():
    def traced(**rules):
        return meshtrace.trace(basics.implicit_gather.with_options(**rules))

    (finding,) = traced(allow=["implicit-redistribute at remedies.py"]).findings
    assert not traced(allow=[f"implicit-redistribute at {finding.source}"]).findings
    assert traced(forbid=["implicit-redistribute at basics.py"]).errors
    assert "budget" in codes(traced(forbid=["implicit-redistribute in no_such_module"]))


@pytest.mark.parametrize("rule", ["recompile on layers", "recompile at a.py in b", "in layers"])
def test_a_bad_rule_is_refused(rule):
    with pytest.raises(UsageError):
        basics.tp_mlp.with_options(allow=[rule])
