"""The ``meshtrace`` command. It loads no torch itself: the ranks do."""

from meshtrace.cli.commands import app, main

__all__ = ["app", "main"]
