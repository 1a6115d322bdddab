"""``replicas-diverge`` and ``untied``: weights that should stay equal, and do not."""
