"""The Trainer or Lightning, with settings from the command line: `STACK SETTINGS`."""

import json
import sys
from datetime import timedelta

import torch
from torch import nn

stack, settings = sys.argv[1], json.loads(sys.argv[2])
rows = torch.randn(100, 8)


def hugging_face():
    import transformers as hf

    class Net(nn.Linear):
        def forward(self, x, labels):
            return {"loss": super().forward(x).square().mean()}

    data = [{"x": row, "labels": row} for row in rows]
    quiet = {"report_to": "none", "disable_tqdm": True, "per_device_train_batch_size": 2}
    arguments = hf.TrainingArguments("out", **{"max_steps": 300, **quiet, **settings})
    hf.Trainer(Net(8, 8), arguments, train_dataset=data, eval_dataset=data[:4]).train()


def lightning():
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(8, 8)

        def training_step(self, x):
            return self.net(x).square().mean()

        def validation_step(self, x):
            self.log("score", self.net(x).mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows)

    callbacks = lightning.pytorch.callbacks
    saving = settings.pop("saving", {})
    if "train_time_interval" in saving:
        saving["train_time_interval"] = timedelta(seconds=saving["train_time_interval"])
    watching = [
        callbacks.ModelCheckpoint("out", **saving),
        callbacks.EarlyStopping("score", patience=99),
    ]
    data = Stream() if settings.pop("streams", False) else rows
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    loader = torch.utils.data.DataLoader
    trainer = lightning.Trainer(devices=1, max_epochs=6, callbacks=watching, **quiet, **settings)
    trainer.fit(Net(), loader(data, 2), loader(rows[:4], 2))


{"hf": hugging_face, "lightning": lightning}[stack]()
