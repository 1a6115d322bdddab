"""Large calls of single layers, forward and backward: what each costs in memory and in time.

On a GPU it prints JSON: each case's name and figures. In a trace, `empty_cache` marks the tape
before each case's forward, before its backward and after that.
"""

import gc
import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

BF16, FLOAT = torch.bfloat16, torch.float32
Forward = Callable[[], torch.Tensor]
#: Each makes its operands, and returns its forward.
CASES: dict[str, Callable[[], Forward]] = {}
LEAVES: list[torch.Tensor] = []


def leaf(*shape: int, dtype: torch.dtype = BF16, is_last: bool = False) -> torch.Tensor:
    tensor = torch.randn(shape, dtype=dtype, device="cuda")
    LEAVES.append(tensor.contiguous(memory_format=torch.channels_last) if is_last else tensor)
    return LEAVES[-1].requires_grad_()


def ids(count: int, *shape: int) -> torch.Tensor:
    return torch.randint(count, shape, device="cuda")


def layer(
    build: Callable[[], nn.Module],
    *shape: int,
    dtype: torch.dtype = BF16,
    weights: torch.dtype | None = None,
    is_last: bool = False,
) -> Forward:
    module, x = build().to("cuda", weights or dtype), leaf(*shape, dtype=dtype, is_last=is_last)
    if is_last:
        module.to(memory_format=torch.channels_last)
    LEAVES.extend(module.parameters())
    return lambda: module(x)[0] if isinstance(module, nn.RNNBase) else module(x)


def linear(rows: int, depth: int, columns: int, precision: str = "bf16") -> Forward:
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    dtype = BF16 if precision == "bf16" else FLOAT
    return partial(F.linear, leaf(rows, depth, dtype=dtype), leaf(columns, depth, dtype=dtype))


def attention(
    kernel: str, batch: int, heads: int, shared: int, length: int, width: int, kind: str
) -> Forward:
    dtype = FLOAT if kind == "float32" else BF16
    tensors = [
        leaf(batch, length, n, width, dtype=dtype).transpose(1, 2) for n in (heads, shared, shared)
    ]
    mask = (
        torch.ones(batch, 1, length, length, dtype=torch.bool, device="cuda")
        if kind == "masked"
        else None
    )

    def forward() -> torch.Tensor:
        with sdpa_kernel(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")):
            return F.scaled_dot_product_attention(
                *tensors,
                mask,
                0.125 if kind == "dropout" else 0,
                kind in ("causal", "dropout"),
                enable_gqa=heads != shared,
            )

    return forward


for sizes in [
    (8192, 4096, 4096),
    (8192, 4096, 14336),
    (16384, 768, 3072),
    (16384, 768, 50304),
    (16384, 768, 50257),
    (16384, 768, 50258),
    (16384, 768, 50260),
    (8192, 4096, 11007),
    (8192, 2730, 1024),
    (8191, 4096, 4096),
    (2048, 2048, 2048),
    (512, 4096, 4096),
    (16384, 4096, 16),
    (65536, 256, 256),
]:
    CASES[f"matmul | {sizes}"] = partial(linear, *sizes)
for precision in ("tf32", "float32"):
    for sizes in [(8192, 4096, 4096), (16384, 768, 3072), (2048, 1024, 1024), (8192, 768, 50257)]:
        CASES[f"32-bit matmul | {precision} {sizes}"] = partial(linear, *sizes, precision)
for shape in [(64, 1024, 64, 1024), (64, 1024, 1024, 64), (8, 2048, 2048, 4096)]:
    CASES[f"matmul | batched {shape}"] = lambda s=shape: partial(
        torch.bmm, leaf(*s[:3]), leaf(s[0], *s[2:])
    )
for kernel in ("cudnn", "flash", "efficient"):
    for case in [
        (2, 32, 32, 4096, 128, "causal"),
        (1, 32, 8, 8192, 128, "causal"),
        (16, 12, 12, 1024, 64, "causal"),
        (16, 12, 12, 1024, 64, "dropout"),
        (64, 16, 16, 256, 64, "whole"),
        (2, 24, 24, 4096, 128, "whole"),
        (8, 16, 16, 2048, 128, "masked"),
        (16, 12, 12, 1024, 64, "float32"),
    ]:
        lacks = {"cudnn": ["float32"], "flash": ["float32", "masked"], "efficient": [8]}[kernel]
        if case[2] not in lacks and case[5] not in lacks:
            CASES[f"attention | {kernel} {case}"] = partial(attention, kernel, *case)
for dtype, is_last in [(BF16, True), (BF16, False), (FLOAT, False)]:
    way = f"{dtype}{', channels last' * is_last}"
    of_images = partial(partial, layer, dtype=dtype, is_last=is_last)
    for given, made, width, stride, groups, size, batch in [
        (3, 64, 7, 2, 1, 224, 128),
        (64, 64, 3, 1, 1, 56, 128),
        (256, 64, 1, 1, 1, 56, 128),
        (256, 256, 3, 1, 1, 14, 256),
        (512, 2048, 1, 1, 1, 7, 256),
        (320, 320, 3, 1, 1, 64, 16),
        (3, 768, 16, 16, 1, 224, 128),
        (192, 192, 7, 1, 192, 28, 128),
    ]:
        build = partial(
            nn.Conv2d,
            given,
            made,
            width,
            stride,
            width // 2 * (width % 2),
            groups=groups,
            bias=False,
        )
        CASES[f"convolution | {given}>{made} k{width} g{groups} at {size}, {way}"] = of_images(
            build, batch, given, size, size
        )
    CASES[f"norm | batch, {way}"] = of_images(
        partial(nn.BatchNorm2d, 256), 128, 256, 56, 56, weights=FLOAT
    )
    CASES[f"norm | group, {way}"] = of_images(partial(nn.GroupNorm, 32, 320), 32, 320, 64, 64)
    CASES[f"pooling | max, {way}"] = of_images(partial(nn.MaxPool2d, 3, 2, 1), 128, 64, 112, 112)
    CASES[f"pooling | average, {way}"] = of_images(partial(nn.AvgPool2d, 2), 128, 64, 112, 112)
    for mode in ("nearest", "bilinear"):
        CASES[f"pooling | {mode} upsampling, {way}"] = of_images(
            partial(nn.Upsample, scale_factor=2, mode=mode), 16, 256, 64, 64
        )
for dtype in (BF16, FLOAT):
    rows = partial(leaf, 16384, 4096, dtype=dtype)
    for name, build in {"layer": nn.LayerNorm, "rms": nn.RMSNorm}.items():
        for width in (768, 4096):
            CASES[f"norm | {name} {width}, {dtype}"] = partial(
                layer, partial(build, width), (1 << 26) // width, width, dtype=dtype
            )
    for name, function in {
        "elementwise | gelu": F.gelu,
        "elementwise | silu": F.silu,
        "elementwise | dropout": F.dropout,
        "elementwise | square": lambda x: x.pow(2),
        "elementwise | product": lambda x: x * x,
        "elementwise | broadcast": lambda x: x * x[0].detach(),
        "elementwise | mixed dtypes": lambda x: x * x[:, :1].detach().float(),
        "copy | cast": lambda x: x.half(),
        "copy | transpose": lambda x: x.t().contiguous(),
        "copy | heads": lambda x: x.view(4, 4096, 32, 128).transpose(1, 2).contiguous(),
        "copy | rotate": lambda x: torch.cat(x.view(-1, 128).chunk(2, -1)[::-1], -1),
        "reduction | softmax": lambda x: x.softmax(-1),
        "reduction | softmax in float32": lambda x: x.softmax(-1, dtype=FLOAT),
        "reduction | softmax of a transpose": lambda x: x.t().softmax(-1),
        "reduction | mean": lambda x: x.mean(-1),
        "reduction | columns": lambda x: x.sum(0),
        "reduction | sum in float32": lambda x: x.sum(-1, dtype=FLOAT),
        "reduction | norm": lambda x: x.norm(),
        "reduction | logsumexp": lambda x: x.logsumexp(-1),
        "reduction | cumsum": lambda x: x.cumsum(-1),
        "reduction | mse_loss": lambda x: F.mse_loss(x, x.detach()),
        "reduction | l1_loss": lambda x: F.l1_loss(x, x.detach()),
        "reduction | binary loss": lambda x: F.binary_cross_entropy_with_logits(x, x.detach()),
        "sorting | topk": lambda x: x.view(-1, 64).topk(8)[0],
        "sorting | sort": lambda x: x.sort()[0],
        "sorting | sort of long rows": lambda x: x.view(-1, 1 << 16).sort()[0],
    }.items():
        CASES[f"{name}, {dtype}"] = lambda function=function, rows=rows: partial(function, rows())
    CASES[f"reduction | cross_entropy, {dtype}"] = lambda dtype=dtype: partial(
        F.cross_entropy, leaf(8192, 50304, dtype=dtype), ids(50304, 8192)
    )
    CASES[f"reduction | cross_entropy of a transpose, {dtype}"] = lambda dtype=dtype: partial(
        F.cross_entropy, leaf(8, 1024, 32000, dtype=dtype).transpose(1, 2), ids(32000, 8, 1024)
    )
    CASES[f"look-up | embedding, {dtype}"] = lambda dtype=dtype: partial(
        F.embedding, ids(50304, 16, 1024), leaf(50304, 2048, dtype=dtype)
    )
    CASES[f"look-up | index, {dtype}"] = lambda rows=rows: partial(
        rows().__getitem__, ids(16384, 32768)
    )
    CASES[f"look-up | index_select, {dtype}"] = lambda rows=rows: partial(
        rows().index_select, 0, ids(16384, 32768)
    )
    CASES[f"look-up | index_add, {dtype}"] = lambda rows=rows: partial(
        rows().index_add, 0, ids(16384, 16384), rows()
    )
    for kind in (nn.LSTM, nn.GRU):
        CASES[f"recurrent | {kind.__name__}, {dtype}"] = partial(
            layer, partial(kind, 1024, 1024), 64, 256, 1024, dtype=dtype
        )


for shape in [
    (16, 21, 512, 512),
    (16, 512, 4096),
    (16, 4096, 512),
    (4, 32000, 4096),
    (32, 32000, 128),
]:
    CASES[f"reduction | softmax over the second of {shape}"] = lambda s=shape: partial(
        F.log_softmax, leaf(*s), 1
    )
for width, count in [(8, 2), (256, 8), (32768, 50)]:
    CASES[f"sorting | {count} of {width}"] = lambda n=width, k=count: partial(
        lambda x: x.topk(k)[0], leaf((1 << 24) // n, n, dtype=FLOAT)
    )
CASES["look-up | gather"] = lambda: partial(leaf(8192, 32000).gather, 1, ids(32000, 8192, 1))


def run(forward: Forward, gradient: torch.Tensor, mark: Callable[[], object]) -> None:
    mark()
    result = forward()
    mark()
    result.backward(gradient)
    mark()
    for each in LEAVES:
        each.grad = None


def measured(forward: Forward, gradient: torch.Tensor) -> dict[str, Any]:
    """Return bytes above those of the operands, and the microseconds that the GPU is busy."""
    sizes: list[tuple[int, int]] = []

    def note_sizes() -> None:
        stats = torch.cuda.memory_stats()
        sizes.append((stats["requested_bytes.all.current"], stats["requested_bytes.all.peak"]))
        torch.cuda.reset_peak_memory_stats()

    def timed() -> list[float]:
        events: list[torch.cuda.Event] = []
        torch.cuda._sleep(20_000_000)  # The host runs ahead meanwhile, so that no launch is timed.
        run(
            forward,
            gradient,
            lambda: events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(True))),
        )
        torch.cuda.synchronize()
        return [events[n].elapsed_time(events[n + 1]) * 1000 for n in range(2)]

    times = [
        round(statistics.median(each), 1) for each in zip(*(timed() for _ in range(7)), strict=True)
    ]
    run(forward, gradient, note_sizes)
    (start, _), (kept, first), (_, second) = sizes
    return {
        "forward": first - start,
        "kept": kept - start,
        "backward": second - start,
        "microseconds": times,
    }


def each_case(action: Callable[[str, Forward, torch.Tensor], object]) -> None:
    gc.freeze()  # Or each collection would go through all of torch.
    for name, build in CASES.items():
        LEAVES.clear()
        forward = build()
        gc.collect()
        action(name, forward, torch.randn_like(forward()))


def main() -> None:
    if "--traced" not in sys.argv:
        each_case(lambda name, *case: print(json.dumps([name, measured(*case)]), flush=True))
        return
    model = nn.Linear(64, 64).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    model(leaf(64, 64, dtype=FLOAT)).sum().backward()  # cuBLAS gets its workspaces.
    each_case(lambda name, *case: run(*case, torch.cuda.empty_cache))
    optimizer.step()


if __name__ == "__main__":
    main()
