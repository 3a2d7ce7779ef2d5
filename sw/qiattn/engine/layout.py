"""Where each part of a cache lies in memory. All sizes and offsets are in bytes.

A cache is its key/value heads, one after the other. A head is its sure keys, and then its pages:

    sure keys   a wide row for each token of the newest page, and one for the first token
    page        64 values | 64 keys | steps | origin | codes | mean value

A *row* has a byte for each channel. A *wide row* has two: a row of low bytes, then one of high
bytes. The steps, the origin and the codes are the page's *summary*, which every step reads.
"""

import attrs

from qiattn.search import PAGE

#: One transfer on the engine's streams, and the longest burst. No burst leaves its aligned block.
BEAT, BLOCK = 16, 128
#: The first token's key has the place after those of the newest page.
FIRST_TOKEN_SLOT = PAGE


@attrs.frozen
class Layout:
    """The layout for one of the engine's widths."""

    width: int

    @property
    def row_stride(self) -> int:
        """From one row to the next: a row never straddles two blocks."""
        return BLOCK // (BLOCK // self.width)

    @property
    def sure_bytes(self) -> int:
        """The sure keys of a head."""
        return (FIRST_TOKEN_SLOT + 1) * 2 * self.row_stride

    @property
    def keys_at(self) -> int:
        """In a page, as are the next two."""
        return PAGE * self.row_stride

    @property
    def summary_at(self) -> int:
        return 2 * self.keys_at

    @property
    def mean_at(self) -> int:
        return self.summary_at + self.summary_bytes(with_codes=True)

    @property
    def page_bytes(self) -> int:
        """It is a whole number of blocks."""
        return self.mean_at + self.width

    def summary_bytes(self, *, with_codes: bool) -> int:
        """A step at level 0 reads the steps and the origin, and leaves the codes."""
        return self.width * (3 + with_codes * PAGE // 4)

    def head_bytes(self, capacity: int) -> int:
        """A head with room for this many tokens."""
        return self.sure_bytes + -(-capacity // PAGE) * self.page_bytes

    def bytes_read(self, tokens: int, fetched: int, *, dense: bool) -> int:
        """What a step reads of one head. ``fetched`` includes the sure tokens."""
        pages = coded_pages(tokens)
        summaries = pages * (self.summary_bytes(with_codes=not dense) + self.width)
        return summaries + self.width * (2 * fetched + sure_tokens(tokens))


def coded_pages(tokens: int) -> int:
    """Every page but the newest token's."""
    return max(tokens - 1, 0) // PAGE


def sure_tokens(tokens: int) -> int:
    """Those of the newest page, and the first."""
    pages = coded_pages(tokens)
    return tokens - pages * PAGE + (pages > 0)
