"""A rank of the user's own job: its launch, its script, and the other ways that it could go."""
