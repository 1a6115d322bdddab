"""One function for each command, which the command line and Python callers share.

Each takes its ``Settings``, resolved once, goes down through tracing and checking, and yields
results for ``reports`` to show.
"""
