"""Which keys each query sees, described in a few numbers wherever that is possible."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from qiattn.logits import MASK_GAP
from qiattn.torch.kernels.devices import is_recording

# An additive mask from here down always hides, as float32 could not add a logit to it.
_ALWAYS_HIDDEN = -1e8
# The mildest constant that masks are written with, -1e4, as bfloat16 rounds it.
_MILDEST_MASK = -9984.0


class Mask(NamedTuple):
    """A query sees the keys that every given field lets it see.

    Attributes:
        causal_offset: query ``i`` sees no key after ``i + causal_offset``.
        window: with ``causal_offset``: it sees only this many keys, ending at that one.
        spans: int32 ``[batch or 1, queries, 2]``: each query's first key, and the one after its
            last. For packed documents, and for an offset that only the device knows.
        padding: boolean ``[batch or 1, keys]``, False for the keys that no query sees.
        rows: for any other pattern: gives a slice of the queries as a boolean
            ``[..., heads or 1, queries or 1, keys or 1]``, True where a key is seen.
    """

    causal_offset: int | None = None
    window: int | None = None
    spans: Tensor | None = None
    padding: Tensor | None = None
    rows: Callable[[slice], Tensor] | None = None

    @classmethod
    def of(cls, visible: Tensor, query: Tensor, keys: int) -> "Mask":
        """A boolean tensor. If all queries and heads share it, it is padding."""
        if visible.ndim == query.ndim == 4 and visible.shape[1] == visible.shape[2] == 1:
            return cls(padding=visible[:, 0, 0, :keys].expand(-1, keys))
        return cls(rows=lambda rows: part_of(visible, rows, slice(None)))

    def fits(self, query: Tensor, keys: int) -> bool:
        """Whether its tensors suit these queries. A kernel would read past the end of others."""
        for tensor, shape in ((self.padding, (keys,)), (self.spans, (query.shape[2], 2))):
            if tensor is not None and (
                tensor.shape not in ((1, *shape), (query.shape[0], *shape))
                or tensor.device != query.device
            ):
                return False
        return True

    def reach(self, rows: slice, keys: int) -> slice:
        """The keys that these queries may see, as far as the host knows. There is at least one."""
        if self.causal_offset is None:
            return slice(0, keys)
        stop = max(min(rows.stop + self.causal_offset, keys), 1)
        start = 0 if self.window is None else rows.start + self.causal_offset - self.window + 1
        return slice(min(max(start, 0), stop - 1), stop)

    def hidden(self, rows: slice, columns: slice) -> Tensor | None:
        """What the tensors among the fields hide, in a block. :meth:`hide_band` does the rest."""
        parts = []
        if self.rows is not None:
            parts.append(~part_of(self.rows(rows), slice(None), columns))
        if self.padding is not None:
            parts.append(~self.padding[:, None, None, columns])
        if self.spans is not None:
            key = torch.arange(columns.start, columns.stop, device=self.spans.device)
            spans = self.spans[:, None, rows]
            parts.append((key < spans[..., :1]) | (key >= spans[..., 1:]))
        return reduce(torch.logical_or, parts) if parts else None

    def hide_band(self, logits: Tensor, first_row: int, first_column: int) -> None:
        """Set to -inf what the offset and the window hide in a block. Only corners are touched."""
        if self.causal_offset is None:
            return
        last_seen = first_row + self.causal_offset - first_column  # by the block's first query
        height, width = logits.shape[-2:]
        if (start := max(last_seen + 1, 0)) < width:
            corner = logits[..., start:]
            corner.masked_fill_(_all_true(corner).triu_(last_seen + 1 - start), -torch.inf)
        if self.window is not None and (stop := last_seen - self.window + height) > 0:
            corner = logits[..., :stop]
            corner.masked_fill_(_all_true(corner).tril_(last_seen - self.window), -torch.inf)


def part_of(matrix: Tensor, rows: slice, columns: slice) -> Tensor:
    """A block of a mask or a bias. An axis of one is broadcast, so it stays whole."""
    height, width = matrix.shape[-2:]
    return matrix[..., rows if height > 1 else slice(None), columns if width > 1 else slice(None)]


def always_hidden(bias: Tensor) -> Tensor:
    """Where an additive mask is -inf, its type's least number, or as good as either."""
    return bias <= max(torch.finfo(bias.dtype).min, _ALWAYS_HIDDEN)


def add_bias(logits: Tensor, bias: Tensor, first_later_key: int | None) -> Tensor:
    """Add a block of biases, each counted from the largest in its row that is not hidden.

    A bias far below that largest becomes -inf, because diffusion gives mass to any logit that is
    merely very negative.

    Args:
        logits: ``[..., queries, keys]``, already -inf where they are hidden.
        bias: broadcasts to the logits.
        first_later_key: the first column that comes after the block's first query, or None if
            later keys are hidden already.
    """
    is_hidden = logits.isneginf()
    bias = torch.where(is_hidden, -torch.inf, bias)
    top = bias.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)
    bias = bias - top
    is_hidden |= bias < -MASK_GAP
    # A padded query has a mask on every key. Counted from its row's largest, that would be no
    # mask at all. Such a row is known by being level, or by letting a later key be seen.
    is_low = top <= _MILDEST_MASK
    if first_later_key is not None and (not logits.is_cpu or is_recording() or is_low.any()):
        sees_later = (_all_true(logits).triu_(first_later_key) & ~is_hidden).any(-1, keepdim=True)
        is_hidden |= is_low & (sees_later | (bias == 0).all(-1, keepdim=True))
    return (logits + bias).masked_fill_(is_hidden, -torch.inf)


def _all_true(block: Tensor) -> Tensor:
    return torch.ones(block.shape[-2:], dtype=torch.bool, device=block.device)
