"""A rank of the user's own job: its launch, and its script."""
