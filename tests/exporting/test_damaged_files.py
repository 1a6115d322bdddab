"""A saved program with one field changed is refused when it is loaded, or is still a program."""

import copy
import json
import random
import zipfile

import pytest
import torch

import meshtrace
from tests.exporting import trainables

VALUES = [-1, 0, 1, 3, 10**6, 1 << 70, 1.5, True, None, "", "x", [], [0], {}, {"node": -1}]
VALUES += [{"node": 999}, {"node": True}, {"graph": -1}, {"graph": 0}, {"mesh": 9}, {"group": -1}]


def places(data, path=()):
    items = data.items() if type(data) is dict else enumerate(data) if type(data) is list else ()
    for key, value in items:
        yield (*path, key)
        yield from places(value, (*path, key))


@pytest.fixture
def load_with(mesh, tmp_path):
    """Loads a good file in which one place has another value."""
    module, _ = trainables.hooks(mesh)
    meshtrace.save(meshtrace.export(module, (torch.ones(3, 4),), training=True), tmp_path / "good")
    with zipfile.ZipFile(tmp_path / "good") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}

    def load(path, value):
        holder = document = copy.deepcopy(load.good)
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = value
        with zipfile.ZipFile(tmp_path / "bad", "w") as archive:
            for name, content in (entries | {"program.json": json.dumps(document)}).items():
                archive.writestr(name, content)
        return meshtrace.load(tmp_path / "bad", mesh, module.state_dict())

    load.good = json.loads(entries["program.json"])
    return load


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("graphs", -1, "inputs"), 1),
        (("graphs", 0, "inputs"), 99),
        (("graphs", 1, "inputs"), 9),
        (("graphs", -1, "nodes", -1, "args", 0), {"node": -1}),
        (("graphs", -1, "output"), {"tuple": []}),
        (("graphs",), []),
    ],
)
def test_wrong_counts_and_references(path, value, load_with):
    with pytest.raises(meshtrace.FormatError, match="damaged"):
        load_with(path, value)


@pytest.mark.extra
def test_no_change_of_one_field_gets_past_our_errors(load_with):
    draw, refused = random.Random(0), 0
    for path in draw.choices(list(places(load_with.good)), k=400):
        value = draw.choice(VALUES)
        try:
            if torch.is_tensor(result := load_with(path, value)(torch.ones(3, 4))):
                result.sum().backward()
        except meshtrace.MeshtraceError:
            refused += 1
        except Exception as error:
            # An op may refuse a value of the right kind: another tensor, or a dimension too many.
            is_of_its_kind = type(value) is int or isinstance(error, RuntimeError)
            assert {"args", "kwargs", "output"} & set(path) and is_of_its_kind, (path, value, error)
    assert 200 < refused < 400
