"""FlashAttention 3, which is for Hopper and has no dropout."""

from typing import Any

from meshtrace.machine.packages.stand_ins import flash

_OPTIONS = (
    "softmax_scale=None causal=False qv=None q_descale=None k_descale=None v_descale=None "
    "window_size=(-1,-1) attention_chunk=0 softcap=0.0 num_splits=1 pack_gqa=None "
    "deterministic=False sm_margin=0 return_attn_probs=False"
)


def _attend(given: dict[str, Any]) -> object:
    both = flash.attend(given)
    return both if given["return_attn_probs"] else both[0]


def _attend_to_cache(given: dict[str, Any]) -> object:
    both = flash.attend_to_cache(given)
    return both if given["return_softmax_lse"] else both[0]


_SIGNATURES = {
    "flash_attn_func": (f"q k v {_OPTIONS}", _attend),
    "flash_attn_qkvpacked_func": (f"qkv {_OPTIONS}", _attend),
    "flash_attn_varlen_func": (
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None seqused_k=None "
        + _OPTIONS,
        _attend,
    ),
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None "
        "cache_seqlens=None cache_batch_idx=None page_table=None softmax_scale=None causal=False "
        "window_size=(-1,-1) softcap=0.0 num_splits=0 return_softmax_lse=False",
        _attend_to_cache,
    ),
}
_FUNCTIONS = {name: flash.function(name, *how) for name, how in _SIGNATURES.items()}
MODULES = dict.fromkeys(("flash_attn_interface", "flash_attn_3.flash_attn_interface"), _FUNCTIONS)
