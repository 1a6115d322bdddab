"""Hugging Face Llama at the shapes of Llama-3-8B, as a GPU job: FSDP2 over all ranks, compiled blocks.

    torchrun --nnodes 64 --nproc-per-node 8 llama_8b.py

Each step has 65 all_gathers, 33 reduce_scatters and 2 all_reduces (the clipping norm and the logged
loss), and no error finding. `--small` runs on a CPU: 2 layers, so 5, 3 and 2.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--small", action="store_true")
parser.add_argument("--layers", type=int, default=32)
options = parser.parse_args()
layers, width, vocabulary, length = (
    (2, 128, 512, 16) if options.small else (options.layers, 4096, 128256, 8192)
)

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),), mesh_dim_names=("dp",))

config = LlamaConfig(
    num_hidden_layers=layers,
    hidden_size=width,
    intermediate_size=width * 7 // 2,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=vocabulary,
    max_position_embeddings=length,
    use_cache=False,
)
with torch.device("meta"):
    model = LlamaForCausalLM(config)
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for block in model.model.layers:
    if not options.small:
        block.compile()
    fully_shard(block, mesh=mesh, mp_policy=policy)
fully_shard(model, mesh=mesh, mp_policy=policy)
model.to_empty(device=device)
model.init_weights()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

data = torch.Generator().manual_seed(dist.get_rank())
for step in range(8):
    tokens = torch.randint(vocabulary, (1, length), generator=data).to(device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    mean = loss.detach() / dist.get_world_size()
    dist.all_reduce(mean)
    if dist.get_rank() == 0:
        print(f"step {step}: loss {mean.item():.3f}")
dist.destroy_process_group()
