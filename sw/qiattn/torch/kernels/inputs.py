"""What a fused attention kernel takes."""

from typing import NamedTuple

from torch import Tensor

#: Heads are at most this wide, and a multiple of ``WIDTH_STEP``.
WIDEST, WIDTH_STEP = 256, 8
#: As an offset or a window, this hides nothing. Two of them still add up to less than 2^31.
EVERYTHING = 1 << 29


class Inputs(NamedTuple):
    """The arguments of the ``qiattn::attention`` operator, in order.

    Attributes:
        query: ``[batch, heads, queries, width]``.
        key: ``[batch, key/value heads, keys, width]``, of the same type.
        value: ``[batch, key/value heads, keys, value width]``, of the same type.
        table: the settings, in one row or in one for each head.
        spans, padding, causal_offset, window: the fields of a ``Mask``.
        scale: above 0.
        softcap: 0 for none.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    table: Tensor
    spans: Tensor | None
    padding: Tensor | None
    causal_offset: int
    window: int
    scale: float
    softcap: float
