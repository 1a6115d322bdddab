"""The docstrings of the public names, and the page that is made from them."""

import doctest
import inspect

import pytest
import torch

import meshtrace
from examples.basics import tp_mlp
from tools.write_reference import BORROWED, PAGE, chapters, items, page, sections

ENTRIES = [entry for part in chapters().values() for entry in part if entry.name not in BORROWED]


def each_of(entries):
    return pytest.mark.parametrize("entry", entries, ids=[entry.name for entry in entries])


def fields_of(cls):
    """The public names that a class annotates, and an exception's constructor arguments."""
    names = {*inspect.get_annotations(cls), *getattr(cls, "__dataclass_fields__", ())}
    if issubclass(cls, Exception) and "__init__" in vars(cls):
        names |= set(inspect.signature(cls).parameters)
    return {name for name in names if not name.startswith("_")}


@pytest.fixture(scope="module")
def trace():
    return meshtrace.trace(tp_mlp)


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "run: python tools/write_reference.py"


@each_of(ENTRIES)
def test_the_docstring_is_complete(entry):
    parts = dict(sections(entry.docstring))
    assert parts[""], "it has no summary"

    def named_in(title):
        listed = (names.split(", ") for names, _ in items(parts.get(title, "")))
        return {name.lstrip("*") for names in listed for name in names}

    if isinstance(entry.value, property):
        return
    if inspect.isclass(entry.value):
        assert fields_of(entry.value) <= named_in("Attributes")
    else:
        assert named_in("Args") == {each.name for each in entry.parameters}
    call = f".{entry.name.rpartition('.')[2]}("
    shown_by_its_class = entry.owner and call in entry.owner.__doc__.partition("Example:")[2]
    assert ">>> " in parts.get("Example", "") or shown_by_its_class, "it has no example"


@each_of([entry for entry in ENTRIES if ">>> " in entry.docstring])
def test_the_example_runs(entry, trace, mesh, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"meshtrace": meshtrace, "torch": torch, "tp_mlp": tp_mlp, "trace": trace, "mesh": mesh}
    names["__name__"] = "__main__"
    example = doctest.DocTestParser().get_doctest(entry.docstring, names, entry.name, None, 0)
    report = []
    try:
        # Dynamo keeps names in the globals of the code that it compiled, and deletes them later.
        runner = doctest.DocTestRunner(verbose=False)
        result = runner.run(example, out=report.append, clear_globs=False)
    finally:
        meshtrace.opaque.uninstall()
        meshtrace.sharding.uninstall()
    assert not result.failed, "".join(report)
