"""The ``meshtrace`` command. It loads no torch itself: the ranks do."""

import sys

_TRACING = ("trace", "check", "verify", "estimate", "report", "doctor")


def main() -> None:
    """Run the command.

    The server takes seconds to warm up, so it starts before anything else is imported.
    """
    command, *rest = sys.argv[1:] or [""]
    is_light = (word in ("-h", "--help") or word.endswith(".json") for word in rest[:1])
    if command in _TRACING and not any(is_light) and sys.platform != "win32":
        from meshtrace.tracing.processes.servers import warm_server

        warm_server()
    from meshtrace.cli import commands

    commands.main()
