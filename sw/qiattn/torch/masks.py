"""Masks for long prefills, made a block of rows at a time so that memory grows linearly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

# Smaller masks are made whole, once for all layers.
_LARGEST_WHOLE = 1 << 24


class LazyMask(Tensor):
    """A boolean mask that holds only its recipe. Any use but :meth:`rows` makes all of it."""

    rows: Callable[[slice], Tensor]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _DESCRIPTIONS:
            args, kwargs = tree_map_only(cls, lambda mask: mask.rows(slice(None)), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    Tensor.size,
    Tensor.dim,
}


def blockwise_mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: Any = 0, **others: Any
) -> Tensor | None:
    """transformers' ``sdpa_mask``: None where causality says it all, and lazy where it is large."""
    from transformers.masking_utils import sdpa_mask

    if batch_size * q_length * kv_length <= _LARGEST_WHOLE:
        return sdpa_mask(batch_size, q_length, kv_length, q_offset, **others)

    # Its own rules say whether a mask is needed. This pattern makes that cost nothing if one is.
    def anything(*indices: Tensor) -> Tensor:
        return indices[-1].new_ones((), dtype=torch.bool)

    probe: Any = others | {"mask_function": anything, "use_vmap": False}
    shaped = sdpa_mask(batch_size, q_length, kv_length, q_offset, **probe)
    if shaped is None:
        return None
    unskipped: Any = others | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    offset = int(q_offset)  # a static cache's is a tensor, which moves on as the layers run

    def rows(part: slice) -> Tensor:
        first, stop, _ = part.indices(q_length)
        made = sdpa_mask(batch_size, stop - first, kv_length, offset + first, **unskipped)
        assert made is not None
        return made

    mask = shaped.as_subclass(LazyMask)
    mask.rows = rows
    return mask
