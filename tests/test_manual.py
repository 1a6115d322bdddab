"""Runs the examples of the README and the guides, and follows all links.

A page starts in a folder with the example scripts. Its fenced blocks are then taken in order:

- one whose first line is `# name.py` or `# name.toml` is written to that file;
- a `diff` changes the file that has its lines, until the next `console` block has run;
- a `console` block has commands after `$`, and then what they print, with `...` for lines left out.
"""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from meshtrace._torch.version import torch_version
from meshtrace.ir import ERROR_CODES, WARNING_CODES
from tests.builders import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
GUIDES = ["first-job", "ci", "hangs", "loops", "verify", "estimates", "export", "sharding"]
SCRIPTS = [*ROOT.glob("examples/manual/*.py"), ROOT / "examples/jobs/fsdp_tp.py"]


def changed_by(diff, folder):
    """Return the file that it has changed, and that file's text before."""
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    (file,) = (each for each in folder.glob("*.py") if old in each.read_text())
    before = file.read_text()
    file.write_text(before.replace(old, new))
    return file, before


def run(command, cli):
    program, *arguments = shlex.split(command)
    if program == "meshtrace":
        result = cli(*arguments)
        return result.code, result.out, result.err
    python = {"python": [sys.executable], "pytest": [sys.executable, "-m", "pytest"]}[program]
    done = subprocess.run([*python, *arguments], capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def check(session, cli):
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", session):
        status, out, err = run(command, cli)
        fails = re.search(r"(?m)^(FAILED|E +\S*AssertionError|golden-changed)", shown)
        assert status == bool(fails), f"$ {command}\n{out}{err}"
        if shown and torch_version() == (2, 13):  # A later one may plan it another way.
            assert is_shown_by(shown, out), f"$ {command}\n{out}"


def is_shown_by(shown, out):
    """An estimate's sizes move a little with the moments at which Python collects garbage."""
    size = r" +([\d.]+) GiB"
    chunks = (re.split(size, each)[::2] for each in re.split(r"(?m)^\.\.\.\n", shown))
    pattern = "(?:.*\n)*".join(size.join(map(re.escape, each)) for each in chunks)
    found, wanted = re.fullmatch(pattern + "\n*", out), re.findall(size, shown)
    return found and [*map(float, found.groups())] == pytest.approx([*map(float, wanted)], rel=0.02)


@pytest.mark.extra
@pytest.mark.parametrize(
    "page", ["README", *(f"docs/{name}" for name in GUIDES)], ids=["README", *GUIDES]
)
def test_the_examples_print_what_is_shown(cli, tmp_path, page):
    for script in SCRIPTS:
        shutil.copy(script, tmp_path)
    blocks = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / f"{page}.md").read_text())
    assert "console" in dict(blocks)
    changes = []
    for kind, text in blocks:
        if name := re.match(r"# (\w+\.(py|toml))\n", text):
            (tmp_path / name[1]).write_text(text)
        elif kind == "diff":
            changes.append(changed_by(text, tmp_path))
        elif kind == "console":
            check(text, cli)
            while changes:
                file, before = changes.pop()
                file.write_text(before)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()))
    names = [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings]
    return {*names, *(f"{name}-1" for name in names if names.count(name) > 1)}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for link, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / link if link else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}#{anchor}")
    for file in ROOT.glob("meshtrace/**/*.py"):
        named = re.findall(r"docs/[\w/-]+\.md", file.read_text())
        broken += (f"{file.name}: {each}" for each in named if not (ROOT / each).exists())
    assert broken == []


def test_every_finding_is_listed():
    findings = (ROOT / "docs/reference/findings.md").read_text()
    assert [code for code in (*ERROR_CODES, *WARNING_CODES) if f"`{code}`" not in findings] == []
