"""``verify``: run the reference and the ranks, and gather what is wrong."""
