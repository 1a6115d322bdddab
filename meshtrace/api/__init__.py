"""Tracing and checking put together, for Python callers and for the command line."""
