"""The ``golden`` fixture. pytest loads this in every run, so it imports next to nothing."""

from typing import TYPE_CHECKING

import pytest

from meshtrace.pytest_plugin.ledger import Ledger

if TYPE_CHECKING:
    from meshtrace.pytest_plugin.fixture import GoldenFixture

_LEDGER = pytest.StashKey[Ledger]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("meshtrace")
    group.addoption("--golden-update", action="store_true", help="write meshtrace goldens")
    group.addoption("--golden-prune", action="store_true", help="delete unused meshtrace goldens")
    group.addoption(
        "--golden-variant",
        action="store_true",
        help="with --golden-update: write for this torch version alone",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_LEDGER] = Ledger(config)
    config.pluginmanager.register(config.stash[_LEDGER], "meshtrace-ledger")


@pytest.fixture
def golden(request: pytest.FixtureRequest) -> "GoldenFixture":
    """``golden.check(program)`` compares a program's collectives with this test's golden."""
    from meshtrace.pytest_plugin.fixture import GoldenFixture

    return GoldenFixture(request.node, request.config.stash[_LEDGER])
