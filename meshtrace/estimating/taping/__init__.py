"""The tape of a rank: its kernels, allocations and waits, from which a step is estimated."""
