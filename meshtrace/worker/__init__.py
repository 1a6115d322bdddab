"""A rank's side: running one workload in one world.

The calling process imports ``tasks``, ``workloads``, ``failures``, ``packing`` and ``protocol``,
so those load no torch.
"""
