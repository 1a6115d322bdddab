"""Checks that need only a trace, and no torch."""
