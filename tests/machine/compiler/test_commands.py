"""`--backend` on the command line, in goldens and in diffs."""

import pytest

from tests.builders import ROOT

TARGET = f"{ROOT}/tests/machine/compiler/programs.py::bucketed_weights"


def test_a_diff_of_the_two_backends_tells_of_buckets(cli, tmp_path):
    for backend in ("aot_eager", "inductor"):
        result = cli("trace", TARGET, "--ranks", 0, "--backend", backend, "-o", f"{backend}.json")
        assert result.out.splitlines()[0].endswith(f"backend {backend}")
        assert cli("check", f"{backend}.json", "--update", "--golden-dir", backend).code == 0
        (golden,) = (tmp_path / backend).rglob("*.golden")
        assert f"# backend {backend}\n" in golden.read_text()
        golden.rename(f"{backend}.golden")
    assert "a bucket of 3:" in result.out
    for form in ("json", "golden"):
        forth, back = (
            " ".join(cli("diff", f"{old}.{form}", f"{new}.{form}").out.split())
            for old, new in (("aot_eager", "inductor"), ("inductor", "aot_eager"))
        )
        assert "3 all_gathers became 1 bucket, 3 reduce_scatters became 1 bucket, the same" in forth
        assert "1 bucket became 3 all_gathers, 1 bucket became 3 reduce_scatters, the same" in back
        assert "that of aot_eager, the new one that of inductor" in forth


def test_the_report_shows_the_backend_that_is_asked_for(cli, tmp_path):
    for backend, has_buckets in (("aot_eager", False), ("inductor", True)):
        assert cli("report", TARGET, "--ranks", 0, "--backend", backend, "-o", "r.html").code == 0
        page = (tmp_path / "r.html").read_text()
        assert f"backend {backend}" in page and ("a bucket of 3" in page) == has_buckets


def test_an_unknown_backend_is_refused(cli):
    result = cli("trace", TARGET, "--backend", "indutcor")
    assert result.code == 2 and "inductor" in result.err


@pytest.mark.extra
def test_a_bucket_of_symbolic_sizes_is_told_too(cli, write):
    text = """
        @meshtrace.program({"dp": 2}, compile_options={"dynamic": True, "options": {"bucket_all_gathers_fx": "all"}})
        def step(mesh):
            pair = [DTensor.from_local(torch.ones(n), mesh, [Shard(0)]) for n in (3, 5)]
            return lambda *pair: [each.full_tensor() for each in pair], pair
    """
    write("model.py", text)
    for backend in ("aot_eager", "inductor"):
        cli("trace", "model.py", "--ranks", 0, "--backend", backend, "-o", f"{backend}.json")
    assert "2 all_gathers became 1 bucket" in cli("diff", "aot_eager.json", "inductor.json").out
