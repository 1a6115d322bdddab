"""Hugging Face models, parallelised by their own tp_plan. Nothing is downloaded."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig, Qwen3Config
from transformers.distributed import DistributedConfig

import meshtrace

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 64,
    "use_cache": False,
}


def by_own_plan(config, mesh, **options):
    """What from_pretrained(distributed_config=...) does, for a model built from its config."""
    model = AutoModelForCausalLM.from_config(config)
    wanted = DistributedConfig(tp_size=mesh.size(), **options)
    wanted, _, meshes = model.prepare_distribute_model(wanted)
    return model.maybe_distribute_model(model, wanted, meshes), (torch.randint(64, (2, 8)),)


@meshtrace.program(mesh={"tp": 2}, compile="blocks")
def llama(mesh):
    return by_own_plan(LlamaConfig(**SIZES), mesh)


@meshtrace.program(mesh={"tp": 2}, compile="blocks")
def qwen3(mesh):
    return by_own_plan(Qwen3Config(**SIZES), mesh)


@meshtrace.program(mesh={"tp": 2}, compile="blocks")
def mixtral(mesh):
    """A mixture of experts. Its tp_plan shards attention, and leaves the experts whole."""
    return by_own_plan(MixtralConfig(**SIZES, num_local_experts=4), mesh)


@meshtrace.program(mesh={"tp": 2}, compile="export", compile_options={"training": True})
def qwen3_exported(mesh):
    """Its graph golden shows each DTensorSpec inline, and the hooks on the norms' gradients."""
    return by_own_plan(Qwen3Config(**SIZES | {"num_hidden_layers": 1}), mesh)
