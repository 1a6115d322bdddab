"""``untrained``: weights that ask for a gradient, and never change."""
