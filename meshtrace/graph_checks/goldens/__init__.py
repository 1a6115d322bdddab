"""Goldens: their text, their files, and how two of them differ."""
