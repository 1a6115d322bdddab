"""What a laptop lacks: GPUs, memory for the weights, a network, a shared disk and a GPU compiler.

``specs.Machine`` says which of these a rank needs, and ``stand_ins`` puts them in place.
"""
