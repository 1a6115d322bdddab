"""Comparing a program on real ranks with its single-process reference."""
