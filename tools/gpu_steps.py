"""Training steps that fit one GPU. `torchrun --nproc-per-node 1 gpu_steps.py NAME` runs one.

It prints the step's time and memory as JSON, which is of use on a real GPU only.
"""

import json
import statistics
import sys
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint


class Step(NamedTuple):
    width: int
    layers: int
    batch: int
    length: int
    #: Any of autocast, bf16, checkpoint, compile, ddp, fsdp, fused, item and images.
    options: str


STEPS = {
    "tiny": Step(256, 4, 4, 128, "autocast"),
    "tiny_item": Step(256, 4, 4, 128, "autocast item"),
    "tiny_fsdp": Step(256, 4, 4, 128, "fsdp"),
    "tiny_compiled": Step(256, 4, 4, 128, "autocast compile"),
    "small": Step(768, 12, 4, 512, "autocast ddp"),
    "small_float": Step(768, 12, 4, 512, ""),
    "medium": Step(1024, 24, 8, 1024, "autocast ddp fused"),
    "medium_compiled": Step(1024, 24, 8, 1024, "autocast ddp fused compile"),
    "large": Step(2048, 16, 4, 2048, "fsdp"),
    "large_checkpointed": Step(2048, 16, 8, 2048, "fsdp checkpoint"),
    "large_compiled": Step(2048, 16, 4, 2048, "fsdp compile fused"),
    "wide": Step(4096, 8, 1, 8192, "bf16 fused"),
    "images": Step(256, 16, 64, 56, "autocast images"),
}
VOCABULARY = 32768


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        sizes = ((1, 3), (1, 1), (1, 6), (3, 1))
        self.qkv, self.out, self.up, self.down = (
            nn.Linear(a * width, b * width, bias=False) for a, b in sizes
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 128)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Net(nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        width, self.checkpoints = step.width, "checkpoint" in step.options
        if "images" in step.options:
            self.first = nn.Conv2d(3, width, 3, padding=1)
            self.blocks = nn.ModuleList(
                nn.Sequential(
                    nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()
                )
                for _ in range(step.layers)
            )
            self.last = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))
        else:
            self.first = nn.Embedding(VOCABULARY, width)
            self.blocks = nn.ModuleList(Block(width) for _ in range(step.layers))
            self.last = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return F.cross_entropy(self.last(x).flatten(0, -2).float(), labels.flatten())


def wrapped(model: Net, options: list[str]) -> nn.Module:
    for block in model.blocks if "compile" in options else ():
        block.compile()
    for part in (*model.blocks, model) if "fsdp" in options else ():
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    if "ddp" in options:
        return nn.parallel.DistributedDataParallel(model)
    return model.bfloat16() if "bf16" in options else model


def main(step: Step) -> None:
    options = step.options.split()
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    with torch.device("cuda"):
        model = wrapped(Net(step), options)
        x = labels = torch.randint(VOCABULARY, (step.batch, step.length))
        if "images" in options:
            x, labels = torch.randn(step.batch, 3, step.length, step.length), x[:, 0] % 1000
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused="fused" in options or None)
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        for _ in range(5):
            with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in options):
                loss = model(x, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if "item" in options:
                loss.item()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / 5)
    free, total = torch.cuda.mem_get_info()
    figures = {
        "seconds": round(statistics.median(times[1:]), 5),
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "outside_torch": total - free - torch.cuda.memory_reserved(),
    }
    print(json.dumps(figures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(STEPS[sys.argv[1]])
