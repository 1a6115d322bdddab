import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from meshtrace.graph_checks.goldens.align import align
from meshtrace.graph_checks.goldens.changes import find_changes
from meshtrace.graph_checks.goldens.diff import compare
from meshtrace.graph_checks.goldens.golden_format import Golden, parse_golden
from meshtrace.ir.finding import findings_of
from tests.builders import call, collectives, schedules, trace_of


def diff(old, new, **fields):
    """As `check` does it: the old side has been through a file."""
    golden = parse_golden(Golden.of(trace_of(old)).text())
    found = compare(golden, Golden.of(trace_of(new, **fields), keep_ranks=True))
    return "\n".join(finding.message for finding in findings_of(found))


def model(edit=lambda index, layer: layer, name="layers"):
    def layer(index):
        parts = (("all_gather", "attn"), ("all_reduce", "attn"), ("all_gather", "mlp"))
        return [
            call(kind, module=f"{name}.{index}.{part}", source=f"model.py:{10 + line}")
            for line, (kind, part) in enumerate(parts)
        ]

    return [each for index in range(32) for each in edit(index, layer(index))]


def extra(index):
    return call("all_gather", module=f"layers.{index}.norm", source="model.py:41")


@given(st.data())
def test_a_diff_is_empty_exactly_when_schedules_are_equal(data):
    alphabet = data.draw(st.lists(collectives, min_size=1, max_size=3))
    old, new = data.draw(schedules(alphabet)), data.draw(schedules(alphabet))
    assert diff(old, old) == ""
    assert (diff(old, new) == "") == ([c.signature for c in old] == [c.signature for c in new])
    places = [place for change in find_changes(old, new) for place in change.places]
    touched = [{place[side] for place in places} for side in (0, 1)]
    kept = [
        [c.signature for index, c in enumerate(calls) if index not in gone]
        for calls, gone in zip((old, new), touched, strict=True)
    ]
    assert kept[0] == kept[1]


@given(st.text("abc", max_size=20), st.text("abc", max_size=20))
def test_alignment_is_a_longest_common_subsequence(a, b):
    row = [0] * (len(b) + 1)
    for x in a:
        above, row = row, [0]
        for j, y in enumerate(b):
            row.append(above[j] + 1 if x == y else max(above[j + 1], row[j]))
    pairs = align(a, b)
    assert len(pairs) == row[-1] and all(a[i] == b[j] for i, j in pairs)


def test_alignment_stays_valid_past_its_edit_limit():
    generator = random.Random(0)
    a, b = ([generator.randrange(3) for _ in range(2000)] for _ in range(2))
    pairs = align(a, b)
    assert len(pairs) > 1300 and all(a[i] == b[j] for i, j in pairs)
    assert all(list(side) == sorted(set(side)) for side in zip(*pairs, strict=True))


def test_one_new_collective_is_one_change_with_its_own_line():
    new = model(lambda i, layer: [extra(i), *layer] if i == 3 else layer)
    assert diff(model(), new) == (
        "1 collective added, +12 KiB a step over tp\n"
        "  forward   + all_gather tp  f32[1024] -> f32[1024]\n"
        "              model.py:41 in layers.3.norm"
    )


def test_one_in_every_layer_is_one_change_times_32():
    assert diff(model(), model(lambda i, layer: [*layer, extra(i)])) == (
        "32 collectives added, +384 KiB a step over tp\n"
        "  forward   + all_gather tp  f32[1024] -> f32[1024]  (times 32)\n"
        "              model.py:41 in layers.*.norm"
    )


@pytest.mark.parametrize("name", ["layers", "renamed"])
@pytest.mark.parametrize(
    ("edit", "headline"),
    [
        (lambda a, b, c: [a, c], "32 collectives removed, -192 KiB a step over tp"),
        (
            lambda a, b, c: [a, call(size=2048, module=b.module), c],
            "32 collectives resized, +192 KiB a step over tp",
        ),
        (
            lambda a, b, c: [a, call(axis="dp", module=b.module), c],
            "32 collectives moved to another axis, -192 KiB a step over tp, +128 KiB a step over dp",
        ),
        (
            lambda a, b, c: [a, call(reduce="max", module=b.module), c],
            "32 collectives changed, the same bytes a step",
        ),
    ],
)
def test_kinds_of_change(edit, headline, name):
    text = diff(model(), model(lambda _, layer: edit(*layer), name))
    assert text.splitlines()[0] == headline and text.count("times 32") == 1


def test_reordering():
    text = diff([call(), call(axis="dp")], [call(axis="dp"), call()])
    assert text.startswith(
        "1 collective reordered, the same bytes a step\n  forward   ~ all_reduce"
    )


def test_another_mesh_is_a_change():
    text = diff([call(axis="dp")], [call(axis="dp")], mesh={"dp": 2, "tp": 8})
    assert text == "the mesh changed from dp=2 tp=4 to dp=2 tp=8"


def test_ranks():
    a, b = [call()], [call(size=8)]
    assert diff({0: a, 7: a}, {3: a}) == ""
    assert diff({0: a, 7: a}, {0: a, 7: b}).startswith("on rank 7, 1 collective resized")
    assert diff({0: a, 7: b}, {0: a, 1: a, 6: b, 7: b}) == ""
    assert diff({0: a, 7: b}, {0: b, 7: a}).count("1 collective resized") == 2
    assert "rank 7 was not compared" in diff({0: a, 7: b}, {0: a})


def test_one_change_in_steps_that_differ_otherwise_is_one_finding():
    def golden(*more):
        steps = [[call("broadcast", root=0)] * n + [call(), *more] for n in (1, 2, 0)]
        calls = [replace(each, step=n) for n, step in enumerate(steps, 1) for each in step]
        trace = trace_of(calls)
        return Golden.of(replace(trace, schedules=(replace(trace.schedules[0], steps=3),)))

    (problem,) = compare(golden(), golden(call("all_gather")))
    assert problem.finding().message.startswith("steps 1-3: 1 collective added")
