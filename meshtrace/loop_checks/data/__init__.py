"""``same-data``: data-parallel ranks, or epochs, that get the same batches."""
