"""The Trainer, Lightning or DeepSpeed, saving and resuming as their manuals say. `STACK [FAULT]`"""

import os
import sys

import torch
from torch import nn

stack, fault = sys.argv[1], "".join(sys.argv[2:])
torch.manual_seed(0)


def hugging_face():
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=1, vocab_size=64, attention_dropout=0.1, **sizes)
    arguments = TrainingArguments(
        output_dir="out",
        per_device_train_batch_size=2,
        max_steps=20,
        save_steps=6,
        save_only_model=fault == "only_model",
        ignore_data_skip=fault == "no_skip",
        report_to="none",
        disable_tqdm=True,
        **({"fsdp": True, "fsdp_config": {"version": 2}} if stack == "hf_fsdp" else {}),
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (128, 8))]
    trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=os.path.isdir("out/checkpoint-6") or None)


def lightning():
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))

        def training_step(self, x):
            return self.net(x).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        "out", "last", enable_version_counter=False
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(strategy="ddp", devices=2, max_epochs=4, callbacks=saving, **quiet)
    path = "out/last.ckpt" if os.path.exists("out/last.ckpt") else None
    loader = torch.utils.data.DataLoader(torch.randn(40, 8), 4, shuffle=True)
    if path and fault == "only_weights":
        trainer.fit(Net.load_from_checkpoint(path), loader)
    else:
        trainer.fit(Net(), loader, ckpt_path=path)


def zero():
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 20}},
        "zero_optimization": {"stage": int(stack[-1]), "reduce_bucket_size": 1 << 16},
    }
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
    engine, *_ = deepspeed.initialize(None, model, None, model.parameters(), config=config)
    if os.path.isdir("out"):
        engine.load_checkpoint("out", load_optimizer_states=fault != "no_moments")
    for step in range(engine.global_steps + 1, 10):
        data = torch.Generator().manual_seed(step * 8 + engine.global_rank)
        batch = torch.randn(2, 16, generator=data).to(engine.device, torch.bfloat16)
        engine.backward(engine(batch).float().square().mean())
        engine.step()
        if step == 5:
            engine.save_checkpoint("out")


{"hf": hugging_face, "li": lightning, "ze": zero}[stack[:2]]()
