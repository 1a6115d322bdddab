"""Help and usage errors, which typer and click write. `make lowest` runs these on the oldest typer."""

import pytest
import typer.main

import meshtrace
from meshtrace.cli.commands import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_a_command_and_each_of_its_flags(name, cli):
    overview, own = cli("--help"), cli(name, "--help")
    assert (overview.code, own.code) == (0, 0) and name in overview.out.split()
    flags = [flag for each in COMMANDS[name].params for flag in each.opts if flag.startswith("-")]
    assert flags and [flag for flag in flags if flag not in own.out] == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("trace", "Missing argument"),
        ("diff one.golden", "Missing argument"),
        ("report model.py", "Missing option"),
        ("trace model.py --steps many", "Invalid value"),
        ("check model.py --updat", "No such option"),
    ],
)
def test_a_usage_error_is_a_message(arguments, said, cli):
    result = cli(*arguments.split())
    assert result.code == 2 and said in result.err


def test_the_version(cli):
    assert cli("--version").out == f"meshtrace {meshtrace.__version__}\n"
