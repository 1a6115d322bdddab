"""Kineto profiles, as ``torch.profiler`` exports them."""
