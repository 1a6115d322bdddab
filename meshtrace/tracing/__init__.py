"""The caller's side of a trace: defining workloads, choosing ranks, and running their processes.

Nothing here loads torch; only ranks pay for it.
"""
