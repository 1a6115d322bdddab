"""Checks that need only a trace, and no torch. They give Problems, which ``reports`` words."""
