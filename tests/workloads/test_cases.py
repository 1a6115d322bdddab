"""Each function in scripts/cases is a job, whose docstring gives the verdict that it must get."""

import ast
import re
from collections import Counter

import pytest

import meshtrace
from tests.real_runs import SCRIPTS

CASES = {
    f"{file} {node.name}": ast.get_docstring(node)
    for file in ("device.py", "values.py", "verdicts.py")
    for node in ast.parse((SCRIPTS / "cases" / file).read_text()).body
    if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
}


def trace_of(case, *more):
    ranks, (file, name) = int(CASES[case].split()[0]), case.split()
    launch = [f"--nnodes={-(-ranks // 8)}", f"--nproc-per-node={min(ranks, 8)}"]
    job = meshtrace.job(["torchrun", *launch, SCRIPTS / "cases" / file, name, *more])
    return meshtrace.trace(job, timeout=120)


@pytest.mark.extra
@pytest.mark.parametrize("case", CASES)
def test_a_case_gets_its_verdict_and_its_mended_twin_is_quiet(case):
    answer = re.match(r"\d+ ranks\. ([^:]+):", CASES[case])[1]
    trace, codes = trace_of(case), set(re.findall(r"\b(?:\w+-\w+|deadlock)", answer))
    if not answer.startswith("ok"):
        found = trace.errors or [each for each in trace.findings if each.code in codes]
        assert found and all(each.code in codes for each in found), str(trace)
        assert all(each.source.startswith("tests/scripts/cases/") for each in found)
        trace = trace_of(case, "fixed")
    assert not trace.errors and codes.isdisjoint(each.code for each in trace.findings), str(trace)
    if sent := re.search(r"Step 3 sends: (.*)", CASES[case]):
        counts = {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", sent[1])}
        assert Counter(call.kind for call in trace.collectives()) == counts
