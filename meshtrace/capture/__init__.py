"""Watching one rank, without changing what it does.

The modules here turn what the rank does into a stream of ``events``. Each module in ``observers``
asks one question of that stream. ``Capture`` puts the two together.
"""
