"""Turns a call of transformers' attention interface into a :class:`Call`."""

import inspect
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from qiattn.errors import InputError
from qiattn.torch.attention.call import Call
from qiattn.torch.attention.mask import Mask
from qiattn.torch.huggingface.masks import DescribedMask

# Models pass these along to attention, and eager attention does not read them either. Any other
# argument may change the result, so it is refused.
_IRRELEVANT_ARGUMENTS = frozenset(
    {
        # Already in the mask, or only for flash attention. Some models, BridgeTower for one, set
        # is_causal where their eager attention is not causal, so only the mask is believed.
        *("is_causal", "sliding_window", "cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"),
        *("max_seqlen", "max_length_q", "max_length_k", "deterministic"),
        # Already in the queries, keys and values.
        *("position_ids", "position_embeddings", "token_type_ids", "interpolate_pos_encoding"),
        *("hidden_states", "encoder_hidden_states", "encoder_attention_mask"),
        *("use_cache", "cache_position", "past_key_values", "cache"),
        # About what the model returns.
        *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
        *("labels", "shift_labels", "logits_to_keep", "num_items_in_batch"),
    }
)
_NO_MASK = Mask()
_FEATURE_NAMES = {
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "indices": "sparse attention",
    "block_indices": "block-sparse attention",
}


def call_of(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> Call:
    """The inputs are ``[batch, heads, tokens, width]``."""
    _refuse_unhandled(module, others)
    mask = _NO_MASK
    biases: tuple[Tensor, ...] = () if position_bias is None else (position_bias,)
    if isinstance(attention_mask, DescribedMask):
        if attention_mask.whole is None:
            mask = attention_mask.description
        attention_mask = attention_mask.whole
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        mask = Mask.of(attention_mask, query, key.shape[-2])
    elif attention_mask is not None:
        biases = (*biases, attention_mask)
    return Call(
        query,
        key,
        value,
        mask,
        query.shape[-1] ** -0.5 if scaling is None else float(scaling),
        softcap,
        biases,
        dropout if module.training else 0.0,
        bool(others.get("output_attentions")) or _is_recording_weights(),
    )


@cache
def cache_argument(model_class: Any) -> str:
    """What this model calls its cache. The name depends on the release of transformers."""
    parameters = inspect.signature(model_class.forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def _is_recording_weights() -> bool:
    """Some models, GPT-2 for one, collect the weights by a hook without telling attention."""
    recorder = sys.modules.get("transformers.utils.output_capturing")
    wanted = recorder and recorder._active_collector.get()
    return any(name.endswith("attentions") for name in wanted) if wanted else False


def _refuse_unhandled(module: nn.Module, arguments: dict[str, Any]) -> None:
    if _IRRELEVANT_ARGUMENTS.issuperset(arguments):
        return
    for name, value in arguments.items():
        if value is not None and name not in _IRRELEVANT_ARGUMENTS:
            feature = _FEATURE_NAMES.get(name, "an attention argument")
            raise InputError(
                f"{type(module).__name__} uses {feature} ({name}), which qiattn does not support"
            )
