"""What a fused attention kernel takes."""

from typing import NamedTuple

from torch import Tensor

from qiattn.search import PAGE

#: Heads are at most this wide, and a multiple of ``WIDTH_STEP``.
WIDEST, WIDTH_STEP = 256, 8
#: Float32 counts exactly up to this many keys.
MOST_KEYS = 1 << 24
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


#: A page's rows are padded with zeros to a multiple of this many channels: the codes in a word.
CODES_IN_WORD = 16


def summary_size(width: int, value_width: int) -> int:
    """The 32-bit words in a page's summary, which holds these in order:

    1. float32 ``[width]``: what code 0 stands for in each channel.
    2. float32 ``[width]``: the width of a cell.
    3. int32 ``[width / 16, 64]``: each token's codes, with the first channel in the lowest bits.
    4. float32 ``[value width]``: the mean of the values.
    """
    return 2 * width + width // CODES_IN_WORD * PAGE + value_width


class PagedInputs(NamedTuple):
    """One decode step on a paged cache.

    Attributes:
        query: ``[batch, heads, 1, width]``, of the pages' type and width.
        table: the settings, in one row or in one for each head.
        pages: int64 ``[pages, 4]``. For each page, the addresses of its keys, its values and its
            summary in the first sequence's first head, and how many pages on the next head's lie.
        groups: key/value heads.
        padding: boolean ``[batch or 1, stop - first]``, False for the hidden tokens.
        first: the first token that is seen.
        stop: the one after the newest.
        scale: above 0.
        level: the search's. At 0 no code is read.
        read_whole: boolean ``[batch, groups]``: the heads that are read as at level 0.
    """

    query: Tensor
    table: Tensor
    pages: Tensor
    groups: int
    padding: Tensor | None
    first: int
    stop: int
    scale: float
    level: float
    read_whole: Tensor | None
