"""Following where each value of a rank comes from, into an ``ir.lineage`` graph."""
