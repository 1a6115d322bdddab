"""Each patch is still needed: when one of these fails, torch has caught up and it can go."""

import itertools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_common import _chunk_with_empty

import meshtrace
from examples import basics
from meshtrace._torch import patches
from meshtrace._torch.storages import is_blank
from meshtrace.machine.compiler.shortcuts import LazyChunks
from meshtrace.machine.tensors import mode
from tests import silent
from tests.builders import ROOT, codes
from tests.machine.test_stand_ins import attention


@meshtrace.program({"tp": 2}, compile="manual")
def breaks_and_recompiles(mesh):
    @torch.compile(backend="eager")
    def step(x):
        torch._dynamo.graph_break()
        return x + 1

    return (lambda: [step(torch.ones(size)) for size in (2, 3)]), ()


@meshtrace.program({"tp": 2}, compile="manual")
def initialised(mesh):
    return torch.nn.init.trunc_normal_, (torch.nn.Linear(2, 2).weight, 0, 1, -0.5, 0.5)


@meshtrace.program({"tp": 2}, compile="manual")
def threaded(mesh):
    model = torch.nn.Linear(2, 2)

    def work():
        loss = model(torch.ones(2)).sum().detach()
        assert loss.item() == 1
        dist.all_reduce(loss)

    return (lambda: ThreadPoolExecutor(1).submit(work).result()), ()


@meshtrace.program({"tp": 2}, compile="manual")
def library_op(mesh):
    class Syncer:
        def sync(self, x):
            dist.all_reduce(x)
            return x

    syncer, library = Syncer(), torch.library.Library("tests", "DEF")
    library.define("summed(Tensor x) -> Tensor")
    library.impl("summed", lambda x: syncer.sync(x.clone()), "CPU")
    library.impl("summed", torch.empty_like, "Meta")
    return (lambda _=library: torch.ops.tests.summed(torch.ones(1 << 21))), ()


@meshtrace.program({"tp": 2}, compile="manual")
def waited(mesh):
    return (lambda: dist.all_reduce(torch.ones(2), async_op=True).wait()), ()


@meshtrace.program({"tp": 2}, compile="manual")
def batches(mesh):
    """A fork that tries another loss would wait for a worker that it does not have."""
    model, loader = (
        torch.nn.Linear(4, 1),
        torch.utils.data.DataLoader(torch.ones(8, 4), num_workers=1),
    )
    return (lambda: [model(batch).item() > 5 for batch in loader]), ()


def is_quiet(trace):
    return not trace.findings


CASES = {
    "beneath-modes": (silent.under_no_dispatch, lambda trace: len(trace.collectives()) == 1),
    "loader-workers": (batches, is_quiet),
    "causal-mask": (attention(unfused=True), is_quiet),
    "node-causes": (basics.implicit_gather, lambda trace: bool(trace.collectives()[0].cause)),
    "work-waits": (waited, lambda trace: trace.collectives()[0].wait == 0),
    "skip-trunc-normal": (initialised, lambda trace: not trace.errors),
    "threads": (threaded, lambda trace: not trace.errors and len(trace.collectives()) == 1),
    "custom-kernels": (library_op, lambda trace: len(trace.collectives()) == 1),
    "capture-backend": (basics.mesh_input, lambda trace: bool(trace.graphs)),
    "graph-breaks": (breaks_and_recompiles, lambda trace: "graph-break" in codes(trace)),
    "recompiles": (breaks_and_recompiles, lambda trace: "recompile" in codes(trace)),
    "autograd-sites": (basics.tp_mlp, lambda trace: trace.collectives()[-1].module == "0"),
    "launched-groups": (waited, is_quiet),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_stock_torch_falls_short_without(name, monkeypatch):
    program, works = CASES[name]
    assert works(meshtrace.trace(program, [0]))
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", name)
    assert not works(meshtrace.trace(program, [0], timeout=10))


@meshtrace.program({"tp": 2}, compile="manual")
def polled(mesh):
    def step():
        work = dist.all_reduce(torch.ones(2), async_op=True)
        while not work.is_completed():
            pass
        dist.barrier()
        work.wait()

    return step, ()


@pytest.mark.parametrize(
    ("name", "program"),
    [("side-groups", silent.gloo_side_group.with_options(device="cuda")), ("fake-polls", polled)],
)
@pytest.mark.sweep
def test_a_fake_rank_would_hang_or_miss_a_wait_without(name, program, monkeypatch):
    def works(trace):
        return not trace.errors and trace.collectives()[0].wait == 0

    assert works(meshtrace.trace(program))
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", name)
    assert not works(meshtrace.trace(program, timeout=4))


A_JOB = meshtrace.job("torchrun --nproc-per-node 4 fsdp_tp.py", cwd=ROOT / "tests/scripts")


@pytest.mark.parametrize("program", [basics.fsdp_and_tp, breaks_and_recompiles, A_JOB])
def test_shortcuts_change_no_trace(program, monkeypatch):
    quick = meshtrace.trace(program, [0])
    skipped = [
        "foreach-plans",
        "unread-graph-text",
        "plain-guards",
        "untimed-guards",
        "lazy-chunks",
        "unfollowed",
    ]
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", ",".join(skipped))
    assert quick.graphs or program is A_JOB
    assert not quick.errors and meshtrace.trace(program, [0]) == quick


def test_lazy_chunks_are_fsdps():
    def described(chunks):
        return [(each.shape, each.stride(), each.storage_offset()) for each in chunks]

    for rows, count, dim in itertools.product(range(10), range(1, 7), (0, 1)):
        weight = torch.ones(rows, rows + 1)
        expected = described(_chunk_with_empty(weight, count, dim))
        assert described(LazyChunks(weight, count, dim)) == expected


def test_blanks_have_the_layouts_and_aliases_of_real_tensors(monkeypatch):
    def layouts():
        base = torch.empty(6, 4, 2, 3)
        empties = [torch.empty(0, 3), torch.empty(()), torch.empty_strided((2, 3), (7, 2))]
        last = base.to(memory_format=torch.channels_last)
        for x in (
            base,
            base.transpose(0, 2),
            base[1:, ::2],
            base[:1].expand_as(base),
            last,
            *empties,
        ):
            parts = x.split(4) if x.ndim else ()
            for y in (x.detach(), x.clone(), x.contiguous(), x.half(), *parts):
                shared = y.untyped_storage() is x.untyped_storage()
                yield y.shape, y.stride(), y.storage_offset(), y.dtype, y.device, shared

    monkeypatch.setattr(mode, "_user_is_calling", lambda: False)  # All new floats are then blank.
    with mode.ValuesMode(keeps_weights=False):
        assert is_blank(torch.empty(2).clone())
        blank = list(layouts())
    assert blank == list(layouts())


@pytest.mark.extra
def test_a_trace_loads_none_of_inductors_kernels():
    script = (
        "import sys; from meshtrace.tracing.processes.warm_up import warm_up; warm_up();"
        "print('torch._inductor.lowering' in sys.modules);"
        "print(len(sys.modules['torch._inductor.pattern_matcher'].select_decomp_table()) > 100)"
    )
    for skipped, loaded in (("", False), ("late-inductor", True)):
        environment = os.environ | {"MESHTRACE_SKIP_PATCHES": skipped}
        printed = subprocess.check_output(
            [sys.executable, "-c", script], env=environment, text=True
        )
        assert printed.split() == [str(loaded), "True"]


def test_every_patch_is_used_and_tested():
    source = "".join(path.read_text() for path in (ROOT / "meshtrace").rglob("*.py"))
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    used = {getattr(patches, name).name for name in re.findall(r"\bpatches\.([A-Z_]+)\b", source)}
    listed = re.findall(r"(?m)^\| `([a-z-]+)` \|", (ROOT / "docs/reference/patches.md").read_text())
    assert used == set(listed) == set(patches.REGISTRY) >= set(CASES)
    assert [name for name in used if not re.search(f'[",]{name}[",]', tests)] == []
