from torch import nn

from meshtrace.tracing.later.guards import Names
from meshtrace.tracing.later.in_place import call_in_place_of
from meshtrace.tracing.later.models import Model
from meshtrace.tracing.later.weight_lists import with_weights_listed


def test_clipping_gets_the_weights_that_the_model_has_now():
    clip = with_weights_listed(lambda weights: [id(each) for each in weights])
    shared = nn.Linear(2, 2, bias=False)
    model = nn.Sequential(shared, nn.Sequential(nn.Linear(2, 2), shared), nn.Linear(2, 2))
    call_in_place_of(replayed := Model(model, Names()), forward=None)
    changes = (
        lambda: None,
        lambda: setattr(model[2], "weight", shared.weight),
        lambda: model[1].append(nn.Linear(2, 2)),
        lambda: model[1].pop(0),
        lambda: setattr(shared, "bias", nn.Parameter(shared.weight[0].clone())),
    )
    for change in changes:
        change()
        expected = [id(each) for each in model.parameters()]
        assert clip(model.parameters()) == expected
        replayed.see_call()
        assert clip(model.parameters()) == list(map(id, replayed.listed_weights())) == expected
    next(rest := model.parameters())
    assert clip(rest) == expected[1:] and clip(model.parameters(recurse=False)) == []


def test_a_part_that_is_freed_long_after_it_was_replaced_changes_nothing():
    module = nn.Sequential(old := nn.Linear(2, 2))
    model = Model(module, Names())
    module[0] = nn.Linear(2, 2)
    model.see_call()
    del old
    model.see_call()
    assert model.switches() == (True, True)
