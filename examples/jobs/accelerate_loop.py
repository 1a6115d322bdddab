"""A loop of one's own under Accelerate, with accumulation, clipping, metrics and a checkpoint."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(
    gradient_accumulation_steps=2, mixed_precision="bf16", cpu=not torch.cuda.is_available()
)
set_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
rows = 32 * accelerator.num_processes
dataset = TensorDataset(torch.randn(rows, 32), torch.randint(10, (rows,)))
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), DataLoader(dataset, batch_size=4, shuffle=True)
)
for index, (x, y) in enumerate(loader):
    with accelerator.accumulate(model):
        loss = F.cross_entropy(model(x), y)
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        accelerator.print(f"loss {accelerator.gather(loss.detach()).mean().item():.3f}")
    if index == 3:
        accelerator.save_state("checkpoint")
