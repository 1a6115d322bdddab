"""What finding modules, lines, causes and waste adds to the Llama trace, in CPU time of a rank."""

import resource
import statistics
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import meshtrace

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "examples"))


def timed(attribute, result):
    def build(mesh):
        from llama import llama_8b_fsdp_tp

        from meshtrace.tracing.capture import causes, recorder, sites, waste

        if not attribute:
            recorder.cause_here = causes.cause_here = recorder.redistributed_tensor = lambda: None
            sites.Sites.here = lambda self: sites.Site()
            sites.Sites.marking_autograd_nodes = lambda self: nullcontext()
            waste.EagerWaste.__bool__ = lambda self: False
        finish, start = recorder.Recorder.result, resource.getrusage(resource.RUSAGE_SELF).ru_utime

        def report(self):
            Path(result).write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_utime - start))
            return finish(self)

        recorder.Recorder.result = report
        return llama_8b_fsdp_tp(mesh)

    trace = meshtrace.trace(meshtrace.program({"dp": 64, "tp": 8}, compile="blocks")(build), [0])
    assert len(trace.collectives()) == 424
    assert all(bool(call.cause) == attribute for call in trace.collectives())
    return float(Path(result).read_text())


with tempfile.NamedTemporaryFile() as file:
    pairs = [(timed(True, file.name), timed(False, file.name)) for _ in range(3)]
on, off = map(statistics.median, zip(*pairs, strict=True))
print(f"with attribution {on:.2f} s, without {off:.2f} s: {on / off - 1:+.1%}")
