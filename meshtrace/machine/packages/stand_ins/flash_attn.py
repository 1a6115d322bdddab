"""flash-attn 2."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshtrace.machine.packages.stand_ins import flash, layers

_OPTIONS = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 "
    "alibi_slopes=None deterministic=False return_attn_probs=False"
)
_PACKED = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
_INNER = (
    "dropout_p softmax_scale causal window_size_left=-1 window_size_right=-1 softcap=0.0 "
    "alibi_slopes=None"
)


def _attend(given: dict[str, Any]) -> object:
    out, total = flash.attend(given)
    return (out, total, None) if given["return_attn_probs"] else out


def _attend_to_cache(given: dict[str, Any]) -> object:
    both = flash.attend_to_cache(given)
    return both if given["return_softmax_lse"] else both[0]


def _forward(given: dict[str, Any]) -> object:
    return *flash.attend(given), None, None


_PUBLIC = {
    "flash_attn_func": (f"q k v {_OPTIONS}", _attend),
    "flash_attn_qkvpacked_func": (f"qkv {_OPTIONS}", _attend),
    "flash_attn_kvpacked_func": (f"q kv {_OPTIONS}", _attend),
    "flash_attn_varlen_func": (f"q k v {_PACKED} {_OPTIONS} block_table=None", _attend),
    "flash_attn_varlen_qkvpacked_func": (f"qkv cu_seqlens max_seqlen {_OPTIONS}", _attend),
    "flash_attn_varlen_kvpacked_func": (f"q kv {_PACKED} {_OPTIONS}", _attend),
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False "
        "window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False",
        _attend_to_cache,
    ),
}
#: Ring attention calls these.
_PRIVATE = {
    f"_flash_attn{kind}_{name}": (parameters, run)
    for kind, packed in (("", ""), ("_varlen", _PACKED))
    for name, parameters, run in (
        ("forward", f"q k v {packed} {_INNER} return_softmax=False block_table=None", _forward),
        (
            "backward",
            f"dout q k v out softmax_lse dq dk dv {packed} {_INNER} "
            "deterministic=False rng_state=None",
            flash.attend_backward,
        ),
    )
}
_FUNCTIONS = {name: flash.function(name, *how) for name, how in (_PUBLIC | _PRIVATE).items()}


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values[indices]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Any, ...]:
    mask = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths, indices = mask.sum(-1, dtype=torch.int32), mask.flatten().nonzero().flatten()
    starts = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    used = attention_mask.sum(-1, dtype=torch.int32)
    return hidden_states.flatten(0, 1)[indices], indices, starts, int(lengths.max()), used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_put((indices,), hidden_states).unflatten(0, (batch, seqlen))


def _named(*values: Any) -> dict[str, object]:
    return {each.__name__: each for each in values}


MODULES = {
    "flash_attn": {name: _FUNCTIONS[name] for name in _PUBLIC},
    "flash_attn.flash_attn_interface": _FUNCTIONS,
    "flash_attn.bert_padding": _named(index_first_axis, unpad_input, pad_input),
    "flash_attn.layers.rotary": {
        **_named(layers.apply_rotary_emb, layers.RotaryEmbedding),
        "apply_rotary_emb_func": layers.apply_rotary_emb,
    },
    "flash_attn.ops.triton.layer_norm": _named(
        layers.layer_norm_fn, layers.rms_norm_fn, layers.RMSNorm
    ),
    "flash_attn.ops.rms_norm": _named(layers.RMSNorm),
    "flash_attn.ops.activations": _named(layers.swiglu),
    "flash_attn.ops.triton.cross_entropy": _named(layers.cross_entropy_loss),
    "flash_attn.losses.cross_entropy": _named(layers.CrossEntropyLoss),
}
