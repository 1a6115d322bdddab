"""The analyses. Each is one file that knows no other; ``worker.worlds`` lists them."""
