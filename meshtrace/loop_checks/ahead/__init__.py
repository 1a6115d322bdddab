"""What a training loop is still to do, read from its source. None of that source is run."""
