"""A small DDP job that saves and resumes. The manual's examples put bugs into it."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
data = TensorDataset(torch.randn(640, 16), torch.randn(640, 1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=64 // world, sampler=sampler)
net = nn.Sequential(nn.Linear(16, 4096), nn.GELU(), nn.Linear(4096, 1)).cuda()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())

first_epoch = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])
    first_epoch = saved["epoch"]

for epoch in range(first_epoch, 5):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = nn.functional.mse_loss(model(x.cuda()), y.cuda())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.all_reduce(total := loss.detach())
    if rank == 0:
        print(f"epoch {epoch}: loss {total.item() / world:.3f}")
        state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch + 1}
        torch.save(state, "last.pt")
dist.destroy_process_group()
