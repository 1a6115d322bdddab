"""Stand-ins for packages that need CUDA. Each lists its modules and their names in ``MODULES``.

They compute what the real kernels do, and keep the same tensors for the backward.
"""
