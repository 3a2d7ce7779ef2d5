"""One layer's keys and values, in pages that are coded as they fill and are never moved."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qiattn.errors import InputError
from qiattn.search import PAGE
from qiattn.torch.attention.gradients import NOT_THROUGH_SEARCH, without_gradient
from qiattn.torch.kernels.coding import code_pages
from qiattn.torch.kernels.devices import has_kernels
from qiattn.torch.kernels.inputs import CODES_IN_WORD, summary_size

# From this size, numpy asks for huge pages of memory. Scattered reads then miss the TLB less.
_LEAST_HUGE_BYTES = 1 << 22
# Keys that are coded at once: the temporaries then stay in a CPU's cache.
_CPU_CODING_NUMBERS = 1 << 17
# A window's pages are allocated in at least this many segments, so that old ones are freed soon.
_SEGMENTS_IN_WINDOW = 16


class Shape(NamedTuple):
    """What all of a cache's tokens have in common."""

    batch: int
    heads: int
    width: int
    value_width: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, keys: Tensor, values: Tensor) -> "Shape":
        """That of ``[batch, heads, tokens, width]`` keys and values."""
        batch, heads, _, width = keys.shape
        return cls(batch, heads, width, values.shape[3], keys.dtype, keys.device)

    def check(self, new: "Shape") -> None:
        """Refuse new tokens of another shape."""
        if new != self:
            raise InputError(f"the cache holds tokens of {self}, and the new are of {new}")


class _Segment(NamedTuple):
    """Consecutive pages that were allocated together.

    Attributes:
        start: its first token.
        keys, values: ``[batch, heads, tokens, padded width]``.
        summaries: float32 ``[batch, heads, pages, summary size]``.
    """

    start: int
    keys: Tensor
    values: Tensor
    summaries: Tensor

    @property
    def stop(self) -> int:
        return self.start + self.keys.shape[2]


class Pages:
    """A cache for a batch of sequences of equal length. It takes its shape from the first tokens.

    Args:
        window: if given, a query sees only this many tokens, and older pages are freed.

    Attributes:
        shape: that of the tokens, once there are any.
        padded_widths: of a key and of a value, as they are stored.
        has_kernels: whether their type and device have any.
        length: the tokens appended so far, including any that were freed.
        table: where each page is, as ``PagedInputs.pages`` describes.
        read_whole: which heads lately fetched so much that they are better read whole, if known.
        needed_gradient: whether any token did. Reading the cache then makes ``backward`` fail.
    """

    shape: Shape
    padded_widths: tuple[int, int]
    has_kernels: bool

    def __init__(self, window: int | None = None) -> None:
        self.window, self.length = window, 0
        self.table = torch.empty(0, 4, dtype=torch.int64)
        self.read_whole: Tensor | None = None
        self._segments: list[_Segment] = []
        self._token: tuple[Any, ...] | None = None  # the form of one that fits
        self.needed_gradient = False

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return self.table.nbytes + sum(t.nbytes for each in self._segments for t in each[1:])

    def first_seen(self, position: int) -> int:
        """The first token that the query at this position sees."""
        return 0 if self.window is None else max(position + 1 - self.window, 0)

    def append(self, keys: Tensor, values: Tensor, skipped: int = 0) -> None:
        """Add ``[batch, heads, tokens, width]`` keys and values. No gradient flows back to them.

        ``skipped`` counts the tokens before them that had left the window, in an empty cache.
        """
        if keys.requires_grad or values.requires_grad:
            keys, values, self.needed_gradient = keys.detach(), values.detach(), True
        # A decode step's token seldom opens a page or fills one, and then it is only copied.
        if 0 < self.length % PAGE < PAGE - 1 and self._token == _form_of(keys, values):
            start, key_room, value_room, _ = self._segments[-1]
            key_room.narrow(2, self.length - start, 1).copy_(keys)
            value_room.narrow(2, self.length - start, 1).copy_(values)
            self.length += 1
        else:
            self._append_any(keys, values, skipped)

    def _append_any(self, keys: Tensor, values: Tensor, skipped: int) -> None:
        shape, (tokens, width) = Shape.of(keys, values), keys.shape[2:]
        if not self.length:
            self.shape, self.has_kernels = shape, has_kernels(keys)
            self.padded_widths = (
                width + -width % CODES_IN_WORD,
                shape.value_width + -shape.value_width % CODES_IN_WORD,
            )
        self.shape.check(shape)
        if tokens == 1 and self.padded_widths == shape[2:4]:
            self._token = _form_of(keys, values)
        start, stop = self.length + skipped, self.length + skipped + tokens
        if tokens != 1:
            self.read_whole = None
        kept = self.first_seen(stop - 1) // PAGE * PAGE
        while self._segments and self._segments[0].stop <= kept:
            del self._segments[0]

        at = max(start, kept)
        while at < stop:
            if not self._segments or at == self._segments[-1].stop:
                self._grow(at // PAGE * PAGE, stop)
            segment = self._segments[-1]
            end, first = min(stop, segment.stop), at - segment.start
            for room, new in ((segment.keys, keys), (segment.values, values)):
                part = new if end - at == tokens else new[:, :, at - start : end - start]
                room[:, :, first : first + end - at, : new.shape[3]] = part
            if end // PAGE > at // PAGE:
                self._code(segment, first // PAGE, (end - segment.start) // PAGE)
            at = end
        self.length = stop

    def gathered(self, first: int, stop: int, of_values: bool) -> Tensor:
        """A copy of the keys, or the values, of these tokens."""
        batch, heads, *widths, dtype, device = self.shape
        parts = [torch.empty(batch, heads, 0, widths[of_values], dtype=dtype, device=device)]
        for start, keys, values, _ in self._segments:
            tokens = slice(max(first - start, 0), max(stop - start, 0))
            parts.append((values if of_values else keys)[:, :, tokens, : widths[of_values]])
        rows = torch.cat(parts, 2)
        return without_gradient(rows, NOT_THROUGH_SEARCH) if self.needed_gradient else rows

    def tensors(self, first: int, stop: int) -> Iterator[Tensor]:
        """A copy of these tokens' keys, and then one of their values."""
        return (self.gathered(first, stop, of_values) for of_values in (False, True))

    def crop(self, length: int) -> None:
        """Keep only the first tokens. A page that is opened again is coded when it next fills."""
        if length < self.length:
            self.length, self.read_whole, self._token = length, None, None
            self._segments = [each for each in self._segments if each.start < length]

    def select(self, sequences: Tensor) -> None:
        """Keep these sequences of the batch, in this order. One may be taken twice."""
        if not self.length:
            return
        device = self.shape.device
        order = torch.arange(self.shape.batch, device=device)[sequences.to(device)]
        with torch.inference_mode(False):
            self._segments = [
                _Segment(start, *(t.index_select(0, order) for t in tensors))
                for start, *tensors in self._segments
            ]
        if self.read_whole is not None:
            self.read_whole = self.read_whole[order]
        self.shape, self._token = self.shape._replace(batch=len(order)), None
        self._list_all()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy's pages are at other addresses."""
        vars(self).update(state)
        self._list_all()

    def _grow(self, start: int, stop: int) -> None:
        batch, heads, *widths, dtype, device = self.shape
        pages = -(-(stop - start) // PAGE)
        if self.window is not None:
            pages = min(pages, max(self.window // PAGE // _SEGMENTS_IN_WINDOW, 1))
        padded = self.padded_widths
        # A tensor made in inference mode could not be written to outside it.
        with torch.inference_mode(False):
            keys, values = (_room((batch, heads, pages * PAGE, w), dtype, device) for w in padded)
            if padded != tuple(widths):
                keys.zero_()
                values.zero_()
            summaries = _room((batch, heads, pages, summary_size(*padded)), torch.float32, device)
        self._segments.append(_Segment(start, keys, values, summaries))
        self._list(self._segments[-1])

    def _list_all(self) -> None:
        self.table = self.table[:0]
        for segment in self._segments:
            self._list(segment)

    def _list(self, segment: _Segment) -> None:
        """Enter a segment's pages in the table. The entries are worked out on the device."""
        first, stop, device = segment.start // PAGE, segment.stop // PAGE, segment.keys.device
        if stop > len(self.table) or device != self.table.device:
            old = self.table
            with torch.inference_mode(False):
                self.table = torch.empty(2 * stop, 4, dtype=torch.int64, device=device)
            if len(old) and first:
                self.table[: len(old)] = old
        for column, tensor in enumerate(segment[1:]):
            address, size = tensor.data_ptr(), tensor[0, 0].nbytes // (stop - first)
            end = address + size * (stop - first)
            self.table[first:stop, column] = torch.arange(address, end, size, device=device)
        self.table[first:stop, 3].fill_(stop - first)

    def _code(self, segment: _Segment, first: int, stop: int) -> None:
        keys, values = (each.unflatten(2, (-1, PAGE)) for each in (segment.keys, segment.values))
        at_once = stop - first
        if keys.is_cpu:
            at_once = max(_CPU_CODING_NUMBERS // keys[:, :, 0].numel(), 1)
        for start in range(first, stop, at_once):
            pages = slice(start, min(start + at_once, stop))
            code_pages(keys[:, :, pages], values[:, :, pages], segment.summaries[:, :, pages])


def _form_of(keys: Tensor, values: Tensor) -> tuple[Any, ...]:
    return keys.shape, values.shape, keys.dtype


def _room(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = torch.Size(shape).numel() * dtype.itemsize
    if device.type != "cpu" or size < _LEAST_HUGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = torch.from_numpy(np.empty(size + 64, np.uint8))
    start = -memory.data_ptr() % 64  # or else each row would straddle one more cache line
    return memory[start : start + size].view(dtype).view(shape)
