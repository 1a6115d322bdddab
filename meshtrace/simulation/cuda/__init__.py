"""GPUs for a script to find, while its tensors stay on the CPU."""
