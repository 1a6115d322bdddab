"""The ``meshtrace_golden`` fixture. pytest loads this in every run, so it imports next to nothing.

The short names, ``golden`` and ``--golden-...``, are ours only where no other plugin has them.
"""

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from meshtrace.pytest_plugin.ledger import Ledger

if TYPE_CHECKING:
    from meshtrace.pytest_plugin.fixture import GoldenFixture

_LEDGER = pytest.StashKey[Ledger]()
_FLAGS = {
    "update": "write meshtrace goldens",
    "prune": "delete unused meshtrace goldens",
    "variant": "with an update: write for this torch version alone",
}


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    for name, text in _FLAGS.items():
        parser.getgroup("meshtrace").addoption(
            f"--meshtrace-{name}", action="store_true", help=text
        )
    if pluginmanager._conftest_plugins:  # A conftest loads us, too late for the hook below.
        _add_short_fixture(pluginmanager)
        _add_short_flags(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser
) -> Generator[None, object, object]:
    """The fixture comes before the conftests, which may override it; the flags come after them."""
    _add_short_fixture(early_config.pluginmanager)
    result = yield
    _add_short_flags(parser)
    return result


def _add_short_flags(parser: pytest.Parser) -> None:
    taken = {
        name
        for group in (*parser._groups, parser._anonymous)
        for option in group.options
        for name in option.names()
    }
    for name in _FLAGS:
        if (short := f"--golden-{name}") not in taken:
            dest, text = f"meshtrace_{name}", f"the same as --meshtrace-{name}"
            parser.getgroup("meshtrace").addoption(short, action="store_true", dest=dest, help=text)


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_LEDGER] = Ledger(config)
    config.pluginmanager.register(config.stash[_LEDGER], "meshtrace-ledger")


def _add_short_fixture(manager: pytest.PytestPluginManager) -> None:
    if not any(map(_has_golden_fixture, manager.get_plugins())):
        manager.register(_ShortName(), "meshtrace-golden")


def _has_golden_fixture(plugin: object) -> bool:
    members = vars(type(plugin)) | getattr(plugin, "__dict__", {})
    return "golden" in members or any(
        type(member) is type(meshtrace_golden) and getattr(member, "name", None) == "golden"
        for member in members.values()
    )


@pytest.fixture
def meshtrace_golden(request: pytest.FixtureRequest) -> "GoldenFixture":
    """``meshtrace_golden.check(program)`` compares a program's collectives with a golden."""
    from meshtrace.pytest_plugin.fixture import GoldenFixture

    return GoldenFixture(request.node, request.config.stash[_LEDGER])


class _ShortName:
    @pytest.fixture
    def golden(self, meshtrace_golden: "GoldenFixture") -> "GoldenFixture":
        """The same as ``meshtrace_golden``."""
        return meshtrace_golden
