"""Groups that a job makes with new_group get axes."""

import itertools
import math

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshtrace.capture.handmade_axes import Made, axes_for, name_in
from meshtrace.graph_checks.goldens.diff import compare
from meshtrace.graph_checks.goldens.golden_format import Golden, parse_golden
from tests.builders import codes


@given(st.permutations(["tp", "dp", "pp"]), st.lists(st.integers(2, 4), min_size=3, max_size=3))
def test_the_mesh_is_found_from_all_its_slices(names, sizes):
    grid, made = numpy.arange(math.prod(sizes)).reshape(sizes), []
    for axes in itertools.chain(*(itertools.combinations(range(3), n) for n in (2, 1))):
        rows = numpy.moveaxis(grid, axes, range(-len(axes), 0))
        rows = rows.reshape(-1, math.prod(sizes[n] for n in axes)).tolist()
        made += (Made(tuple(row), "_".join(names[n] for n in axes)) for row in rows)
    assert list(axes_for(made, grid.size).sizes.items()) == list(zip(names, sizes, strict=True))


def test_the_variable_that_keeps_a_group_names_it():
    assert (
        name_in(None, "g = new_group(ranks)\nif rank in ranks:\n    self.tensor_group = g\n")
        == "tp"
    )
    assert name_in(None, "new_group(ranks)\ndp_size = 2\n") is None


GROUPS = """
    grid = torch.arange(world).view(-1, 2)
    {inner} = dist.new_subgroups_by_enumeration(grid.tolist(){of_inner})[0]
    across = dist.new_subgroups_by_enumeration(grid.T.tolist(){of_outer})[0]
    for loss in losses(steps=2):
        dist.all_reduce(loss, group={inner})
        dist.all_reduce(loss, group=across)
"""
DESCRIBED = {
    "of_inner": ", group_desc='TENSOR_MODEL_PARALLEL_GROUP'",
    "of_outer": ", group_desc='replica_group'",
}


@pytest.mark.parametrize(
    ("words", "axes"),
    [
        (DESCRIBED, ["replica", "tp"]),
        ({"inner": "tp_group"}, ["dim0", "tp"]),
        ({}, ["dim0", "dim1"]),
    ],
)
def test_groups_are_named_and_ranks_fold(traced, words, axes):
    text = GROUPS.format(**{"inner": "pair", "of_inner": "", "of_outer": ""} | words)
    trace = traced(text, "--nproc-per-node 8", budgets=[f"no all_reduce over {axes[1]}"])
    assert (trace.mesh, len(trace.schedules)) == (dict(zip(axes, (4, 2), strict=True)), 1)
    assert [call.axes for call in trace.collectives(phase="update")] == [(axes[1],), (axes[0],)]
    assert codes(trace) == ["budget"]


def test_one_group_without_its_copies_is_no_axis(traced):
    trace = traced(
        """
        first = dist.new_group([0, 1])
        for loss in losses():
            rank < 2 and dist.all_reduce(loss, group=first)
        """,
        "--nproc-per-node 4",
    )
    assert trace.mesh == {"world": 4} and trace.collectives(rank=0)[-1].ranks == (0, 1)


BY_MEMBERS = """# meshtrace golden 3
mesh world=4

ranks 0,1
set-up
no collectives
step 1
forward
  all_reduce(sum) ranks({})  f32[1] -> f32[1]

ranks 2,3
set-up
no collectives
step 1
forward
  all_reduce(sum) ranks(2,3)  f32[1] -> f32[1]
"""


def test_a_golden_that_lists_members_still_passes(traced):
    text = "dist.all_reduce(torch.ones(1).cuda(), group=dist.new_subgroups(2)[0])"
    new = Golden.of(traced(text, "--nproc-per-node 4"), keep_ranks=True)
    assert len(new.mesh) == 2 and not compare(parse_golden(BY_MEMBERS.format("0,1")), new)
    assert compare(parse_golden(BY_MEMBERS.format("0,1,2")), new)
