"""Tensors that keep the values which a laptop can know, and stand-ins for all others."""
