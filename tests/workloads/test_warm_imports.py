"""A job's ranks share its leading imports."""

import pytest

import meshtrace
from tests.builders import codes
from tests.conftest import JOB_HEADER


@pytest.fixture
def importing(tmp_path, monkeypatch, script):
    """Traces a job that starts by importing an installed package with this text."""
    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder)

    def trace(package, text):
        (folder / "slow.py").write_text(f"import os\nDRAWN = os.urandom(8)\n{package}")
        ending = "\ndist.all_gather_object(drawn := [None] * world, slow.DRAWN)\n"
        script(f"{ending}{text}\nlist(losses())", header="import slow\n" + JOB_HEADER)
        return meshtrace.trace(meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path))

    return trace


def test_leading_imports_run_once_and_as_on_a_rank(importing):
    package = (
        "import torch\nHAS_GPU = torch.cuda.is_available()\n"
        "from torch.cuda import current_device\nfrom safetensors.torch import save_file\n"
    )
    text = (
        "assert drawn[0] == drawn[1] and slow.HAS_GPU and slow.current_device() == rank\n"
        "slow.save_file(nn.Linear(4, 4).state_dict(), f'weights{rank}')"
    )
    assert codes(importing(package, text)) == []


def test_a_package_that_reads_its_rank_is_imported_on_each(importing):
    package = "try:\n    RANK = int(os.getenv('RANK', 0))\nexcept BaseException:\n    RANK = 0"
    assert codes(importing(package, "assert drawn[0] != drawn[1] and slow.RANK == rank")) == []
