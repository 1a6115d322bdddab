import re
import shlex

from meshtrace._torch.version import torch_version
from tests.builders import ROOT

README = (ROOT / "README.md").read_text()


def test_the_code_and_commands_run_and_fail_as_shown(cli, pytester, monkeypatch):
    monkeypatch.chdir(pytester.path)
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", README, re.DOTALL):
        (pytester.path / name).write_text(code)
    assert cli("check", "model.py", "--update").code == 0
    commands = re.findall(r"(?m)^meshtrace (.*?)\s*#", README)
    assert len(commands) >= 2 and all(cli(*shlex.split(command)).code == 0 for command in commands)
    pytester.runpytest_subprocess("--golden-update").assert_outcomes(passed=1)

    model = pytester.path / "model.py"
    model.write_text(model.read_text().replace("self.up(x).relu()", "self.up(x).cumsum(1)"))
    shown = re.search(r"```text\n(.*?)```", README, re.DOTALL)[1]
    changed = cli("check", "model.py")
    assert changed.code == 1 and "model.py:14: aten.cumsum needs tp" in changed.out
    assert shown in changed.out or torch_version() > (2, 13)  # Later ones plan cumsum another way.


def test_links_and_finding_codes():
    from meshtrace.ir import ERROR_CODES, WARNING_CODES

    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text()):
            assert (page.parent / link).exists(), (page, link)
    findings = (ROOT / "docs/findings.md").read_text()
    assert [code for code in (*ERROR_CODES, *WARNING_CODES) if f"`{code}`" not in findings] == []
