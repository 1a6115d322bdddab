"""DeepSpeed's ZeRO with its own optimizer, in a loop of one's own or under the Trainer."""

import argparse

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, default=2)
parser.add_argument("--offload", action="store_true", help="keep the optimizer on the host")
parser.add_argument("--trainer", action="store_true")
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()

zero = {"stage": args.stage, "reduce_bucket_size": 1 << 20}
if args.stage == 3:
    zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
if args.offload:
    zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 5e-5}},
    "zero_optimization": zero,
}
deepspeed.init_distributed()
torch.manual_seed(0)

if args.trainer:
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    arguments = TrainingArguments(
        output_dir="checkpoints",
        deepspeed=config,
        per_device_train_batch_size=2,
        bf16=True,
        max_steps=4,
        report_to="none",
        disable_tqdm=True,
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, vocab_size=256, **sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (64, 16))]
    Trainer(model, arguments, train_dataset=rows).train()
else:
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    data = torch.Generator().manual_seed(engine.global_rank)
    for _ in range(4):
        batch = torch.randn(2, 64, generator=data).to(engine.device, torch.bfloat16)
        engine.backward(engine(batch).float().square().mean())
        engine.step()
