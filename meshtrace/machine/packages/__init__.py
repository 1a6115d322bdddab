"""Stand-ins for packages that need CUDA."""
