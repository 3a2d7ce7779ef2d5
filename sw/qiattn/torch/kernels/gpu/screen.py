"""The search's first pass on a GPU: estimate every score from the codes.

The estimate of a sure token is kept as +inf, so that it is always chosen. A program is one warp,
so that nothing in it waits for another.
"""

import math

import triton
import triton.language as tl

from qiattn import search
from qiattn.torch.kernels.gpu.launch import Kernel
from qiattn.torch.kernels.gpu.shared import HIDDEN, LOWEST, amplitudes, padded, rows_at, scores
from qiattn.torch.kernels.gpu.step import (
    CODES_IN_WORD,
    KEYS,
    MOST_SCREEN_PARTS,
    PAGE,
    SUMMARIES,
    are_seen,
    notes_of,
    page_at,
    paged_rows,
    summary_size,
    take_team,
)

_SURE = tl.constexpr(math.inf)
_TRUSTED_DOUBT = tl.constexpr(search.TRUSTED_DOUBT)
_MOST_DEVIATIONS = tl.constexpr(search.MOST_DEVIATIONS)
# Padding is looked through this many tokens at a time, and sure tokens' keys are read so many.
_SCAN, _SURE_ROWS = tl.constexpr(1024), tl.constexpr(16)


@Kernel
def estimate_part(
    query: tl.tensor,
    query_batch: tl.int64,
    query_head: tl.int64,
    all_notes: tl.tensor,
    room: tl.int32,
    later_parts: tl.int32,
    pages: tl.int32,
    table: tl.tensor,
    read_whole: tl.tensor,
    padding: tl.tensor,
    padding_batch: tl.int64,
    parts: tl.int32,
    part_pages: tl.int32,
    heads: tl.int32,
    groups: tl.int32,
    origin: tl.int32,
    first: tl.int32,
    stop: tl.int32,
    unit: tl.tensor,
    width: tl.constexpr,
    value_width: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """One part's estimates, each page's doubt, and the part's share of Z."""
    team, part, member = tl.program_id(0) // parts, tl.program_id(0) % parts, tl.arange(0, size)
    batch, group, queries = take_team(
        (query, query_batch, query_head), team, member, heads, groups, width, size
    )
    notes = notes_of(team, (all_notes, room, later_parts, pages), size, value_width)
    head, own_padding = batch * groups + group, batch * padding_batch - first
    searches = stop > 0 if read_whole is None else tl.load(read_whole + head) == 0
    opening = _first_live(first, stop, padding, own_padding)

    z = tl.zeros([size], tl.float32)
    top, n = z + LOWEST, tl.zeros([], tl.int32)
    for page in range(part * part_pages, tl.minimum((part + 1) * part_pages, pages)):
        token, places = origin + page * PAGE, tl.arange(0, PAGE) + page * PAGE
        at = notes.estimates + places[:, None] * size + member[None, :]
        seen = are_seen(origin + places, first, stop, padding, own_padding)
        live = tl.sum(seen.to(tl.int32))
        n += live
        is_coded = searches & (live == PAGE) & (token + PAGE < stop)
        if is_coded:
            summary = page_at(
                table, SUMMARIES, head, token, True, summary_size(width, value_width), tl.float32
            )
            score, doubt = _estimates(queries, summary, unit, width)
            is_opening = (origin + places == opening)[:, None]
            tl.store(at, tl.where(is_opening, _SURE, score))
            tl.store(notes.doubts + page * size + member, doubt)
            score -= (tl.maximum(doubt - _TRUSTED_DOUBT, 0.0) / unit)[None, :]
            top, z = _add(top, z, tl.where(is_opening, HIDDEN, score), unit)
        else:
            tl.store(at, tl.where(seen, _SURE, HIDDEN)[:, None])
            tl.store(notes.doubts + page * size + member, 0.0)
        if searches & (live > 0) & (~is_coded | (token == opening)):
            last = tl.minimum(token + tl.where(is_coded, 1, PAGE), stop)
            for start in range(token, last, _SURE_ROWS):
                tokens = start + tl.arange(0, _SURE_ROWS)
                is_sure = are_seen(tokens, first, last, padding, own_padding)
                keys = paged_rows(table, KEYS, head, tokens, is_sure, width, queries.dtype)
                exact = scores(rows_at(keys, is_sure, width), queries, None)
                top, z = _add(top, z, tl.where(is_sure[:, None], exact, HIDDEN), unit)
    share = notes.shares + part * size + member
    tl.store(share, top)
    tl.store(share + MOST_SCREEN_PARTS * size, z)
    tl.store(share + 2 * MOST_SCREEN_PARTS * size, n.to(tl.float32))


@triton.jit
def _add(top: tl.tensor, z: tl.tensor, score: tl.tensor, unit: tl.tensor) -> tl.tuple:
    new_top = tl.maximum(top, tl.max(score, 0))
    squares = amplitudes(score, new_top[None, :], 2 * unit)
    return new_top, z * amplitudes(top, new_top, 2 * unit) + tl.sum(squares, 0)


@triton.jit
def _first_live(
    first: tl.tensor, stop: tl.tensor, padding: tl.tensor, own_padding: tl.tensor
) -> tl.tensor:
    found = first
    if padding is not None:
        start, found = first, stop
        while (start < stop) & (found == stop):
            tokens = start + tl.arange(0, _SCAN)
            seen = are_seen(tokens, first, stop, padding, own_padding)
            found = tl.min(tl.where(seen, tokens, stop))
            start += _SCAN
    return found


@triton.jit
def _estimates(
    queries: tl.tensor, summary: tl.tensor, unit: tl.tensor, width: tl.constexpr
) -> tl.tuple:
    """The scores of a page's coded keys by token and member, and each member's doubt."""
    size: tl.constexpr = queries.shape[0]
    words: tl.constexpr = padded(width) // CODES_IN_WORD
    word = tl.arange(0, words)[None, :]
    at = summary + 2 * width + word * PAGE + tl.arange(0, PAGE)[:, None]
    packed = tl.load(at, word < width // CODES_IN_WORD, 0.0).to(tl.uint32, bitcast=True)
    channels, wide = tl.arange(0, padded(width)), queries.to(tl.float32)
    base = tl.sum(wide * tl.load(summary + channels, channels < width, 0.0)[None, :], 1)
    cells = wide * tl.load(summary + width + channels, channels < width, 0.0)[None, :]
    spread = tl.sqrt(tl.sum(cells * cells, 1))

    # Converting each code to a float would take longer than reading the keys. But in bits 8 and 9
    # of a float16, a code is already the number code / 65536. One shift puts two codes there.
    shift = 2 * tl.arange(0, 8)[None, :, None]
    packed = packed[:, None, :]
    pairs = (packed << tl.maximum(8 - shift, 0)) >> tl.maximum(shift - 8, 0) & 0x03000300
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    codes = tl.reshape(halves.to(tl.float16, bitcast=True), [PAGE, padded(width)])
    # Scaled to fit float16, the cells keep 11 bits: plenty beside the codes' own error.
    cells = (cells * tl.where(spread > 0, 1 / spread, 0.0)[:, None]).to(tl.float16)
    by_shift = tl.permute(tl.reshape(cells, [size, 2 * words, 8]), [2, 1, 0])
    coded = tl.dot(codes, tl.reshape(by_shift, [padded(width), size]))
    deviation = spread * (unit * 12**-0.5)
    doubt = deviation * tl.minimum(deviation, _MOST_DEVIATIONS)
    return base[None, :] + coded * (65536 * spread)[None, :], doubt
