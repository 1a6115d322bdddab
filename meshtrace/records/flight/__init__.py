"""torch's flight recorder: what its dumps say about a job that hung."""
