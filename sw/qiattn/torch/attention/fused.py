"""Attention in one fused kernel, for the calls that need no logits in memory."""

import torch
from torch import Tensor

from qiattn.torch.attention.call import Call
from qiattn.torch.kernels import devices, operators
from qiattn.torch.kernels.heads import Heads
from qiattn.torch.kernels.inputs import EVERYTHING, MOST_KEYS, WIDEST, WIDTH_STEP


def can_fuse(call: Call) -> bool:
    """Whether :func:`fused` takes the call. Gradients, weights and biases all need the logits."""
    query, key, value = call.query, call.key, call.value
    if call.biases or call.dropout or call.with_weights or call.mask.rows:
        return False
    if not query.ndim == value.ndim == 4:
        return False
    if torch.is_grad_enabled() and (
        query.requires_grad or key.requires_grad or value.requires_grad
    ):
        return False
    batch, heads, _, width = query.shape
    _, groups, keys, value_width = value.shape
    return (
        call.scale > 0
        and query.numel() > 0
        and query.dtype == key.dtype == value.dtype
        and key.shape == (batch, groups, keys, width)
        and value.shape[0] == batch
        and heads % groups == 0
        and 0 < keys <= MOST_KEYS
        and width % WIDTH_STEP == value_width % WIDTH_STEP == 0
        and 0 < value_width <= WIDEST >= width
        and devices.has_kernels(query)
        and devices.has_kernels(key)
        and devices.has_kernels(value)
        and call.mask.fits(query, keys)
        and query.device == key.device == value.device
    )


def fused(call: Call, heads: Heads) -> Tensor:
    """The output of a call that :func:`can_fuse`."""
    mask, query = call.mask, call.query
    run = operators.run_attention if devices.is_unobserved(query) else operators.attention
    return run(
        *(query, call.key, call.value, heads.table(query.device), mask.spans, mask.padding),
        EVERYTHING if mask.causal_offset is None else mask.causal_offset,
        2 * EVERYTHING if mask.window is None else min(mask.window, 2 * EVERYTHING),
        *(float(call.scale), float(call.softcap or 0)),
    )
