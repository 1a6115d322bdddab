"""A LightningModule under DDP, with a logged metric, a CSV logger and checkpoints."""

import os

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch, index):
        x, y = batch
        loss = F.cross_entropy(self.net(x), y)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
dataset = TensorDataset(torch.randn(512, 32), torch.randint(10, (512,)))
devices = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    strategy="ddp",
    devices=devices,
    num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
    max_steps=4,
    gradient_clip_val=1.0,
    log_every_n_steps=1,
    logger=CSVLogger("logs"),
    callbacks=[ModelCheckpoint(every_n_train_steps=2)],
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Classifier(), DataLoader(dataset, batch_size=4, shuffle=True))
