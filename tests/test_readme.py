import re
import shlex

from meshtrace._torch.version import torch_version
from tests.builders import ROOT

README = (ROOT / "README.md").read_text()


def test_the_code_and_commands_run_and_fail_as_shown(cli, pytester, monkeypatch):
    monkeypatch.chdir(pytester.path)
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", README, re.DOTALL):
        (pytester.path / name).write_text(code)
    script = pytester.path / "train.py"
    script.write_text((ROOT / "examples/jobs/fsdp_tp.py").read_text())
    commands = [shlex.split(line) for line in re.findall(r"(?m)^meshtrace ([^#\n]*)", README)]
    results = [cli(*commands[0])]
    (pytester.path / "pyproject.toml").write_text("[tool.meshtrace]\nranks = [0]\n")  # For speed.
    results += [cli(*command) for command in commands[1:]]
    assert len(results) >= 4 and all(result.code == 0 for result in results)
    pytester.runpytest_subprocess("--golden-update").assert_outcomes(passed=1)

    traced, changed = re.findall(r"```text\n(.*?)```", README, re.DOTALL)
    assert results[0].out.startswith(traced)
    shown = re.findall(r"```text\n(.*?)```", (ROOT / "docs/first-job.md").read_text(), re.DOTALL)
    assert shown and all(block in results[0].out for block in shown)
    script.write_text(script.read_text().replace("nn.GELU()", "nn.Softmax(-1)"))
    result = cli(*commands[2])
    assert result.code == 1 and "aten._softmax needs tp" in result.out
    assert changed in result.out or torch_version() > (2, 13)  # Later ones may plan it another way.


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings}


def test_links_and_finding_codes():
    from meshtrace.ir import ERROR_CODES, WARNING_CODES

    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")):
        for link, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), (page, link)
    findings = (ROOT / "docs/findings.md").read_text()
    assert [code for code in (*ERROR_CODES, *WARNING_CODES) if f"`{code}`" not in findings] == []
