"""Watching one rank, without changing what it does.

The modules here turn what the rank does into a stream of ``events``. Each feature's ``Observer``
asks one question of that stream. ``Capture`` puts the two together.
"""
