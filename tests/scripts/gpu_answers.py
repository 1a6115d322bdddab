"""Asks a GPU many questions, and prints its answers as JSON.

`python gpu_answers.py > ../samples/h100.json` on a real one makes the sample. Given that file,
the script fails wherever its own answers differ.
"""

import json
import re
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

f32, bf16, f16, f8 = torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn


def w(*shape, dtype=f32):
    """A tensor that comes from a weight."""
    return nn.Parameter(torch.ones(shape, device="cuda")).to(dtype)


def ids(*shape, dtype=torch.long):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def attend(dtype=bf16, width=64, keys=128, heads=4, only=None, **options):
    query, key = w(2, 128, 4, width, dtype=dtype), w(2, keys, heads, width, dtype=dtype)
    with sdpa_kernel([only]) if only else torch.enable_grad():
        turned = (each.transpose(1, 2) for each in (query, key, key * 2))
        return F.scaled_dot_product_attention(*turned, **options)


def cast(function, dtype=bf16):
    with torch.autocast("cuda", dtype):
        return function()


def scaled_mm(rows=32, inner=64, by_column=True):
    left, right = w(rows, inner, dtype=f8).detach(), w(48, inner, dtype=f8).detach().t()
    one = torch.ones((), device="cuda")
    return torch._scaled_mm(
        left, right if by_column else right.contiguous(), one, one, out_dtype=bf16
    )


def grouped_mm(dtype=bf16, inner=64):
    ends = torch.tensor([16, 32], dtype=torch.int32, device="cuda")
    return torch._grouped_mm(w(32, inner, dtype=dtype), w(2, inner, 32, dtype=dtype), ends)


def image(dtype=f32):
    return w(2, 8, 16, 16, dtype=dtype)


def last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


QUESTIONS = {
    "linear": lambda: F.linear(w(4, 8, 16), w(32, 16), w(32)),
    "linear, autocast": lambda: cast(lambda: F.linear(w(4, 8, 16), w(32, 16), w(32))),
    "linear, two dtypes": lambda: F.linear(w(4, 16, dtype=bf16), w(32, 16)),
    "linear, wrong size": lambda: F.linear(w(4, 15), w(32, 16)),
    "linear, bias of another dtype": lambda: F.linear(w(4, 16), w(32, 16), w(32, dtype=bf16)),
    "bmm, two dtypes": lambda: w(2, 4, 4) @ w(2, 4, 4, dtype=f16),
    "mm, integers": lambda: ids(4, 4) @ ids(4, 4),
    "mm, to float": lambda: torch.mm(*[w(8, 8, dtype=bf16).detach()] * 2, out_dtype=f32),
    "einsum, autocast": lambda: cast(lambda: torch.einsum("bij,bjk->bik", w(2, 4, 8), w(2, 8, 4))),
    "int_mm": lambda: torch._int_mm(
        ids(32, 32, dtype=torch.int8), ids(32, 32, dtype=torch.int8).t()
    ),
    "scaled_mm": scaled_mm,
    "scaled_mm, odd size": lambda: scaled_mm(inner=20),
    "scaled_mm, by row": lambda: scaled_mm(by_column=False),
    "float8 sum of two": lambda: w(4, dtype=f8) + w(4, dtype=f8),
    "grouped_mm": grouped_mm,
    "grouped_mm, float": lambda: grouped_mm(f32),
    "grouped_mm, odd size": lambda: grouped_mm(inner=12),
    "embedding": lambda: F.embedding(ids(2, 8), w(32, 16)),
    "embedding, float indices": lambda: F.embedding(ids(2, 8, dtype=f32), w(32, 16)),
    "embedding, indices on the host": lambda: F.embedding(ids(2, 8).cpu(), w(32, 16)),
    "embedding_bag": lambda: F.embedding_bag(ids(2, 8), w(32, 16)),
    "layer_norm": lambda: F.layer_norm(w(4, 64), (64,), w(64), w(64)),
    "layer_norm, bf16": lambda: F.layer_norm(w(4, 64, dtype=bf16), (64,), w(64, dtype=bf16)),
    "layer_norm, two dtypes": lambda: F.layer_norm(w(4, 64, dtype=bf16), (64,), w(64)),
    "layer_norm, autocast": lambda: cast(lambda: F.layer_norm(w(4, 64, dtype=bf16), (64,), w(64))),
    "rms_norm, bf16": lambda: F.rms_norm(w(4, 64, dtype=bf16), (64,), w(64, dtype=bf16)),
    "rms_norm, no weight": lambda: F.rms_norm(w(4, 64, dtype=bf16), (64,)),
    "rms_norm, two dtypes": lambda: F.rms_norm(w(4, 64, dtype=bf16), (64,), w(64)),
    "group_norm, bf16": lambda: F.group_norm(image(bf16), 2, w(8, dtype=bf16)),
    "group_norm, two dtypes": lambda: F.group_norm(image(bf16), 2, w(8)),
    "group_norm, channels last": lambda: F.group_norm(last(image()), 2, w(8)),
    "batch_norm": lambda: nn.BatchNorm2d(8).cuda()(image()),
    "batch_norm, halves": lambda: nn.BatchNorm2d(8).cuda()(image(f16)),
    "batch_norm, channels last": lambda: nn.BatchNorm2d(8).cuda()(last(image(bf16))),
    "instance_norm": lambda: F.instance_norm(image()),
    "conv2d": lambda: F.conv2d(image(), w(4, 8, 3, 3), w(4)),
    "conv2d, autocast": lambda: cast(lambda: F.conv2d(last(image()), w(4, 8, 3, 3))),
    "conv2d, depthwise": lambda: F.conv2d(image(), w(8, 1, 3, 3), groups=8),
    "conv2d, two dtypes": lambda: F.conv2d(image(bf16), w(4, 8, 3, 3)),
    "conv2d, input on the host": lambda: F.conv2d(image().cpu(), w(4, 8, 3, 3)),
    "conv_transpose2d": lambda: F.conv_transpose2d(last(image()), w(8, 4, 3, 3)),
    "max_pool2d": lambda: F.max_pool2d(last(image(bf16)), 2),
    "interpolate": lambda: F.interpolate(last(image(bf16)), scale_factor=2, mode="bilinear"),
    "dropout": lambda: F.dropout(w(4, 64, dtype=bf16), 0.1),
    "gelu": lambda: F.gelu(w(4, 64, dtype=bf16)),
    "logsigmoid": lambda: F.logsigmoid(w(4, 64)),
    "softmax, half to float": lambda: w(4, 64, dtype=f16).softmax(-1, dtype=f32),
    "softmax, bf16 to float": lambda: w(4, 64, dtype=bf16).softmax(-1, dtype=f32),
    "softmax, autocast": lambda: cast(lambda: w(4, 64, dtype=bf16).softmax(-1)),
    "cross_entropy, bf16": lambda: F.cross_entropy(w(4, 64, dtype=bf16), ids(4)),
    "cross_entropy, autocast": lambda: cast(lambda: F.cross_entropy(w(4, 64, dtype=bf16), ids(4))),
    "cross_entropy, int32": lambda: F.cross_entropy(w(4, 64), ids(4, dtype=torch.int32)),
    "cross_entropy, labels on the host": lambda: F.cross_entropy(w(4, 64), ids(4).cpu()),
    "cross_entropy, wrong size": lambda: F.cross_entropy(w(4, 64), ids(5)),
    "mse_loss, autocast": lambda: cast(lambda: F.mse_loss(w(4, dtype=bf16), w(4))),
    "binary_cross_entropy, two dtypes": lambda: F.binary_cross_entropy(w(4, dtype=bf16), w(4)),
    "attention": lambda: attend(is_causal=True),
    "attention, dropout": lambda: attend(dropout_p=0.1),
    "attention, grouped": lambda: attend(heads=2, enable_gqa=True),
    "attention, float": lambda: attend(f32),
    "attention, float and grouped": lambda: attend(f32, heads=2, enable_gqa=True),
    "attention, wide": lambda: attend(width=256),
    "attention, odd width": lambda: attend(width=20),
    "attention, mask": lambda: attend(attn_mask=ids(128, 128) == 0),
    "attention, mask of another dtype": lambda: attend(attn_mask=ids(128, 128, dtype=f16)),
    "attention, flash": lambda: attend(only=SDPBackend.FLASH_ATTENTION, is_causal=True),
    "attention, flash of floats": lambda: attend(f32, only=SDPBackend.FLASH_ATTENTION),
    "attention, efficient": lambda: attend(only=SDPBackend.EFFICIENT_ATTENTION, keys=100),
    "attention, cudnn": lambda: attend(only=SDPBackend.CUDNN_ATTENTION, is_causal=True),
    "attention, math": lambda: attend(only=SDPBackend.MATH),
    "encoder": lambda: nn.TransformerEncoderLayer(64, 4, 128).cuda()(w(8, 2, 64)),
    "lstm": lambda: nn.LSTM(8, 8).cuda()(w(4, 2, 8))[0],
    "topk": lambda: w(4, 64, dtype=bf16).topk(2),
    "sort": lambda: w(4, 64).t().sort(),
    "cumsum, autocast": lambda: cast(lambda: w(4, 64, dtype=bf16).cumsum(-1)),
    "gather, int32": lambda: w(4, 8).gather(1, ids(4, 2, dtype=torch.int32)),
    "scatter_add, two dtypes": lambda: w(4).scatter_add(0, ids(2), w(2, dtype=bf16)),
    "index_add, two dtypes": lambda: w(4).index_add(0, ids(2), w(2, dtype=bf16)),
    "index_put, two dtypes": lambda: w(4).index_put((ids(2),), w(2, dtype=bf16)),
    "index_copy, two dtypes": lambda: w(4).index_copy(0, ids(1), w(1, dtype=bf16)),
    "masked_fill, too large": lambda: w(4, dtype=f16).masked_fill(ids(4) == 0, -1e9),
    "masked_fill, bytes": lambda: w(4).masked_fill(ids(4, dtype=torch.uint8), 0),
    "lerp, two dtypes": lambda: w(4).lerp(w(4, dtype=bf16), 0.5),
    "add in place, to integers": lambda: ids(4).add_(w(4).detach()),
    "add in place, to a broadcast": lambda: w(1).detach().expand(4).add_(w(4).detach()),
    "view, with gaps": lambda: w(4, 8).t().view(-1),
    "view_as_complex, bf16": lambda: torch.view_as_complex(w(4, 2, dtype=bf16)),
    "rfft": lambda: torch.fft.rfft(w(4, 16)),
    "rfft, bf16": lambda: torch.fft.rfft(w(4, 16, dtype=bf16)),
    "qr, bf16": lambda: torch.linalg.qr(w(4, 4, dtype=bf16)),
    "svd": lambda: torch.linalg.svd(w(4, 8), full_matrices=False),
    "eigh, bf16": lambda: torch.linalg.eigh(w(4, 4, dtype=bf16)),
    "bincount": lambda: torch.bincount(ids(8), minlength=4),
    "histc, integers": lambda: torch.histc(ids(8), 4, 0, 3),
    "mean, integers": lambda: ids(8).mean(),
    "foreach_norm": lambda: torch._foreach_norm([w(4, dtype=bf16).detach(), w(4).detach()]),
}


def answer(question):
    """The layouts of the results and the bytes that are kept for the backward, or the error."""
    kept = {}

    def keep(tensor):
        if tensor.is_cuda:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    try:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            result = question()
    except (RuntimeError, ValueError, TypeError, IndexError):
        return "refused", re.sub(r"\s+", " ", str(sys.exception()))[:100]
    tensors = [result] if torch.is_tensor(result) else result
    layouts = [f"{each.dtype} {list(each.shape)} {list(each.stride())}" for each in tensors]
    return "; ".join(layouts), sum(each.nbytes() for each in kept.values())


if __name__ == "__main__":
    answers = {name: list(answer(question)) for name, question in QUESTIONS.items()}
    if len(sys.argv) == 1:
        answers["measured on"] = [torch.cuda.get_device_name(), torch.__version__]
        print("{\n" + ",\n".join(json.dumps({n: a})[1:-1] for n, a in answers.items()) + "\n}")
    else:
        with open(sys.argv[1]) as file:
            real = json.load(file)
        wrong = [
            f"{name}: {ours}, and really {real[name]}"
            for name, ours in answers.items()
            if ours != real[name] and not ours[0] == real[name][0] == "refused"
        ]
        assert not wrong, "\n".join(wrong)
