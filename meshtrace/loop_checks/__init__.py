"""Questions about the training loop: whether ranks stay equal, and whether they branch alike."""
