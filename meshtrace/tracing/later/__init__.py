"""Following a job's loop past the traced steps, and then its ending.

The script's own Python goes on running. What repeats is replayed: the model's forward, the
backward, clipping and the update.
"""
