"""A rule about a file that does not exist is an error, and no right rule is."""

import shutil

import pytest

from meshtrace.graph_checks.budgets import named_files

MODEL = """
import sys
sys.path.append("../../library")
import helper

step = meshtrace.program({{"tp": 2}}, compile="manual", forbid={})(lambda mesh: (torch.ones, (1,)))
"""
SETTINGS = """
[project]
optional-dependencies = {{ cluster = ["Not-Installed[all]>=1"] }}
[tool.meshtrace]
allow = {}
"""


@pytest.fixture
def project(write, tmp_path, cli, monkeypatch):
    """Writes a project with these rules in its program and its settings, and enters a subfolder."""

    def make(own, shared):
        for name in ("library/helper.py", "library/unused.py", "project/data/loader.py"):
            write(name, "")
        write("project/src/model.py", MODEL.format([f"recompile at {each}" for each in own]))
        rules = [f"unwaited at {each}" for each in shared]
        (tmp_path / "project/pyproject.toml").write_text(SETTINGS.format(rules))
        monkeypatch.chdir(tmp_path / "project/src")

    return make


def test_right_rules_stay_right_also_for_a_saved_trace(project, cli, tmp_path, monkeypatch):
    own = ["model.py:11", "./model.py", "src/", "mod*.py", "helper.py", "library/unused.py"]
    shared = ["data/loader.py:6", "data", "../data/loader.py", f"{tmp_path}/project/data/*.py"]
    installed = ["_pytest/fixtures.py", "cacheprovider.py:9", "not_installed/engine.py"]
    project(own, shared + installed)
    assert cli("trace", "model.py", "-o", tmp_path / "saved.json").code == 0

    monkeypatch.chdir(tmp_path)
    for name in ("project", "library"):
        shutil.rmtree(name)
    assert cli("trace", "saved.json", "--forbid", "unwaited at data/loader.py").code == 0


@pytest.mark.parametrize("command", ["trace", "verify"])
def test_each_wrong_rule_is_told_with_the_nearest_name(command, project, cli):
    project(["modle.py", "model.py:12"], ["dta/", "src/loader.py", "_pytest/fixturs.py:3"])
    result = cli(command, "model.py", "--format", "json", "--allow", "untied at zzz/*.py")
    nowhere = "in the project or on the import path."
    assert result.code == 1
    assert [each["message"] for each in result.json[0]["findings"]] == [
        f"\"untied at zzz/*.py\" can never apply: there is no file or folder 'zzz/*.py' {nowhere}",
        f"\"recompile at modle.py\" can never apply: there is no file or folder 'modle.py' {nowhere} Did you mean 'model.py'?",
        '"recompile at model.py:12" can never apply: model.py has 11 lines',
        f"\"unwaited at dta/\" can never apply: there is no file or folder 'dta/' {nowhere} Did you mean 'data/'?",
        f"\"unwaited at src/loader.py\" can never apply: there is no file or folder 'src/loader.py' {nowhere} Did you mean 'loader.py'?",
        f"\"unwaited at _pytest/fixturs.py:3\" can never apply: there is no file or folder '_pytest/fixturs.py' {nowhere} Did you mean '_pytest/fixtures.py'?",
    ]


def test_a_search_that_is_cut_short_says_so(project, cli, monkeypatch):
    project(["library/helper.py", "data/loader.py", "library/unused.py"], [])
    monkeypatch.setattr(named_files, "_MAX_FILES", 1)
    (trace,) = cli("trace", "model.py", "--format", "json").json
    assert [each["message"] for each in trace["findings"]] == [
        '"recompile at library/unused.py" cannot be checked: its file was not imported, and is not '
        "among the first 1 file. Give its path from the project's folder."
    ]
