"""The names, signatures and flags that the manual shows. Lines may be added, never changed."""

import inspect
import re

import typer

import meshtrace
from meshtrace.cli.commands import app
from meshtrace.ir.selection import Selection
from meshtrace.pytest_plugin.fixture import GoldenFixture
from tests.builders import ROOT
from tools.write_reference import INTERNAL


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def describe(path, value):
    if not inspect.isclass(value):
        yield path + signature(value)
        return
    yield path
    if value.__module__.startswith("meshtrace"):
        members = {**dict.fromkeys(getattr(value, "__dataclass_fields__", ())), **vars(value)}
        for name, member in members.items():
            function = getattr(member, "__func__", member)
            if not (name.startswith("_") or name in INTERNAL):
                yield f"{path}.{name}" + (
                    signature(function) if inspect.isfunction(function) else ""
                )


def public_names():
    for module in (meshtrace, meshtrace.opaque, meshtrace.sharding):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from describe("Trace.collectives()", Selection)
    yield from describe("golden", GoldenFixture)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"meshtrace {name} {flag}" for each in command.params for flag in each.opts)


def test_nothing_public_has_moved_and_nothing_new_is_unlisted():
    listed, names = (
        set((ROOT / "tests/public_names.txt").read_text().splitlines()),
        set(public_names()),
    )
    assert names - listed == set()
    for line in listed - names:  # A signature may only have gained arguments that have defaults.
        grown = re.escape(line.removesuffix(")")) + r"(, (\*|\w+=[^,]+))+\)"
        assert any(re.fullmatch(grown, name) for name in names), line
