"""`merge` on the dumps that gloo writes in a real hang."""

import json

import pytest

from tests.builders import line_of
from tests.real_runs import SCRIPTS, on_gloo


@pytest.mark.extra
def test_the_culprit_is_named_and_a_trace_adds_the_step_the_module_and_the_line(
    cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "100")
    words = (SCRIPTS / "hangs_late.py", str(tmp_path))
    assert on_gloo({"job": (4, *words)})["job"]

    def merged(form, *flags):
        assert cli("merge", form, "-o", "merged.json", *flags).code == 1
        (finding,) = json.loads((tmp_path / "merged.json").read_text())["findings"]
        assert finding["culprits"] == [2] and "rank 3 waits for rank 2" in finding["message"]
        return finding

    line = merged("pickle")["source"]
    assert "group=pair" in line_of(line)
    command = ("--", "torchrun", "--nproc-per-node=4", *words)
    assert cli("trace", "-o", "t.json", "--until", 0, *command).code == 0
    finding = merged("json", "--against", "t.json")
    assert line.endswith(finding["source"]) and finding["module"] == "1"
    assert "step 7 forward" in finding["message"] and "step 6 update" in finding["message"]
