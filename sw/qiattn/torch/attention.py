"""Attention with a replaceable softmax, called as transformers' attention interface calls it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qiattn.errors import InputError
from qiattn.logits import MASK_GAP

Softmax = Callable[[Tensor], Tensor]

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
) -> tuple[Tensor, Tensor]:
    """Attend over ``[batch, heads, tokens, width]`` inputs.

    Returns the ``[batch, queries, heads, width]`` output and the attention weights.
    """
    _refuse_unhandled(module, others)
    if getattr(module, "reorder_and_upcast_attn", False):  # GPT-2's guard against overflow
        query, key = query.float(), key.float()
    if scaling is None:
        scaling = query.shape[-1] ** -0.5
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)

    logits = _grouped_matmul(query, key.transpose(-1, -2)) * scaling
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if position_bias is not None:
        logits = logits + position_bias
    logits = _apply_mask(logits, attention_mask, is_causal=bool(is_causal))

    weights = nn.functional.dropout(softmax(logits).to(value.dtype), dropout, module.training)
    return _grouped_matmul(weights, value).transpose(1, 2).contiguous(), weights


def _grouped_matmul(per_head: Tensor, shared: Tensor) -> Tensor:
    """Multiply each head by its group's matrix, without a copy of the cache for every head."""
    batch, heads, rows, width = per_head.shape
    product = per_head.reshape(batch, shared.shape[1], -1, width) @ shared
    return product.reshape(-1, heads, rows, shared.shape[-1])


def _apply_mask(logits: Tensor, mask: Tensor | None, *, is_causal: bool) -> Tensor:
    """Set hidden positions to -inf: diffusion gives mass to any that is merely very negative."""
    queries, keys = logits.shape[-2:]
    if mask is None:
        if not is_causal or queries == 1:
            return logits
        # transformers leaves a causal mask out only when the first query is the first key.
        mask = torch.ones(queries, keys, dtype=torch.bool, device=logits.device).tril()
    if mask.dtype == torch.bool:
        return logits.masked_fill(~mask, -torch.inf)
    return (logits + mask).masked_fill(mask < -MASK_GAP, -torch.inf)


def _refuse_unhandled(module: nn.Module, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and name not in _IRRELEVANT_ARGUMENTS:
            feature = _FEATURE_NAMES.get(name, "an attention argument")
            raise InputError(
                f"{type(module).__name__} uses {feature} ({name}), which qiattn does not support"
            )
