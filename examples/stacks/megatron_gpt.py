"""Megatron-Core's GPT with tensor, pipeline and data parallelism, and a distributed optimizer."""

import argparse
import os

import torch
from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

LENGTH, BATCH, VOCABULARY = 16, 2, 128
parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--pp", type=int, default=1)
args = parser.parse_args()

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
parallel_state.initialize_model_parallel(args.tp, args.pp)
torch.manual_seed(0)
tensor_parallel.model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=2,
    hidden_size=64,
    num_attention_heads=4,
    pipeline_dtype=torch.float32,
    tensor_model_parallel_size=args.tp,
    pipeline_model_parallel_size=args.pp,
    finalize_model_grads_func=distributed.finalize_model_grads,
)
gpt = GPTModel(
    config,
    get_gpt_layer_local_spec(),
    VOCABULARY,
    LENGTH,
    pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=parallel_state.is_pipeline_last_stage(),
).cuda()
sharded = {"use_distributed_optimizer": True}
model = distributed.DistributedDataParallel(
    config, distributed.DistributedDataParallelConfig(**sharded), gpt
)
adam = optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=1e-3, **sharded), [model])
data = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())


def forward(_, model):
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=data).cuda()
    places = torch.arange(LENGTH, device="cuda").expand(BATCH, -1)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
    losses = model(tokens[:, :-1], places, future, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {})


for _ in range(4):
    model.zero_grad_buffer()
    adam.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=model,
        num_microbatches=2,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
    )
    adam.step()
