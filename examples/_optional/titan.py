"""torchtitan's Llama 3 with tensor parallelism, FSDP2 and activation checkpointing.

It needs `pip install torchtitan==0.2.2`, so `meshtrace check examples` passes this folder over.
"""

import importlib.util
import sys
from unittest.mock import MagicMock

import torch

import meshtrace

if importlib.util.find_spec("triton") is None:
    # torchtitan imports triton for kernels that Llama never calls, and CPU builds of torch lack it.
    import torch._inductor.compile_fx  # It must look for triton before the stand-in is there.

    sys.modules["triton"] = sys.modules["triton.language"] = MagicMock()

from torchtitan.config import JobConfig
from torchtitan.distributed import ParallelDims
from torchtitan.models.llama3 import Transformer, TransformerModelArgs, parallelize_llama

if isinstance(sys.modules.get("triton"), MagicMock):
    del sys.modules["triton"]


@meshtrace.program(mesh={"dp": 2, "tp": 2}, compile="manual", device="cuda")
def llama3(mesh):
    job = JobConfig()
    job.training.seq_len, job.training.mixed_precision_param = 16, "float32"
    job.activation_checkpoint.mode = "full"
    job.parallelism.disable_loss_parallel = True
    dp, tp = mesh.shape
    dims = ParallelDims(
        dp_replicate=1, dp_shard=dp, cp=1, tp=tp, pp=1, ep=1, etp=1, world_size=dp * tp
    )
    model = Transformer(
        TransformerModelArgs(dim=64, n_layers=2, n_heads=4, vocab_size=128, max_seq_len=16)
    )
    with torch.no_grad():
        model.init_weights()
    return parallelize_llama(model, dims, job), (torch.randint(128, (2, 16)),)
