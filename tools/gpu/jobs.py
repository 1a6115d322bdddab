"""Training jobs for one GPU. With --measure it prints JSON: the name, memory and step time."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

BF16 = torch.bfloat16


class Experts(nn.Module):
    """Each token goes to two of eight experts, which are padded to one capacity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, 8)
        self.up, self.down = (
            nn.Parameter(torch.randn(8, *s) / 50) for s in ((width, 2 * width), (2 * width, width))
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, 1)
        shares, chosen = self.router(rows).softmax(-1).topk(2)
        order = chosen.flatten().argsort()
        out = F.silu(rows[order // 2].view(8, -1, x.size(-1)) @ self.up) @ self.down
        out = out.flatten(0, 1) * shares.flatten()[order, None]
        return torch.zeros_like(rows).index_add(0, order // 2, out.to(rows.dtype)).view_as(x)


class Block(nn.Module):
    def __init__(self, width: int, dropout: float, by_hand: bool, has_experts: bool) -> None:
        super().__init__()
        self.dropout, self.by_hand = dropout, by_hand
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = (
            Experts(width)
            if has_experts
            else nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            each.unflatten(-1, (-1, 64)).transpose(1, 2)
            for each in self.qkv(self.first(x)).chunk(3, -1)
        )
        if self.by_hand:
            hidden = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
            y = (q @ k.mT / 8).masked_fill(hidden, -torch.inf).softmax(-1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + F.dropout(self.out(y.transpose(1, 2).flatten(2)), self.dropout)
        return x + F.dropout(self.mlp(self.second(x)), self.dropout)


class Gpt(nn.Module):
    def __init__(
        self,
        width: int = 768,
        depth: int = 12,
        words: int = 50304,
        dropout: float = 0,
        by_hand: bool = False,
        has_experts: bool = False,
        recomputes: bool = False,
    ) -> None:
        super().__init__()
        self.recomputes, self.table = recomputes, nn.Embedding(words, width)
        self.layers = nn.ModuleList(
            Block(width, dropout, by_hand, has_experts) for _ in range(depth)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.table(ids)
        for block in self.layers:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return self.loss(self.head(self.norm(x)), ids)

    def loss(self, scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(scores.flatten(0, 1), ids.flatten())


class FromTransformers(nn.Module):
    def __init__(self, kind: str, **sizes: int) -> None:
        super().__init__()
        import transformers

        heads = {"Bert": "ForMaskedLM", "GPT2": "LMHeadModel"}
        config = getattr(transformers, f"{kind}Config")(use_cache=False, **sizes)
        self.model = getattr(transformers, kind + heads.get(kind, "ForCausalLM"))(config)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, labels=ids).loss


class Residual(nn.Module):
    def __init__(self, inner: nn.Module, short: nn.Module | None = None) -> None:
        super().__init__()
        self.inner, self.short = inner, short or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x) + self.short(x)


class Scored(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).float().square().mean()


def resnet() -> nn.Module:
    def unit(given: int, made: int, size: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(given, made, size, stride, size // 2, bias=False), nn.BatchNorm2d(made)]

    layers, given = [*unit(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(count):
            stride = 2 if index == 0 and width > 64 else 1
            inner = nn.Sequential(
                *unit(given, width, 1),
                nn.ReLU(True),
                *unit(width, width, 3, stride),
                nn.ReLU(True),
                *unit(width, 4 * width, 1),
            )
            short = None if index else nn.Sequential(*unit(given, 4 * width, 1, stride))
            layers, given = [*layers, Residual(inner, short), nn.ReLU(True)], 4 * width
    return Scored(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(given, 1000))


def autoencoder() -> nn.Module:
    def block(width: int) -> nn.Module:
        halves = (
            [nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, width, 3, 1, 1)] for _ in range(2)
        )
        return Residual(nn.Sequential(*(each for half in halves for each in half)))

    down = [nn.Conv2d(3, 128, 3, 1, 1), block(128), nn.Conv2d(128, 256, 3, 2, 1), block(256)]
    middle = [nn.Conv2d(256, 512, 3, 2, 1), block(512), block(512), nn.Upsample(scale_factor=2)]
    up = [nn.Conv2d(512, 256, 3, 1, 1), block(256), nn.Upsample(scale_factor=2)]
    return Scored(
        *down, *middle, *up, nn.Conv2d(256, 128, 3, 1, 1), block(128), nn.Conv2d(128, 3, 1)
    )


class Vit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 768, 16, 16)
        block = partial(
            nn.TransformerEncoderLayer,
            768,
            12,
            3072,
            0.0,
            "gelu",
            batch_first=True,
            norm_first=True,
        )
        self.layers = Scored(*(block() for _ in range(12)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(self.patches(x).flatten(2).mT)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(10000, 1024), nn.Linear(1024, 10000)
        self.lstm = nn.LSTM(1024, 1024, 3, batch_first=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(
            self.head(self.lstm(self.table(ids))[0]).flatten(0, 1), ids.flatten()
        )


class Chosen(Gpt):
    """It takes its tokens' log-probabilities with `gather`, as DPO and GRPO do."""

    def loss(self, scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return (scores.logsumexp(-1) - scores.gather(-1, ids[..., None])[..., 0]).mean()


class Transposed(Gpt):
    def loss(self, scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(scores.transpose(1, 2), ids)


def mobile() -> nn.Module:
    def unit(given: int, made: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
        convolution = nn.Conv2d(given, made, size, stride, size // 2, groups=groups, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(made), nn.SiLU())

    layers, given = [unit(3, 32, 3, 2)], 32
    for made, size, count in ((32, 3, 2), (64, 5, 3), (128, 3, 4), (256, 5, 3)):
        for index in range(count):
            wide, stride = 4 * given, 1 if index else 2
            layers += [
                unit(given, wide, 1),
                unit(wide, wide, size, stride, wide),
                unit(wide, made, 1),
            ]
            given = made
    return Scored(*layers)


def segmenter() -> nn.Module:
    def level(given: int, made: int, resize: nn.Module) -> list[nn.Module]:
        pairs = ((given, made), (made, made))
        units = ([nn.Conv2d(*pair, 3, 1, 1), nn.BatchNorm2d(made), nn.ReLU(True)] for pair in pairs)
        return [*(each for unit in units for each in unit), resize]

    down = [level(*pair, nn.MaxPool2d(2)) for pair in ((3, 64), (64, 128), (128, 256))]
    enlarge = nn.Upsample(scale_factor=2, mode="bilinear")
    up = [level(*pair, enlarge) for pair in ((256, 256), (256, 128), (128, 64))]
    return Scored(*(each for layers in (*down, *up) for each in layers), nn.Conv2d(64, 21, 1))


@dataclass
class Job:
    build: Callable[[], nn.Module]
    #: The shape of token ids, or of images.
    batch: tuple[int, ...]
    #: Words for what differs from float32 weights under autocast, with AdamW's foreach path.
    options: str = ""


LARGE = partial(Gpt, 2048, 16, 32000)
LLAMA = partial(
    FromTransformers,
    "Llama",
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
)
IMAGES = (256, 3, 224, 224)
JOBS = {
    "gpt": Job(Gpt, (16, 1024)),
    "gpt_small_batch": Job(Gpt, (1, 256)),
    "gpt_compiled": Job(Gpt, (32, 1024), "compiled fused"),
    "gpt_dropout": Job(partial(Gpt, dropout=0.1), (16, 1024)),
    "gpt_odd_vocabulary": Job(partial(Gpt, words=50257), (16, 1024)),
    "gpt_attention_by_hand": Job(partial(Gpt, by_hand=True), (16, 1024)),
    "gpt_float32": Job(Gpt, (8, 1024), "float32"),
    "gpt_tf32": Job(Gpt, (16, 1024), "float32 tf32"),
    "gpt_experts": Job(partial(Gpt, 1024, 8, has_experts=True), (16, 1024)),
    "large_ddp": Job(LARGE, (8, 2048), "ddp"),
    "large_fsdp": Job(LARGE, (8, 2048), "fsdp"),
    "large_recomputed": Job(partial(LARGE, recomputes=True), (8, 4096), "bfloat16 fused"),
    "large_expandable": Job(LARGE, (8, 2048), "expandable"),
    "llama": Job(LLAMA, (4, 2048), "bfloat16 fused"),
    "llama_autocast": Job(LLAMA, (2, 4096)),
    "bert": Job(partial(FromTransformers, "Bert"), (64, 512)),
    "vit": Job(Vit, IMAGES),
    "resnet": Job(resnet, IMAGES),
    "resnet_channels_last": Job(resnet, IMAGES, "last"),
    "resnet_float32": Job(resnet, IMAGES, "float32"),
    "autoencoder": Job(autoencoder, (16, 3, 256, 256)),
    "lstm": Job(Recurrent, (128, 256), "float32"),
}
QWEN = partial(
    FromTransformers,
    "Qwen3",
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
)
#: No cost of a kernel and no constant was chosen with these in view.
HELD_OUT = {
    "gpt2": Job(partial(FromTransformers, "GPT2", n_embd=1024, n_layer=24, n_head=16), (8, 1024)),
    "qwen3": Job(QWEN, (4, 2048), "bfloat16"),
    "neox": Job(
        partial(
            FromTransformers,
            "GPTNeoX",
            hidden_size=2048,
            intermediate_size=8192,
            num_hidden_layers=12,
            num_attention_heads=16,
        ),
        (8, 2048),
        "fused",
    ),
    "chosen_tokens": Job(partial(Chosen, 1024, 8, 128256), (8, 2048), "bfloat16"),
    "transposed_scores": Job(partial(Transposed, 1024, 8, 32000), (16, 1024)),
    "short_texts": Job(
        partial(FromTransformers, "Bert", hidden_size=1024, num_attention_heads=16), (256, 128)
    ),
    "mobile": Job(mobile, (128, 3, 224, 224)),
    "mobile_channels_last": Job(mobile, (128, 3, 224, 224), "last"),
    "segmenter": Job(segmenter, (16, 3, 512, 512)),
    "segmenter_float32": Job(segmenter, (8, 3, 512, 512), "float32"),
}
JOBS |= HELD_OUT


def prepared(job: Job) -> Callable[[], None]:
    """Return the job's step."""
    options = job.options.split()
    torch.set_float32_matmul_precision("high" if "tf32" in options else "highest")
    with torch.device("cuda"):
        model = job.build().to(BF16 if "bfloat16" in options else torch.float32)
        batch = torch.randn(job.batch) if len(job.batch) == 4 else torch.randint(10000, job.batch)
    if "last" in options:
        model, batch = (each.to(memory_format=torch.channels_last) for each in (model, batch))
    for block in model.layers if "compiled" in options else ():
        block.compile()
    for part in (*model.layers, model) if "fsdp" in options else ():
        fully_shard(part, mp_policy=MixedPrecisionPolicy(BF16, torch.float32))
    if "ddp" in options:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused="fused" in options or None)

    def step() -> None:
        with torch.autocast("cuda", BF16, not {"float32", "bfloat16", "fsdp"} & {*options}):
            loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    return step


def measured(step: Callable[[], None]) -> dict[str, float]:
    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    timed(3)
    free, total = torch.cuda.mem_get_info()
    return {
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "outside": total - free - torch.cuda.memory_reserved(),
        "seconds": round(statistics.median(timed(4) for _ in range(3)), 5),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=JOBS)
    parser.add_argument("--batch", type=int, help="another number of samples")
    parser.add_argument("--measure", action="store_true")
    options = parser.parse_args()
    job = JOBS[options.name]
    job.batch = (options.batch or job.batch[0], *job.batch[1:])
    if "expandable" in job.options:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    dist.init_process_group("nccl")
    step = prepared(job)
    if options.measure:
        print(json.dumps([options.name, measured(step)]))
    else:
        for _ in range(3):
            step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
