"""Tensors without values for weights and activations, and with values for what is small."""
