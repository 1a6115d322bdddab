"""A golden is deleted only when its program is known to be gone."""

import shutil
from pathlib import Path

import pytest

from meshtrace.graph_checks.goldens.owners import OWNER_LINE
from tests.cli.test_check import goldens, tiny

LIVE = ["far/a.golden", "hidden/a.golden", "near/a.golden"]


@pytest.fixture
def tree(cli, write):
    for file in ("p/near.py", "p/gone.py", "p/.local/hidden.py", "outside/far.py"):
        write(file, tiny("a"))
    Path("p/link").symlink_to("../outside")
    assert cli("check", "p", "p/.local", "p/link", "--update").code == 0
    Path("p/gone.py").unlink()


def test_hidden_and_linked_folders_keep_their_goldens(cli, tree):
    assert cli("check", "p", "--prune").code == 0
    assert sorted(goldens()) == LIVE


def test_a_link_that_leads_nowhere_may_come_back(cli, tree):
    shutil.rmtree("outside")
    cli("check", "p", "--prune")
    assert sorted(goldens()) == LIVE


def test_a_file_that_fails_to_load_keeps_its_goldens(cli, tree, write):
    write("p/near.py", "import no_such_module\n" + tiny("b"))
    assert cli("check", "p", "--prune").code == 2
    assert set(LIVE) <= set(goldens())


def test_a_golden_that_names_no_file_is_listed_and_kept(cli, tree):
    for golden in Path().glob("golden_graphs/*/*"):
        golden.write_text(OWNER_LINE.sub("", golden.read_text()))
    result = cli("check", "p", "--prune")
    assert len(goldens()) == 4 and "gone/a.golden" in result.out and "far/" not in result.out
