"""torch's ``MultiheadAttention``, which some models use beside transformers' interface."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qiattn.torch.attention.call import Attended, Call
from qiattn.torch.attention.mask import Mask


def can_switch(module: nn.Module) -> bool:
    """Whether :func:`forward` does all that this module does."""
    return (
        type(module) is nn.MultiheadAttention
        and module.in_proj_weight is not None
        and module.bias_k is None
        and not module.add_zero_attn
    )


def forward(
    module: nn.MultiheadAttention,
    attend: Callable[[Call], Attended],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The module's ``forward``, by ``attend``. ``is_causal`` is only a hint about ``attn_mask``."""
    is_batched = query.ndim == 3
    inputs = [each if is_batched else each[None] for each in (query, key, value)]
    if is_batched and not module.batch_first:
        inputs = [each.transpose(0, 1) for each in inputs]
    offsets: Any = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    query, key, value = (
        nn.functional.linear(*each).unflatten(-1, (module.num_heads, -1)).transpose(1, 2)
        for each in zip(inputs, module.in_proj_weight.chunk(3), offsets, strict=True)
    )
    batch, heads, queries, width = query.shape
    masks = []
    if attn_mask is not None:
        masks.append(attn_mask.view(batch, heads, queries, -1) if attn_mask.ndim > 2 else attn_mask)
    if key_padding_mask is not None:
        masks.append(key_padding_mask.view(batch, 1, 1, -1))
    # Unlike elsewhere in torch, True hides a key here.
    biases = tuple(m if m.is_floating_point() else torch.where(m, -torch.inf, 0.0) for m in masks)
    dropout = module.dropout if module.training else 0.0
    output, weights = attend(
        Call(query, key, value, Mask(), width**-0.5, None, biases, dropout, need_weights)
    )
    output = module.out_proj(output.transpose(1, 2).flatten(2))
    if weights is not None and average_attn_weights:
        weights = weights.mean(1)
    if not is_batched:
        return output[0], None if weights is None else weights[0]
    return output if module.batch_first else output.transpose(0, 1), weights
