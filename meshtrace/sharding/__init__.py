"""Opt-in remedies for collectives that should not be there."""
