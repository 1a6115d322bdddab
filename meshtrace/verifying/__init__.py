"""``verify``: the ranks and a reference each record their numbers, and a third process compares."""
