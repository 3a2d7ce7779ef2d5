"""Attention through its logits, a block of queries at a time. It takes any call and any softmax."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qiattn.torch.attention.call import Attended, Call
from qiattn.torch.attention.mask import add_bias, always_hidden, part_of
from qiattn.torch.kernels.devices import is_recording

#: Turns ``[..., heads, queries, keys]`` logits into weights.
Softmax = Callable[[Tensor], Tensor]

# Logits in a block. On the CPU they stay in its cache; each call to a backend or a GPU costs more.
_CPU_BLOCK, OFFLOAD_BLOCK, _GPU_BLOCK = 1 << 20, 1 << 22, 1 << 26
# With fewer queries than this, the matrix products slow down.
_LEAST_QUERIES = 64


class Block(NamedTuple):
    """The logits of some queries, for the keys in ``seen``. Hidden ones are -inf."""

    seen: slice
    logits: Tensor


def in_blocks(call: Call, softmax: Softmax, block_logits: int | None = None) -> Attended:
    """Attend with no more than a block of logits in memory. Half types are widened to float32."""
    keys, dtype = call.key.shape[-2], call.value.dtype
    value = _widened(call.value, is_reused=call.query.shape[-2] > _LEAST_QUERIES)
    outputs, all_weights = [], []
    for seen, logits in logit_blocks(call, block_logits):
        weights = softmax(logits).to(value.dtype)
        if call.dropout:
            weights = nn.functional.dropout(weights, call.dropout)
        outputs.append(_grouped_matmul(weights, value[..., seen, :]).to(dtype))
        if call.with_weights:
            all_weights.append(nn.functional.pad(weights.to(dtype), (seen.start, keys - seen.stop)))
    return Attended(_joined(outputs), _joined(all_weights) if call.with_weights else None)


def logit_blocks(call: Call, block_logits: int | None = None) -> Iterator[Block]:
    """From the last queries to the first. Keys that a whole block cannot see are left out."""
    queries, keys = call.query.shape[-2], call.key.shape[-2]
    block_logits = block_logits or (_CPU_BLOCK if call.query.is_cpu else _GPU_BLOCK)
    height = max(_LEAST_QUERIES, block_logits // max(call.query.shape[:-2].numel() * keys, 1))
    key = _widened(call.key, is_reused=queries > height)
    # The widest block first: the heap reuses its memory for narrower ones, but not the other way.
    for first in reversed(range(0, max(queries, 1), height)):
        yield _block(call, key, slice(first, min(first + height, queries)), queries > height)


def _block(call: Call, key: Tensor, rows: slice, is_one_of_many: bool) -> Block:
    mask, keys = call.mask, key.shape[-2]
    seen = mask.reach(rows, keys)
    hidden = mask.hidden(rows, seen)
    for bias in call.biases:
        by_bias = always_hidden(part_of(bias, rows, seen))
        hidden = by_bias if hidden is None else hidden | by_bias
    if is_one_of_many and hidden is not None and hidden.is_cpu and hidden.shape[-1] > 1:
        inner = _visible_columns(hidden)
        hidden, seen = hidden[..., inner], slice(seen.start + inner.start, seen.start + inner.stop)

    query = call.query[..., rows, :].to(key.dtype) * call.scale
    logits = _grouped_matmul(query, key[..., seen, :].mT)
    if call.softcap is not None:
        logits = call.softcap * torch.tanh(logits / call.softcap)
    if hidden is not None:
        logits.masked_fill_(hidden, -torch.inf)
    mask.hide_band(logits, rows.start, seen.start)
    if call.biases:
        first, *others = (part_of(bias, rows, seen).to(logits.dtype) for bias in call.biases)
        # The last query is lined up with the last key, as it is when there is a cache.
        later = rows.start + keys - call.query.shape[-2] + 1 - seen.start
        logits = add_bias(logits, sum(others, first), later if mask.causal_offset is None else None)
    return Block(seen, logits)


def _widened(tensor: Tensor, is_reused: bool) -> Tensor:
    """In at least float32: the products of half types overflow, or round away their differences."""
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return wide.contiguous() if is_reused else wide  # or else each block's product would copy it


def _grouped_matmul(per_head: Tensor, shared: Tensor) -> Tensor:
    """Multiply each head by its group's matrix, without a copy of the cache for every head."""
    *batch, heads, rows, width = per_head.shape
    groups = shared.shape[-3]
    product = per_head.reshape(*batch, groups, heads // groups * rows, width) @ shared
    return product.reshape(*product.shape[:-3], heads, rows, shared.shape[-1])


def _visible_columns(hidden: Tensor) -> slice:
    """From the first key that any query of the block sees, to the last."""
    if is_recording():  # a graph must suit any mask
        return slice(0, hidden.shape[-1])
    # As bytes, because torch reduces booleans one at a time.
    visible = (hidden.flatten(0, -2).view(torch.uint8).amin(0) == 0).nonzero()
    return slice(int(visible[0]), int(visible[-1]) + 1) if len(visible) else slice(0, 1)


def _joined(blocks: list[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks[::-1], -2)
