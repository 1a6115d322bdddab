"""What the functions of FlashAttention 2 and 3 have in common. They differ in their signatures."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshtrace.errors import NotSimulated
from meshtrace.machine.gpu.dtypes import HALVES
from meshtrace.machine.packages.stand_ins.attention import BACKWARD, FORWARD, arguments


def _arguments(q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> tuple[Any, ...]:
    if q.dtype not in HALVES and q.dtype is not torch.float8_e4m3fn:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("query, key and value must have the same dtype")
    if not (q.is_cuda and k.is_cuda and v.is_cuda):
        raise RuntimeError("FlashAttention needs its tensors on CUDA")
    if q.size(-1) > 256:
        raise RuntimeError("FlashAttention only supports head dimension at most 256")
    for name in ("block_table", "page_table", "seqused_q", "seqused_k", "qv", "rotary_cos"):
        if given.get(name) is not None:
            raise NotSimulated(f"FlashAttention's argument {name}")
    starts = [given.get(f"cu_seqlens_{each}", given.get("cu_seqlens")) for each in "qk"]
    if starts[0] is not None:
        if starts[0].dtype is not torch.int32:
            raise RuntimeError("cu_seqlens_q must have dtype int32")
        q, k, v = q[None], k[None], v[None]
    longest = given.get("max_seqlen_k", given.get("max_seqlen"))
    window = (given.get("window_size_left", -1), given.get("window_size_right", -1))
    return arguments(
        *(q, k, v),
        scale=given.get("softmax_scale"),
        causal=bool(given.get("causal")),
        window=[-1 if each is None else each for each in given.get("window_size") or window],
        starts=starts,
        longest=None if isinstance(longest, Tensor) else longest,
        slopes=given.get("alibi_slopes"),
        cap=given.get("softcap") or 0.0,
        dropout=given.get("dropout_p") or 0.0,
    )


def attend(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the output and the logsumexp, for a call's arguments by their names."""
    if "qkv" in given:
        q, k, v = given["qkv"].unbind(-3)
    elif "kv" in given:
        q, (k, v) = given["q"], given["kv"].unbind(-3)
    else:
        q, k, v = given["q"], given["k"], given["v"]
    out, total = FORWARD(*_arguments(q, k, v, given))
    return (out.squeeze(0), total.squeeze(0)) if q.dim() == 3 else (out, total)


def attend_backward(given: dict[str, Any]) -> None:
    """Write the gradients into ``dq``, ``dk`` and ``dv``."""
    known = [given[name] for name in ("dout", "out", "softmax_lse")]
    known = [each[None] for each in known] if given["q"].dim() == 3 else known
    gradients = BACKWARD(*known, *_arguments(given["q"], given["k"], given["v"], given))
    for name, gradient in zip(("dq", "dk", "dv"), gradients, strict=True):
        given[name].copy_(gradient.view_as(given[name]))


def attend_to_cache(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Add the new keys and values to the caches, and attend to all that those then hold."""
    q, caches, lengths = given["q"], (given["k_cache"], given["v_cache"]), given["cache_seqlens"]
    lengths = caches[0].size(1) if lengths is None else lengths
    lengths = [lengths] * len(q) if isinstance(lengths, int) else lengths.tolist()
    rows = range(len(q)) if given["cache_batch_idx"] is None else given["cache_batch_idx"].tolist()
    added, results = 0 if given["k"] is None else given["k"].size(1), []
    for n, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        for cache, new in zip(caches, (given["k"], given["v"]), strict=True) if added else ():
            cache[row, length : length + added] = new[n]
        k, v = (cache[row : row + 1, : length + added] for cache in caches)
        results.append(attend({**given, "q": q[n : n + 1], "k": k, "v": v}))
    return torch.cat([out for out, _ in results]), torch.cat([total for _, total in results])


def function(
    name: str, parameters: str, run: Callable[[dict[str, Any]], Any]
) -> Callable[..., Any]:
    """Return a function with these parameters, which hands them to ``run`` by their names.

    Callers read the signature, and Dynamo traces the function, so it is a plain one.
    """
    names = [each.partition("=")[0] for each in parameters.split()]
    given = ", ".join(f"{each!r}: {each}" for each in names)
    listed, made = ", ".join(parameters.split()), dict[str, Any]()
    source = f"def make(run):\n def {name}({listed}): return run({{{given}}})\n return {name}"
    exec(compile(source, __file__, "exec"), globals(), made)
    return made["make"](run)
