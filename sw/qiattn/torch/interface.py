"""Attention as transformers' attention interface calls it."""

import sys
from typing import Any

from torch import Tensor, nn

from qiattn.errors import InputError
from qiattn.torch.attention import Softmax, attention

# Models pass these along to attention, and eager attention does not read them either. Any other
# argument may change the result, so it is refused.
_IRRELEVANT_ARGUMENTS = frozenset(
    {
        # Already in the mask, or only for flash attention.
        *("sliding_window", "cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"),
        *("max_seqlen", "max_length_q", "max_length_k", "deterministic"),
        # Already in the queries, keys and values.
        *("position_ids", "position_embeddings", "token_type_ids", "interpolate_pos_encoding"),
        *("hidden_states", "encoder_hidden_states", "encoder_attention_mask"),
        *("use_cache", "cache_position", "past_key_values"),
        # About what the model returns.
        *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
        *("labels", "shift_labels", "logits_to_keep", "num_items_in_batch"),
    }
)
_FEATURE_NAMES = {
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "indices": "sparse attention",
    "block_indices": "block-sparse attention",
}


def attend(
    softmax: Softmax,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attend over ``[batch, heads, tokens, width]`` inputs.

    Returns the ``[batch, queries, heads, width]`` output, and the weights if they are asked for.
    """
    _refuse_unhandled(module, others)
    if getattr(module, "reorder_and_upcast_attn", False):  # GPT-2's guard against overflow
        query, key = query.float(), key.float()
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    output, weights = attention(
        softmax,
        query,
        key,
        value,
        attention_mask,
        # A causal mask is left out only for one query, or if the first is the first key.
        is_causal=bool(is_causal) and attention_mask is None and query.shape[-2] > 1,
        scale=scaling,
        dropout=dropout if module.training else 0.0,
        softcap=softcap,
        bias=position_bias,
        with_weights=bool(others.get("output_attentions")) or _is_recording_weights(),
    )
    return output.transpose(1, 2).contiguous(), weights


def _is_recording_weights() -> bool:
    """Some models, GPT-2 for one, collect the weights by a hook without telling attention."""
    recorder = sys.modules.get("transformers.utils.output_capturing")
    wanted = recorder and recorder._active_collector.get()
    return any(name.endswith("attentions") for name in wanted or ())


def _refuse_unhandled(module: nn.Module, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and name not in _IRRELEVANT_ARGUMENTS:
            feature = _FEATURE_NAMES.get(name, "an attention argument")
            raise InputError(
                f"{type(module).__name__} uses {feature} ({name}), which qiattn does not support"
            )
