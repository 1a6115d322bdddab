"""Fake peers that pass the values which they know to each other, through the caller."""
