"""Observing a step inside one rank: its collectives, its graphs, and where each came from."""
