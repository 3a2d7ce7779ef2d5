"""Attention with a replaceable softmax, a block of queries at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qiattn.backends import Backend
from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.logits import MASK_GAP
from qiattn.torch.masks import LazyMask
from qiattn.torch.offload import offloaded_softmax
from qiattn.torch.softmax import qi_softmax

# Logits in a block. On the CPU they stay in its cache; each call to a backend or a GPU costs more.
_CPU_BLOCK, _OFFLOAD_BLOCK, _GPU_BLOCK = 1 << 20, 1 << 22, 1 << 26
# With fewer queries than this, the matrix products slow down.
_LEAST_QUERIES = 64


class Softmax(NamedTuple):
    """What turns ``[..., heads, queries, keys]`` logits into weights."""

    apply: Callable[[Tensor], Tensor]
    offloaded: bool = False

    @classmethod
    def of(cls, config: Config | Sequence[Config], backend: Backend | None = None) -> "Softmax":
        """QI-Attn on a backend, or else where the tensors are."""
        if backend is None:
            return cls(partial(qi_softmax, config=config))
        return cls(partial(offloaded_softmax, config=config, backend=backend), offloaded=True)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    config: Config | Sequence[Config] = Config(),
    backend: Backend | None = None,
) -> Tensor:
    """Stands in for torch's function of this name, with QI-Attn for its softmax.

    ``config`` may be one for each head. ``backend`` is an open one; with none, tensors stay put.
    """
    shapes = f"query {tuple(query.shape)}, key {tuple(key.shape)}, value {tuple(value.shape)}"
    if (
        min(query.ndim, key.ndim, value.ndim) < 2
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise InputError(f"the shapes must be [..., L, E], [..., S, E], [..., S, Ev], not {shapes}")
    if backend is not None and not isinstance(backend, Backend):
        raise InputError(f"backend must come from qiattn.open_backend, not be {backend!r}")
    is_flat = max(query.ndim, key.ndim, value.ndim) == 2
    query, key, value = (each[None] if each.ndim == 2 else each for each in (query, key, value))
    heads = max(each.shape[-3] for each in (query, key, value))
    for each, may_share in ((query, False), (key, enable_gqa), (value, enable_gqa)):
        if each.shape[-3] not in (1, heads) and not (may_share and heads % each.shape[-3] == 0):
            raise InputError(f"the heads must match, or divide with enable_gqa=True: {shapes}")
    if attn_mask is not None:
        attn_mask = torch.atleast_2d(attn_mask)
        rows, columns = attn_mask.shape[-2:]
        if rows not in (1, query.shape[-2]) or columns not in (1, key.shape[-2]):
            raise InputError(f"a mask of {tuple(attn_mask.shape)} does not fit {shapes}")
    output, _ = attention(
        Softmax.of(config, backend),
        query.expand(*query.shape[:-3], heads, -1, -1),
        key,
        value,
        attn_mask,
        is_causal=is_causal,
        scale=scale,
        dropout=dropout_p,
    )
    return output[0] if is_flat else output


def attention(
    softmax: Softmax,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    is_causal: bool,
    scale: float | None,
    dropout: float,
    softcap: float | None = None,
    bias: Tensor | None = None,
    with_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output for ``[..., heads, tokens, width]`` inputs, and the weights if they are wanted.

    ``is_causal`` lines the first query up with the first key. Keys that a whole block of queries
    cannot see are skipped, and no more than a block of logits exists at once.
    """
    queries, keys = query.shape[-2], key.shape[-2]
    logits_per_block = _CPU_BLOCK if query.is_cpu else _GPU_BLOCK
    if softmax.offloaded:
        logits_per_block = _OFFLOAD_BLOCK
    block = max(_LEAST_QUERIES, logits_per_block // max(query.shape[:-2].numel() * keys, 1))
    if queries > block:  # or else each block's product would copy them
        key, value = key.contiguous(), value.contiguous()
    scale = query.shape[-1] ** -0.5 if scale is None else scale

    outputs, all_weights = [], []
    # The widest block first: the heap reuses its memory for narrower ones, but not the other way.
    for first in reversed(range(0, max(queries, 1), block)):
        rows = slice(first, min(first + block, queries))
        seen = slice(0, max(min(rows.stop, keys), 1) if is_causal else keys)
        added = hidden = None
        if mask is not None:
            added = (
                mask.rows(rows) if isinstance(mask, LazyMask) else _part(mask, rows, slice(keys))
            )
            # Hidden logits become -inf: diffusion gives mass to any that is merely very negative.
            hidden = ~added if added.dtype == torch.bool else added < -MASK_GAP
            if queries > block and hidden.is_cpu:
                seen = _narrowed(seen, hidden)

        logits = _grouped_matmul(query[..., rows, :] * scale, key[..., seen, :].mT)
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        if bias is not None:
            logits += _part(bias, rows, seen)
        if added is not None and hidden is not None:
            if added.dtype != torch.bool:
                logits += _part(added, slice(None), seen)
            logits.masked_fill_(_part(hidden, slice(None), seen), -torch.inf)
        if is_causal:
            _hide_future(logits, first - seen.start)

        weights = softmax.apply(logits).to(value.dtype)
        if dropout:
            weights = nn.functional.dropout(weights, dropout)
        outputs.append(_grouped_matmul(weights, value[..., seen, :]))
        if with_weights:
            all_weights.append(nn.functional.pad(weights, (seen.start, keys - seen.stop)))
    return _joined(outputs), _joined(all_weights) if with_weights else None


def _grouped_matmul(per_head: Tensor, shared: Tensor) -> Tensor:
    """Multiply each head by its group's matrix, without a copy of the cache for every head."""
    *batch, heads, rows, width = per_head.shape
    groups = shared.shape[-3]
    product = per_head.reshape(*batch, groups, heads // groups * rows, width) @ shared
    return product.reshape(*product.shape[:-3], heads, rows, shared.shape[-1])


def _part(matrix: Tensor, rows: slice, columns: slice) -> Tensor:
    """A block of a mask or a bias. An axis of one is broadcast, so it stays whole."""
    height, width = matrix.shape[-2:]
    return matrix[..., rows if height > 1 else slice(None), columns if width > 1 else slice(None)]


def _narrowed(seen: slice, hidden: Tensor) -> slice:
    """From the first key that any query of the block sees, to the last."""
    if hidden.shape[-1] == 1:
        return seen
    # As bytes, because torch reduces booleans one at a time.
    visible = (hidden[..., seen].flatten(0, -2).view(torch.uint8).amin(0) == 0).nonzero()
    return slice(int(visible[0]), int(visible[-1]) + 1) if len(visible) else slice(0, 1)


def _hide_future(logits: Tensor, own_column: int) -> None:
    """``own_column`` is the first query's own key. Only the columns after it are touched."""
    start = max(own_column + 1, 0)
    corner = logits[..., start:]
    future = torch.ones(corner.shape[-2:], dtype=torch.bool, device=logits.device)
    corner.masked_fill_(future.triu_(own_column + 1 - start), -torch.inf)


def _joined(blocks: list[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks[::-1], -2)
