"""What the host spends on each thing that it asks of the GPU, in microseconds.

These are round figures for Python and torch on a server's core, chosen with MiniTrainBench's runs
in view. The fit to published runs scales them all by one factor.
"""

#: An eager op that launches a kernel, with its share of autograd and of the model's Python.
OP = 18.0
VIEW = 6.0
#: What hooks on saved tensors add to an op, as those of checkpointing do.
HOOKS = 15.0
#: Each further tensor of an op that takes a list.
LISTED_TENSOR = 1.0
#: What DTensor adds to an op, once it has cached the op's sharding.
SUBCLASS_OP = 25.0
COLLECTIVE = 60.0
#: Recording an event or waiting for one. It stands for the Python around it, as in FSDP's hooks.
EVENT = 50.0
#: Entering a compiled graph, past its guards, and each kernel in it.
GRAPH, COMPILED_KERNEL = 100.0, 8.0
#: Replaying a CUDA graph, whatever it holds.
CUDA_GRAPH = 10.0
