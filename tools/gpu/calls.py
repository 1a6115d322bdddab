"""What `cuda` answers to calls that torch's samples lack: attention's choice, layers, NCCL, facts.

It runs as the one rank of a job. The lines of output are JSON: a call, and its answer.
"""

import itertools
import json
import random
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend

Calls = Iterator[tuple[str, Callable[[], object]]]
HALF, BF16, FLOAT = torch.float16, torch.bfloat16, torch.float32


def ones(*shape: int, dtype: torch.dtype = FLOAT) -> torch.Tensor:
    return torch.ones(shape).to(dtype).cuda()


def kernel_for(
    dtype: torch.dtype,
    width: int,
    values: int,
    queries: int,
    keys: int,
    heads: int,
    mask: str,
    dropout: float,
    learns: bool,
) -> str:
    query = ones(2, 4, queries, width, dtype=dtype).requires_grad_(learns)
    key, value = (ones(2, heads, keys, n, dtype=dtype) for n in (width, values))
    masks = {
        "2-D": ones(queries, keys, dtype=torch.bool),
        "3-D": ones(1, queries, keys, dtype=dtype),
        "4-D": ones(2, 1, queries, keys, dtype=dtype),
        "padding": ones(2, 1, 1, keys, dtype=torch.bool),
        "learned": ones(1, 4, queries, keys, dtype=dtype).requires_grad_(),
    }
    given = (query, key, value, masks.get(mask), dropout, mask == "causal")
    return SDPBackend(torch._fused_sdp_choice(*given, enable_gqa=heads != 4)).name


def attention() -> Calls:
    choose = random.Random(0).choice
    for _ in range(600):
        width = choose([20, 64, 64, 80, 128, 128, 192, 256, 512])
        case = (
            *(choose([BF16, BF16, HALF, FLOAT]), width, choose([width, width, width, 128])),
            *choose([(128, 128), (128, 128), (77, 77), (1, 128), (64, 77), (64, 1)]),
            choose([4, 4, 2, 1]),
            choose(["", "causal", "causal", "2-D", "3-D", "4-D", "padding", "learned"]),
            *(choose([0.0, 0.0, 0.1, 0.25]), choose([True, True, False])),
        )
        yield f"attention | {case}", partial(kernel_for, *case)


LAYERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "Linear": (partial(nn.Linear, 8, 8), (2, 4, 8)),
    "Conv1d": (partial(nn.Conv1d, 8, 8, 3), (2, 8, 8)),
    "Conv2d": (partial(nn.Conv2d, 8, 8, 3), (2, 8, 8, 8)),
    "depthwise Conv2d": (partial(nn.Conv2d, 8, 8, 3, groups=8), (2, 8, 8, 8)),
    "ConvTranspose2d": (partial(nn.ConvTranspose2d, 8, 8, 3), (2, 8, 8, 8)),
    "LayerNorm": (partial(nn.LayerNorm, 8), (2, 4, 8)),
    "RMSNorm": (partial(nn.RMSNorm, 8), (2, 4, 8)),
    "GroupNorm": (partial(nn.GroupNorm, 2, 8), (2, 8, 4, 4)),
    "BatchNorm1d": (partial(nn.BatchNorm1d, 8), (4, 8)),
    "BatchNorm2d": (partial(nn.BatchNorm2d, 8), (2, 8, 4, 4)),
    "frozen BatchNorm2d": (lambda: nn.BatchNorm2d(8).eval(), (2, 8, 4, 4)),
    "InstanceNorm2d": (partial(nn.InstanceNorm2d, 8, affine=True), (2, 8, 4, 4)),
    "PReLU": (nn.PReLU, (2, 8)),
    "LSTM": (partial(nn.LSTM, 8, 8), (3, 2, 8)),
    "GRU": (partial(nn.GRU, 8, 8), (3, 2, 8)),
    "LSTMCell": (partial(nn.LSTMCell, 8, 8), (2, 8)),
    "GRUCell": (partial(nn.GRUCell, 8, 8), (2, 8)),
    "TransformerEncoderLayer": (partial(nn.TransformerEncoderLayer, 16, 2, 16), (3, 2, 16)),
    "MaxPool2d": (partial(nn.MaxPool2d, 2), (2, 8, 4, 4)),
    "AdaptiveAvgPool2d": (partial(nn.AdaptiveAvgPool2d, 2), (2, 8, 4, 4)),
    "Upsample": (partial(nn.Upsample, scale_factor=2), (2, 8, 4, 4)),
    "bilinear Upsample": (partial(nn.Upsample, scale_factor=2, mode="bilinear"), (2, 8, 4, 4)),
    "PixelShuffle": (partial(nn.PixelShuffle, 2), (2, 8, 4, 4)),
    "ReflectionPad2d": (partial(nn.ReflectionPad2d, 1), (2, 8, 4, 4)),
    "Dropout": (nn.Dropout, (2, 8, 4, 4)),
}


def through(name: str, weights: torch.dtype, inputs: torch.dtype, way: str) -> str:
    build, shape = LAYERS[name]
    layer, x = build().to("cuda", weights), ones(*shape, dtype=inputs)
    if way == "channels last":
        x = x.contiguous(memory_format=torch.channels_last)
    with torch.autocast("cuda", BF16, enabled=way == "autocast"):
        y = layer(x.requires_grad_())
    y = y[0] if isinstance(y, tuple) else y
    try:
        torch.use_deterministic_algorithms(way == "deterministic")
        y.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    return f"{y.dtype} {y.stride()}"


def layers() -> Calls:
    for name, weights, inputs in itertools.product(LAYERS, *[(FLOAT, BF16, HALF)] * 2):
        ways = ["", "autocast"]
        if weights is inputs is FLOAT:
            ways += ["deterministic", *(["channels last"] if len(LAYERS[name][1]) == 4 else [])]
        for way in ways:
            yield (
                f"layer | {name} | {weights} weights, {inputs} inputs | {way}",
                partial(through, name, weights, inputs, way),
            )


def collectives() -> Calls:
    kinds: dict[str, Callable[[torch.Tensor], object]] = {
        **{
            f"all_reduce {name}": partial(dist.all_reduce, op=getattr(dist.ReduceOp, name))
            for name in ("SUM", "AVG", "MAX", "PRODUCT", "BAND")
        },
        "broadcast": lambda x: dist.broadcast(x, 0),
        "all_gather": lambda x: dist.all_gather([x.clone()], x),
        "all_gather_into_tensor": lambda x: dist.all_gather_into_tensor(x.contiguous().clone(), x),
        "all_gather into this": lambda x: dist.all_gather_into_tensor(x, x.contiguous().clone()),
        "reduce_scatter_tensor": lambda x: dist.reduce_scatter_tensor(x.contiguous().clone(), x),
        "all_to_all_single": lambda x: dist.all_to_all_single(x.contiguous().clone(), x),
        "all_gather into doubles": lambda x: dist.all_gather_into_tensor(ones(4, 4).double(), x),
        "all_gather into too much": lambda x: dist.all_gather_into_tensor(torch.cat([x, x]), x),
    }
    dtypes = (
        FLOAT,
        torch.bool,
        torch.int16,
        torch.int64,
        torch.uint16,
        torch.uint32,
        torch.complex64,
        torch.float8_e4m3fn,
    )
    tensors = {
        **{str(dtype): partial(ones, 4, 4, dtype=dtype) for dtype in dtypes},
        "transposed": lambda: ones(4, 4).t(),
        "with gaps": lambda: ones(4, 8)[:, :4],
        "expanded": lambda: ones(1, 4).expand(4, 4),
        "on the cpu": lambda: torch.ones(4, 4),
    }
    for (kind, call), (name, make) in itertools.product(kinds.items(), tensors.items()):
        yield f"nccl | {kind} | {name}", lambda call=call, make=make: call(make())


def product(rows: int, depth: int, columns: int, *, by_columns: bool = True) -> object:
    left, right = (ones(n, depth, dtype=torch.float8_e4m3fn) for n in (rows, columns))
    right = right.t() if by_columns else right.t().contiguous()
    return torch._scaled_mm(left, right, ones(), ones(), out_dtype=BF16).shape


def stepped(kind: type, weights: torch.dtype, state: torch.dtype, **options: bool) -> None:
    weight = nn.Parameter(ones(4, 4, dtype=weights))
    weight.grad, optimizer = torch.ones_like(weight), kind([weight], **options)
    optimizer.step()
    for name, value in optimizer.state[weight].items():
        optimizer.state[weight][name] = value.to(state) if value.dim() else value
    optimizer.step()


def unscaled(dtype: torch.dtype) -> None:
    weight, scaler = nn.Parameter(ones(4, dtype=dtype)), torch.amp.GradScaler()
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(torch.optim.SGD([weight]))


def facts() -> Calls:
    properties = torch.cuda.get_device_properties(0)
    for name in """
        name major minor total_memory multi_processor_count L2_cache_size warp_size clock_rate
        max_threads_per_block max_threads_per_multi_processor regs_per_multiprocessor
        shared_memory_per_block shared_memory_per_block_optin shared_memory_per_multiprocessor
        memory_clock_rate memory_bus_width is_integrated is_multi_gpu_board gcnArchName
    """.split():  # noqa: SIM905
        yield f"property | {name}", partial(getattr, properties, name)
    yield "fact | priority_range", torch.cuda.Stream.priority_range
    yield "fact | is_bf16_supported", torch.cuda.is_bf16_supported
    yield "fact | is_tf32_supported", torch.cuda.is_tf32_supported
    yield "fact | rng state", lambda: torch.cuda.get_rng_state().shape
    yield "fact | memory_stats", lambda: len(torch.cuda.memory_stats())
    for sizes in [(16, 16, 16), (3, 16, 16), (16, 24, 16), (16, 16, 24)]:
        yield f"float8 product | {sizes}", partial(product, *sizes)
    yield "float8 product | by rows", partial(product, 16, 16, 16, by_columns=False)
    eights: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "add": lambda x: x + x, "mul": lambda x: x * x, "mm": lambda x: x @ x, "sum": torch.sum,
        "abs": torch.abs, "cat": lambda x: torch.cat([x, x]), "index": lambda x: x[[0, 1]],
    }  # fmt: skip
    for name, call in eights.items():
        yield (
            f"float8 | {name}",
            lambda call=call: call(ones(16, 16, dtype=torch.float8_e4m3fn)).dtype,
        )
    for kind, option, weights, state in itertools.product(
        (torch.optim.AdamW, torch.optim.Adagrad), ("foreach", "fused"), *[(FLOAT, BF16)] * 2
    ):
        yield (
            f"optimizer | {kind.__name__} {option} | {weights} weights, {state} state",
            partial(stepped, kind, weights, state, **{option: True}),
        )
    for dtype in (FLOAT, BF16, HALF):
        yield f"GradScaler | {dtype}", partial(unscaled, dtype)
    strict: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "cumsum": lambda x: x.cumsum(0), "histc": torch.histc, "median": lambda x: x.median(0)[0],
        "bincount": lambda x: x.flatten().long().bincount(x.flatten()), "mm": lambda x: x @ x,
        "cross_entropy": lambda x: F.cross_entropy(x, x[0].long()),
        "a loss of images": lambda x: F.cross_entropy(x[None, ..., None], x[:1, :, None].long()),
    }  # fmt: skip
    for name, call in strict.items():
        yield f"deterministic | {name}", partial(deterministically, call)


def deterministically(call: Callable[[torch.Tensor], torch.Tensor]) -> object:
    try:
        torch.use_deterministic_algorithms(True)
        return call(ones(4, 4)).dtype
    finally:
        torch.use_deterministic_algorithms(False)


def main() -> None:
    warnings.simplefilter("ignore")
    dist.init_process_group("nccl")
    for call, ask in itertools.chain(attention(), layers(), facts(), collectives()):
        try:
            found = f"= {ask()}"
        except Exception as error:
            found = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}"
        print(json.dumps([call, found]), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
