"""Traces made by hand, for the tests that need no torch."""

import linecache
from pathlib import Path

from hypothesis import strategies as st

from meshtrace.ir import KINDS, PHASES, Collective, TensorType, Trace
from meshtrace.ir.traces import merge_schedules

ROOT = Path(__file__).parent.parent
MESH = {"dp": 2, "tp": 4}


def call(kind="all_reduce", axis="tp", size=1024, **fields):
    tensor = (TensorType("float32", (size,)),)
    defaults = {
        "axes": tuple(axis.split("+")) if axis else (),
        "inputs": () if kind in ("recv", "barrier") else tensor,
        "outputs": () if kind in ("send", "barrier") else tensor,
        "reduce": "sum" if "reduce" in kind else None,
    }
    return Collective(kind=kind, **defaults | fields)


def trace_of(calls, mesh=MESH, **fields):
    by_rank = calls if isinstance(calls, dict) else {0: calls}
    return Trace(
        **{"program": "step", "origin": "model", "torch": "2.13"} | fields,
        mesh=mesh,
        traced_ranks=tuple(sorted(by_rank)),
        schedules=merge_schedules({rank: tuple(each) for rank, each in by_rank.items()}),
    )


def codes(trace):
    return sorted({finding.code for finding in trace.findings})


def schedule(trace, rank=None):
    return [f"{c.phase} {c.kind} {'+'.join(c.axes)}" for c in trace.collectives(rank=rank)]


def line_of(source):
    """The text of a line such as ``tests/test_x.py:3``."""
    file, _, line = source.rpartition(":")
    return linecache.getline(str(ROOT / file), int(line)).strip()


_static = st.builds(
    TensorType,
    st.sampled_from(["float32", "bfloat16", "bool", "float8_e4m3fn"]),
    st.lists(st.integers(0, 3), max_size=2).map(tuple),
)
_symbolic = st.sampled_from(
    [
        TensorType("float32", ("s0", 2), (3, 2)),
        TensorType("float32", ("((s0+1)//2)",), (5,)),
        TensorType("int64", ("u0",), (None,)),
    ]
)
_tensors = st.lists(_static | _symbolic, max_size=3).map(tuple)
_groups = st.sampled_from(
    [{"axes": ("tp",)}, {"axes": ("dp", "tp")}, {"axes": (), "ranks": (5, 0, 1, 2)}]
)
collectives = _groups.flatmap(
    lambda group: st.builds(
        Collective,
        kind=st.sampled_from(KINDS),
        phase=st.sampled_from(PHASES),
        reduce=st.sampled_from([None, "sum", "max"]),
        inputs=_tensors,
        outputs=_tensors,
        module=st.none() | st.text(max_size=6) | st.sampled_from(["layers.0", "layers.1"]),
        root=st.sampled_from([None, 0, 1]),
        peer=st.sampled_from([None, 1]),
        splits=st.sampled_from([None, ((1, 2), (0, None))]),
        **{name: st.just(value) for name, value in group.items()},
    )
)


@st.composite
def schedules(draw, alphabet=None):
    """Few distinct calls in nested repeats, as in a real model."""
    alphabet = alphabet or draw(st.lists(collectives, min_size=1, max_size=4))
    return draw(
        st.recursive(
            st.lists(st.sampled_from(alphabet), max_size=3),
            lambda inner: st.builds(lambda a, n, b: a * n + b, inner, st.integers(1, 5), inner),
            max_leaves=4,
        )
    )
