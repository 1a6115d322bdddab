"""The Trainer or Lightning with early stopping, and a rate that falls on a plateau: `STACK MODE`.

With `faulty`, rank 0 alone waits in step 30. With `unsynced`, each rank judges its own plateau.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

stack, mode, is_faulty = sys.argv[1], sys.argv[2], "faulty" in sys.argv
torch.manual_seed(0)


def after(step):
    if is_faulty and step == 30 and dist.get_rank() == 0:
        dist.barrier()


def hugging_face():
    import transformers as hf

    class Late(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after(state.global_step)

    def accuracy(result):
        return {"accuracy": (result.predictions > 1.5).mean() + result.predictions.mean() / 1e3}

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    arguments = hf.TrainingArguments(
        output_dir="out",
        max_steps=35,
        eval_strategy="steps",
        eval_steps=5,
        save_steps=5,
        metric_for_best_model="loss" if mode == "min" else "accuracy",
        lr_scheduler_type="reduce_lr_on_plateau",
        load_best_model_at_end=True,
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 8))]
    config = hf.LlamaConfig(num_hidden_layers=1, vocab_size=64, use_cache=False, **sizes)
    hf.Trainer(
        hf.LlamaForCausalLM(config),
        arguments,
        train_dataset=rows,
        eval_dataset=rows[:32],
        compute_metrics=accuracy if mode == "max" else None,
        callbacks=[hf.EarlyStoppingCallback(2), Late()],
    ).train()


def lightning():
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(8, 8)

        def training_step(self, x):
            after(self.global_step)
            return self.net(x).square().mean()

        def validation_step(self, x):
            score = self.net(x).square().mean()
            self.log("score", score, sync_dist=True)
            self.log("level", score, sync_dist="unsynced" not in sys.argv)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return [optimizer], [{"scheduler": plateau, "monitor": "level"}]

    callbacks = lightning.pytorch.callbacks
    watching = [
        callbacks.EarlyStopping("score", patience=2, mode=mode),
        callbacks.ModelCheckpoint("out", monitor="score", mode=mode),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        strategy="ddp", devices=2, max_epochs=7, callbacks=watching, **quiet
    )
    loader = torch.utils.data.DataLoader(torch.randn(40, 8), 4)
    trainer.fit(Net(), loader, loader)


{"hf": hugging_face, "lightning": lightning}[stack]()
