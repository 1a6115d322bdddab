"""Joining the files that a real job left behind into a trace. Nothing here needs torch."""
