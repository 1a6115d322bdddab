"""A Hugging Face Trainer on a small Llama: DDP, or with `--fsdp` FSDP2."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
config = LlamaConfig(
    num_hidden_layers=2,
    hidden_size=64,
    intermediate_size=128,
    num_attention_heads=4,
    vocab_size=256,
)
texts = [{"input_ids": row, "labels": row} for row in torch.randint(256, (256, 16))]
sharding = {"fsdp": True, "fsdp_config": {"version": 2}} if "--fsdp" in sys.argv else {}
arguments = TrainingArguments(
    output_dir="checkpoints",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    max_steps=4,
    logging_steps=1,
    save_steps=2,
    save_total_limit=1,
    report_to="none",
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),
    **sharding,
)
trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=texts)
trainer.train()
