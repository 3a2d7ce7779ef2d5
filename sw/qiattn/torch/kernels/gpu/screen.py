"""The search's first half on a GPU: estimate logits from the codes, and choose what to fetch.

The estimates are scores. That of a sure token is kept as +inf, so that it is always chosen.
"""

import math

import triton
import triton.language as tl

from qiattn import search
from qiattn.torch.kernels.gpu.shared import (
    HIDDEN,
    LOWEST,
    amplitudes,
    channel_range,
    kernel,
    padded,
    scores,
)
from qiattn.torch.kernels.gpu.step import (
    CODES_IN_WORD,
    KEYS,
    MOST_PARTS,
    PAGE,
    SUMMARIES,
    are_seen,
    page_at,
    paged_rows,
    summary_size,
    take_team,
)

#: A part's share of Z is a maximum, a sum below it, and the tokens seen.
SHARE = tl.constexpr(3)
_SURE = tl.constexpr(math.inf)
_LEAST_TOKENS = tl.constexpr(search.LEAST_TOKENS)
_TRUSTED_DOUBT = tl.constexpr(search.TRUSTED_DOUBT)
_MOST_DEVIATIONS = tl.constexpr(search.MOST_DEVIATIONS)
# Padding is looked through this many tokens at a time.
_SCAN = tl.constexpr(1024)


@kernel
def estimate_part(
    query: tl.tensor,
    query_batch: tl.int64,
    query_head: tl.int64,
    pages: tl.tensor,
    read_whole: tl.tensor,
    padding: tl.tensor,
    padding_batch: tl.int64,
    estimates: tl.tensor,
    doubts: tl.tensor,
    shares: tl.tensor,
    parts: tl.int32,
    blocks: tl.int32,
    part_blocks: tl.int32,
    heads: tl.int32,
    groups: tl.int32,
    origin: tl.int32,
    first: tl.int32,
    stop: tl.int32,
    unit: tl.tensor,
    width: tl.constexpr,
    value_width: tl.constexpr,
    block: tl.constexpr,
    team_size: tl.constexpr,
) -> None:
    """One part's estimates, each block's doubt, and the part's share of Z."""
    part = tl.program_id(0) % parts
    batch, group, row, is_member, queries = take_team(
        query, query_batch, query_head, parts, heads, groups, width, team_size
    )
    head, own_padding = batch * groups + group, batch * padding_batch - first
    searches = stop > 0 if read_whole is None else tl.load(read_whole + head) == 0
    opening = _first_live(first, stop, padding, own_padding)

    z = tl.zeros([team_size], tl.float32)
    top, n = z + LOWEST, z
    for index in range(part * part_blocks, tl.minimum((part + 1) * part_blocks, blocks)):
        token, places = origin + index * block, index * block + tl.arange(0, block)
        seen = are_seen(origin + places, first, stop, padding, own_padding)
        page = token // PAGE * PAGE + tl.arange(0, PAGE)
        is_whole = tl.min(are_seen(page, first, stop, padding, own_padding).to(tl.int32)) == 1
        is_coded = searches & is_whole & (token // PAGE < (stop - 1) // PAGE)
        is_sure = seen & (~is_coded | (origin + places == opening))
        score, doubt = tl.full([team_size, block], HIDDEN, tl.float32), tl.zeros_like(z)
        if is_coded:
            summary = page_at(
                pages, SUMMARIES, head, token, summary_size(width, value_width), tl.float32
            )
            score, doubt = _estimates(queries, summary, token, unit, width, block)
        tl.store(
            estimates + row[:, None] * blocks * block + places,
            tl.where(is_sure[None, :], _SURE, score),
            is_member[:, None],
        )
        tl.store(doubts + row * blocks + index, doubt, is_member)

        score -= (tl.maximum(doubt - _TRUSTED_DOUBT, 0.0) / unit)[:, None]
        if searches & (tl.max(is_sure.to(tl.int32)) == 1):
            keys = paged_rows(pages, KEYS, head, token, is_sure, width, queries.dtype)
            score = tl.where(is_sure[None, :], scores(queries, keys, None), score)
        new_top = tl.maximum(top, tl.max(score, 1))
        fade, u = amplitudes(top, new_top, unit), amplitudes(score, new_top[:, None], unit)
        top, z, n = new_top, z * fade * fade + tl.sum(u * u, 1), n + tl.sum(seen.to(tl.float32))
    share = shares + (row * parts + part) * SHARE
    tl.store(share, top, is_member)
    tl.store(share + 1, z, is_member)
    tl.store(share + 2, n, is_member)


@triton.jit
def bounds(
    shares: tl.tensor,
    row: tl.tensor,
    is_member: tl.tensor,
    parts: tl.tensor,
    level: tl.tensor,
    unit: tl.tensor,
) -> tl.tuple:
    """Each row's largest trusted estimate, and how far from it a logit must reach to be fetched."""
    part = tl.arange(0, MOST_PARTS)[None, :]
    share = shares + (row[:, None] * parts + part) * SHARE
    exists = is_member[:, None] & (part < parts)
    tops = tl.load(share, exists, LOWEST)
    top = tl.max(tops, 1)
    fade = amplitudes(tops, top[:, None], unit)
    z = tl.sum(tl.load(share + 1, exists, 0.0) * fade * fade, 1)
    tokens = tl.maximum(tl.sum(tl.load(share + 2, exists, 0.0), 1), _LEAST_TOKENS)
    return top, tl.log(z * level / tokens)


@triton.jit
def _first_live(
    first: tl.tensor, stop: tl.tensor, padding: tl.tensor, own_padding: tl.tensor
) -> tl.tensor:
    found = first
    if padding is not None:
        start, found = first, stop
        while (start < stop) & (found == stop):
            columns = start + tl.arange(0, _SCAN)
            found = tl.min(
                tl.where(are_seen(columns, first, stop, padding, own_padding), columns, stop)
            )
            start += _SCAN
    return found


@triton.jit
def _estimates(
    queries: tl.tensor,
    summary: tl.tensor,
    token: tl.tensor,
    unit: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> tl.tuple:
    """The scores of a block's coded keys, and their doubt."""
    channels, wide = channel_range(width), queries.to(tl.float32)
    base = tl.sum(wide * tl.load(summary + channels, channels < width, 0.0)[None, :], 1)
    cells = wide * tl.load(summary + width + channels, channels < width, 0.0)[None, :]
    word = tl.arange(0, padded(width) // CODES_IN_WORD)[:, None, None]
    at = summary + 2 * width + word * PAGE + (token % PAGE + tl.arange(0, block))[None, None, :]
    words = tl.load(at, word < width // CODES_IN_WORD, 0.0).to(tl.int32, bitcast=True)
    codes = (words >> 2 * tl.arange(0, CODES_IN_WORD)[None, :, None]) & 3
    # The product rounds its inputs to 11 bits, which is nothing beside the codes' own error.
    coded = tl.dot(cells, tl.reshape(codes, [padded(width), block]).to(tl.float32))
    variance = tl.sum(cells * cells, 1) * (unit * unit / 12)
    return base[:, None] + coded, tl.minimum(variance, _MOST_DEVIATIONS * tl.sqrt(variance))
