"""The fence on a system without seccomp's notifications, made of patches to Python's functions."""
