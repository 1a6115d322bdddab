from meshtrace.graph_checks.goldens.store import Slot, Update, check_goldens
from meshtrace.ir import Graph
from meshtrace.ir.files import write_files
from tests.builders import call, trace_of


def traced(torch, text="v0 = input", size=4):
    graph = Graph(kind="dynamo", region=0, ranks=(0,), text=text)
    return trace_of([call(size=size)], torch=torch, graphs=(graph,))


def update(trace, slot, **options):
    plan = Update(**options)
    plan.plan(trace, slot, graphs=True)
    write_files(plan.files)
    return sorted(path.name for path in plan.files)


def passes(trace, slot):
    return not check_goldens(trace, slot, graphs=True)


def test_graphs_get_a_variant_only_where_their_text_differs(tmp_path):
    slot = Slot(tmp_path, "s")
    assert len(update(traced("2.13"), slot)) == 2
    assert update(traced("2.16"), slot) == []
    assert not passes(traced("2.16", "v0 = other"), slot)
    assert update(traced("2.16", "v0 = other"), slot) == ["s.dynamo.torch2.16.golden"]
    assert passes(traced("2.13"), slot) and passes(traced("2.16", "v0 = other"), slot)
    update(traced("2.16"), slot)
    assert len(list(tmp_path.iterdir())) == 2


def test_collectives_get_a_variant_on_request(tmp_path):
    slot = Slot(tmp_path, "s")
    update(traced("2.13"), slot)
    assert update(traced("2.16", size=8), slot, variant=True) == ["s.torch2.16.golden"]
    assert update(traced("2.16", size=9), slot) == ["s.torch2.16.golden"]
    assert passes(traced("2.14"), slot) and passes(traced("2.16", size=9), slot)


def test_an_update_keeps_the_comments_of_a_golden_that_passes(tmp_path):
    slot = Slot(tmp_path, "s")
    update(traced("2.13"), slot)
    slot.path().write_text(slot.path().read_text() + "# mine\n")
    assert update(traced("2.13"), slot) == []


def test_a_name_cannot_pass_for_another_slots_graphs(tmp_path):
    odd = Slot.of(tmp_path, "m", "s.dynamo")
    assert odd.path() != Slot.of(tmp_path, "m", "s").path("dynamo")
    assert Slot.owning(odd.path()) == odd
