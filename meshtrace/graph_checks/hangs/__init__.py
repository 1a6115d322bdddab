"""``rank-mismatch``, ``deadlock`` and ``invalid-call``: calls that would hang or fail."""
