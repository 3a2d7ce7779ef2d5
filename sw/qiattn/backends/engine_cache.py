"""The host's side of a cache that an engine keeps.

The host codes the tokens and the pages, so it keeps the newest page's keys and values, and no
others. Tokens that are appended a few at a time travel with the next step, in the same tile.

A cache is several pieces of the engine's memory, each with a few of its heads, because a board may
have no large buffer to give. A tile is for one piece.
"""

import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qiattn.backends.cache import Cache
from qiattn.backends.engine import Request
from qiattn.config import Config
from qiattn.engine import coding, tiles
from qiattn.engine import formats as f
from qiattn.engine.layout import BEAT, FIRST_TOKEN_SLOT, Layout, coded_pages
from qiattn.engine.queries import Queries, fetch_gap, operator_settings
from qiattn.engine.tiles import Kind, Writes
from qiattn.errors import InputError
from qiattn.search import PAGE, Search

if TYPE_CHECKING:
    from qiattn.backends.base import Backend

# An upload or a download is cut into tiles of about this much of the cache. With their descriptors
# and their sure keys, they stay under ``tiles.MOST_BYTES``.
_TILE_BYTES = 1 << 18
_MOST_BYTES = 1 << 31
# With more heads in a piece, one page of them would not fit in a tile.
_PIECE_HEADS = 8


class _Part(NamedTuple):
    """Those query heads of a cache's step that the engine can take at once, and their answers."""

    cache: "EngineCache"
    queries: Queries
    outputs: list[np.ndarray]


class EngineCache(Cache):
    """A narrower head is padded to one of the engine's widths.

    Its bits depend only on its tokens, and not on how they were split between appends.
    """

    #: The most in one piece, unless a single head is larger.
    piece_bytes = 4 << 20

    def __init__(self, backend: "Backend", *sizes: int) -> None:
        backend._check_open()
        if (engine := backend.engine) is None:
            raise InputError(f"{type(backend).__name__} keeps no cache")
        super().__init__(backend, *sizes)
        if self.width > max(f.WIDTHS) or self.capacity > f.MOST_TOKENS:
            raise InputError(
                f"the engine takes heads of up to {max(f.WIDTHS)} channels and {f.MOST_TOKENS:,} "
                f"tokens, not {self.width} and {self.capacity:,}"
            )
        self._layout = Layout(min(width for width in f.WIDTHS if width >= self.width))
        self._head_bytes = self._layout.head_bytes(self.capacity)
        #: The memory that it takes behind the backend.
        self.nbytes = self.heads * self._head_bytes
        if self.nbytes > _MOST_BYTES:
            raise InputError(f"the cache needs {self.nbytes:,} bytes: the most is {_MOST_BYTES:,}")
        fitting = max(self.piece_bytes // self._head_bytes, 1)
        self._piece_heads = min(fitting, _PIECE_HEADS, self.heads)
        firsts = range(0, self.heads, self._piece_heads)
        shares = [slice(first, min(first + self._piece_heads, self.heads)) for first in firsts]
        with backend._exclusive():
            names = engine.allocate([(own.stop - own.start) * self._head_bytes for own in shares])
        self._engine, self._pieces = engine, list(zip(names, shares, strict=True))
        self._free = weakref.finalize(self, backend._give_back, names)
        self._free.atexit = False
        # The engine has the first ``_stored`` tokens. The tail is [keys and values, heads, tokens,
        # width], from the start of the newest page that the engine has.
        self._stored = self._tail_start = 0
        self._tail = np.zeros((2, self.heads, 0, self._layout.width), np.float32)
        self._largest = np.zeros((2, self.heads))

    def close(self) -> None:
        with self._backend._exclusive():
            super().close()
            self._free()
            self._engine.tidy()

    def _read_into(self, both: np.ndarray) -> None:
        both[:, :, self._tail_start :] = self._tail[..., : self.width]
        for head in range(self.heads if self._tail_start else 0):
            pages = self._decoded(head, 0, self._tail_start // PAGE)
            both[:, head, : self._tail_start] = pages[..., : self.width]

    def _empty(self, capacity: int) -> "EngineCache":
        return EngineCache(self._backend, self.heads, self.width, capacity)

    def _copy_to(self, other: "EngineCache") -> None:
        """The bytes pass through the host, because the engine has no tile that copies."""
        used = self._layout.head_bytes(self._stored)
        for head in range(self.heads if self._stored else 0):
            for at in range(0, used, _TILE_BYTES):
                data = self._load(head, at, min(used - at, _TILE_BYTES))
                piece, start = other._place_of(head)
                store = other._request(piece, Kind.STORE, [Writes(np.array(start + at), data)])
                other._send([store])
        for name in ("_stored", "_tail_start", "_tail", "_largest"):
            setattr(other, name, getattr(self, name))

    def _crop(self, length: int) -> None:
        """A page that was coded already is read back, so its tokens are rounded a second time."""
        page, tail, start = coded_pages(length), self._tail, self._tail_start
        if length and page * PAGE < start:
            tail = np.stack([self._decoded(head, page, 1) for head in range(self.heads)], 1)
        # The engine's sure keys may be those of a later page, so the newest page is sent again.
        start = min(start, page * PAGE)
        self._tail, self._tail_start, self._stored = tail[:, :, : length - start], start, start
        earlier = self._largest if start else np.zeros_like(self._largest)
        self._largest = np.maximum(earlier, np.abs(self._tail).max((2, 3), initial=0))

    def _decoded(self, head: int, first: int, pages: int) -> np.ndarray:
        """Some of a head's coded pages, as ``[keys and values, tokens, width]``."""
        layout = self._layout
        start = layout.sure_bytes + first * layout.page_bytes
        records = self._load(head, start, pages * layout.page_bytes).reshape(pages, -1)
        both = np.stack(coding.Pages(records, layout).decoded()).reshape(2, pages * PAGE, -1)
        # Rounding can take a number just past the largest, and it could then not be appended.
        return both.clip(-f.LARGEST, f.LARGEST, out=both)

    def _append(self, keys: np.ndarray, values: np.ndarray) -> None:
        new = self._widened(np.stack([keys, values]))
        largest = np.maximum(self._largest, np.abs(new).max((2, 3), initial=0))
        if largest.max() > f.LARGEST:
            raise InputError(
                f"the engine takes keys and values of up to {f.LARGEST:,.0f}, as binary16 does, "
                f"not {largest.max():g}"
            )
        tail, tail_start = self._tail, self._tail_start
        self._tail, stop = np.concatenate([tail, new], 2), self.length + keys.shape[1]
        if stop - self._stored > PAGE:
            try:
                self._upload(stop)
            except BaseException:
                # The upload may have overwritten the sure keys, so their page is sent again.
                self._tail, self._tail_start, self._stored = tail, tail_start, tail_start
                raise
        self._largest = largest

    def _upload(self, stop: int) -> None:
        at_once = PAGE * max(_TILE_BYTES // (self._piece_heads * self._layout.page_bytes), 1)
        while self._stored < stop:
            end = min(self._stored + at_once, stop)
            writes = self._writes(end)
            self._send(
                [
                    self._request(piece, Kind.STORE, _of_heads(writes, own), tokens=end)
                    for piece, own in self._pieces
                ]
            )
            self._mark_stored(end)
        self._tail = self._tail.copy()  # a view would keep all of the new tokens

    def _attend(
        self, queries: np.ndarray, configs: tuple[Config, ...], search: Search, scale: float
    ) -> np.ndarray:
        return self._attend_all([self], [queries], configs, search, scale)[0]

    @classmethod
    def _attend_all(
        cls,
        caches: Sequence["EngineCache"],
        queries: Sequence[np.ndarray],
        configs: tuple[Config, ...],
        search: Search,
        scale: float,
    ) -> list[np.ndarray]:
        """All tiles go to the engine together. Only a part that saturates needs another round."""
        parts = [
            cache._parts(own, configs, scale) for cache, own in zip(caches, queries, strict=True)
        ]
        waiting = [part for own in parts for part in own]
        while waiting:
            requests = [part.cache._step_requests(part.queries, search) for part in waiting]
            replies = iter(caches[0]._send([each for own in requests for each in own]))
            for part in waiting:
                words = np.concatenate([next(replies) for _ in part.cache._pieces])
                part.outputs.extend(part.cache._take(part.queries, words, search))
            waiting = [part for part in waiting if not part.outputs]

        found = []
        for cache, own in zip(caches, parts, strict=True):
            outputs, fetched = zip(*(part.outputs for part in own), strict=True)
            cache.fetched = np.sum(fetched, 0, np.int64) // len(own)
            heads = np.concatenate(outputs, 1).reshape(-1, cache._layout.width)
            found.append(heads[:, : cache.width].copy())
        return found

    def _parts(self, queries: np.ndarray, configs: tuple[Config, ...], scale: float) -> list[_Part]:
        """A group that is too large is searched in parts, each of which fetches for itself."""
        grouped = self._widened(queries).reshape(self.heads, -1, self._layout.width)
        by_head = np.resize(operator_settings(configs), (*grouped.shape[:2], 2))
        tops = coding.key_top(self._largest[0]), coding.value_top(self._largest[1])
        count = math.ceil(grouped.shape[1] / f.MOST_GROUP)
        return [
            _Part(self, Queries(part, scale, settings, self._tail[0, :, -1], *tops), [])
            for part, settings in zip(
                np.array_split(grouped, count, 1), np.array_split(by_head, count, 1), strict=True
            )
        ]

    def _step_requests(self, queries: Queries, search: Search) -> list[Request]:
        header = {"tokens": self.length, "group": queries.group, "dense": int(not search.level)}
        header["fetch_gap"] = fetch_gap(search, self.length)
        writes, packed = self._writes(self.length), queries.packed()
        each = len(packed) // self.heads
        return [
            self._request(
                piece,
                Kind.STEP,
                _of_heads(writes, own),
                packed[own.start * each : own.stop * each],
                heads=own.stop - own.start,
                **header,
            )
            for piece, own in self._pieces
        ]

    def _take(self, queries: Queries, words: np.ndarray, search: Search) -> list[np.ndarray]:
        """The outputs, and the tokens fetched for each key/value head. None, if it saturated."""
        self._mark_stored(self.length)
        channels, results = tiles.output_heads(words, self._layout.width)
        by_head = results["fetched"][:: queries.group]
        for fetched in by_head.tolist():
            read = self._layout.bytes_read(self.length, fetched, dense=not search.level)
            self._engine.counts.update(
                tokens_searched=self.length, tokens_fetched=fetched, bytes_read=read
            )
        if results["saturated"].any():
            queries.shrink(results["saturated"])
            return []
        return [queries.outputs(channels, results["total"]), by_head]

    def _writes(self, stop: int) -> list[Writes]:
        """What takes the engine's copy from ``_stored`` tokens to ``stop``."""
        layout, start, (keys, values) = self._layout, self._tail_start, self._tail
        heads = np.arange(self.heads, dtype=np.int64)[:, None] % self._piece_heads
        heads *= self._head_bytes
        new = np.arange(self._stored, stop)
        page_starts = layout.sure_bytes + new // PAGE * layout.page_bytes
        places = heads + page_starts + new % PAGE * layout.row_stride
        writes = [Writes(places, coding.rows(values[:, new - start]))]

        newest_page = coded_pages(stop) * PAGE
        sure = new[(new >= newest_page) | (new == 0)]
        slots = np.where(sure, sure % PAGE, FIRST_TOKEN_SLOT)
        places = heads + slots * 2 * layout.row_stride
        writes.append(Writes(places, coding.wide_rows(keys[:, sure - start])))

        if newest_page > start:
            full = self._tail[:, :, : newest_page - start]
            full_keys, full_values = full.reshape(2, self.heads, -1, PAGE, layout.width)
            pages = np.arange(start // PAGE, newest_page // PAGE)
            places = heads + layout.sure_bytes + pages * layout.page_bytes + layout.keys_at
            writes.append(Writes(places, coding.coded_page(full_keys, full_values, layout)))
        return writes

    def _mark_stored(self, tokens: int) -> None:
        start = coded_pages(tokens) * PAGE
        tail = self._tail[:, :, start - self._tail_start :]
        self._tail, self._tail_start, self._stored = tail, start, tokens

    def _widened(self, numbers: np.ndarray) -> np.ndarray:
        missing = self._layout.width - self.width
        return (
            np.pad(numbers, [*[(0, 0)] * (numbers.ndim - 1), (0, missing)]) if missing else numbers
        )

    def _place_of(self, head: int) -> tuple[int, int]:
        """Its piece, and its offset there."""
        number, within = divmod(head, self._piece_heads)
        return self._pieces[number][0], within * self._head_bytes

    def _load(self, head: int, offset: int, size: int) -> np.ndarray:
        (piece, start), requests = self._place_of(head), []
        for at in range(0, size, _TILE_BYTES):
            beats = min(size - at, _TILE_BYTES) // BEAT
            descriptor = tiles.beat(tiles.DESCRIPTOR, offset=start + offset + at, beats=beats)
            requests.append(self._request(piece, Kind.LOAD, [], descriptor))
        return np.concatenate(self._send(requests)).view(np.int8)

    def _request(
        self, piece: int, kind: Kind, writes: list[Writes], rest: bytes = b"", **header: int
    ) -> Request:
        header |= {"capacity": self.capacity, "width": self._layout.width}
        return Request(piece, tiles.pack(kind, writes, rest, **header))

    def _send(self, requests: list[Request]) -> list[np.ndarray]:
        return [
            tiles.payload(reply, tiles.reply_words(words))
            for (_, words), reply in zip(requests, self._engine.answer(requests), strict=True)
        ]


def _of_heads(writes: list[Writes], heads: slice) -> list[Writes]:
    return [Writes(offsets[heads], data[heads]) for offsets, data in writes]
