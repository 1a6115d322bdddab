import shutil
import subprocess
import sys

import pytest

from tests.builders import ROOT

SAMPLE = ROOT / "tests/samples/collectives-1.golden"


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import meshtrace; meshtrace.program, meshtrace.trace, meshtrace.Trace"],
        ["-c", "import meshtrace.pytest_plugin.fixture"],
        ["-m", "meshtrace", "--help"],
        ["-m", "meshtrace", "diff", SAMPLE, SAMPLE],
    ],
    ids=["import", "plugin", "help", "diff"],
)
def test_no_torch_is_loaded(arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "meshtrace" in modules and "torch" not in modules


@pytest.mark.long
def test_an_install_from_a_git_url_works_outside_the_checkout(tmp_path):
    """pip builds the wheel on the way, so this covers that too."""
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    shutil.copytree(ROOT / "meshtrace", source / "meshtrace")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "-m", "all"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target"]
    subprocess.run([*pip, site, f"git+{source.as_uri()}"], check=True, capture_output=True)
    assert (site / "meshtrace/py.typed").exists()

    work.mkdir()
    (work / "model.py").write_text(
        "import meshtrace, torch\nprint(meshtrace.__file__)\n"
        "step = meshtrace.program({'tp': 2})(lambda mesh: (torch.distributed.barrier, ()))\n"
    )
    command = [site / "bin/meshtrace", "trace", "model.py", "--compile", "manual"]
    result = subprocess.run(
        command, cwd=work, env={"PYTHONPATH": site}, capture_output=True, text=True
    )
    assert "barrier tp" in result.stdout and str(site) in result.stderr
