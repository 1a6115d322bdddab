import pytest

import meshtrace


@pytest.fixture
def estimated(script, tmp_path, monkeypatch):
    """Estimates a script on two ranks of which one is traced, or as it is told."""
    monkeypatch.chdir(tmp_path)

    def estimate(text, launch="--nproc-per-node 2", ranks=(0,), hardware="h100-sxm", **options):
        script(text)
        job = meshtrace.job(f"torchrun {launch} train.py", cwd=tmp_path, **options)
        return meshtrace.estimate(job, hardware, ranks if ranks == "auto" else list(ranks))

    return estimate
