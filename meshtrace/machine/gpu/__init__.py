"""The GPUs that a rank believes it has. Its tensors stay on the CPU."""
