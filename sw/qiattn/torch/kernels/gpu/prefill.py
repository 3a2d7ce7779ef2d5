"""Attention for many queries, in one pass over the keys and with no logits in memory.

As in FlashAttention (Dao et al.), a program takes a tile of queries and keeps running sums. With
docs/operator.md's letters, ``w`` the weight and ``c`` the shift of the unmarked keys:

    output * Z = sum(u² v) + 2 w c sum(u v) + w c² sum(v) + a correction for the marked keys

The pass keeps the first two sums, and a small kernel before it sums each block of values. Few keys
are marked. Z and the maximum only grow, so one bit for each stretch of keys can note where a marked
one may be, and only those stretches are read again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qiattn.torch.kernels.gpu.shared import (
    ALIGNMENT,
    HIDDEN,
    LOWEST,
    MARGIN,
    aligned,
    amplitudes,
    channel_range,
    head_at,
    is_live,
    kernel,
    launch,
    least_marked,
    least_seen,
    padded,
    padding_arguments,
    product,
    rows_at,
    score_arguments,
    scores,
    walk,
)
from qiattn.torch.kernels.inputs import Inputs

_STRETCHES = tl.constexpr(31)
_ALL_STRETCHES = tl.constexpr((1 << 31) - 1)
# By the most bytes in a key or a value: queries in a tile, keys in a block, warps and stages.
# Each fits the 99 KB of shared memory of an RTX 3080.
_HALF_SHAPES = {128: (64, 64, 4, 3), 256: (128, 32, 8, 3), 512: (32, 32, 8, 2)}
_SINGLE_SHAPES = {256: (64, 32, 4, 2), 512: (32, 32, 8, 1), 1024: (16, 16, 8, 1)}


def prefill(inputs: Inputs, out: Tensor) -> None:
    """Fill ``out``, of ``[batch, heads, queries, value width]``."""
    batch, heads, queries, width = inputs.query.shape
    _, groups, keys, value_width = inputs.value.shape
    shapes = _SINGLE_SHAPES if out.dtype == torch.float32 else _HALF_SHAPES
    row_bytes = max(width, value_width) * out.element_size()
    height, block, warps, stages = shapes[min(size for size in shapes if size >= row_bytes)]

    value, padding = aligned(inputs.value), padding_arguments(inputs.padding)
    sums = out.new_empty((batch, groups, keys // block, value_width), dtype=torch.float32)
    programs = sums.shape[:3].numel()
    launch(_sum_values, programs, *value, *padding, sums, groups, keys, value_width, block)
    spans = None if inputs.spans is None else inputs.spans.contiguous()
    launch(
        _attend,
        batch * heads * triton.cdiv(queries, height),
        *(*aligned(inputs.query), *aligned(inputs.key), *value, *aligned(out), *padding),
        *(spans, 0 if spans is None or len(spans) == 1 else spans.stride(0)),
        *(sums, inputs.table, len(inputs.table), heads, groups, queries, keys),
        *(inputs.causal_offset, inputs.window, *score_arguments(inputs.scale, inputs.softcap)),
        *(width, value_width, height, block),
        num_warps=warps,
        num_stages=stages,
    )


@kernel
def _sum_values(
    value: tl.tensor,
    value_batch: tl.int64,
    value_head: tl.int64,
    value_token: tl.int32,
    padding: tl.tensor,
    padding_batch: tl.int64,
    sums: tl.tensor,
    groups: tl.int32,
    keys: tl.int32,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Sum one whole block of one head's values, without the padding."""
    program, blocks = tl.program_id(0).to(tl.int64), keys // block
    batch, group = program // blocks // groups, program // blocks % groups
    columns = program % blocks * block + tl.arange(0, block)
    wanted = None if padding is None else tl.load(padding + batch * padding_batch + columns) != 0
    starts = value + (batch * value_batch + group * value_head + columns * value_token) * ALIGNMENT
    total, channels = tl.sum(rows_at(starts, wanted, width).to(tl.float32), 0), channel_range(width)
    tl.store(sums + program * width + channels, total, channels < width)


@kernel
def _attend(
    query: tl.tensor,
    query_batch: tl.int64,
    query_head: tl.int64,
    query_token: tl.int64,
    key: tl.tensor,
    key_batch: tl.int64,
    key_head: tl.int64,
    key_token: tl.int32,
    value: tl.tensor,
    value_batch: tl.int64,
    value_head: tl.int64,
    value_token: tl.int32,
    out: tl.tensor,
    out_batch: tl.int64,
    out_head: tl.int64,
    out_token: tl.int64,
    padding: tl.tensor,
    padding_batch: tl.int64,
    spans: tl.tensor,
    spans_batch: tl.int64,
    sums: tl.tensor,
    table: tl.tensor,
    table_heads: tl.int32,
    heads: tl.int32,
    groups: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    causal_offset: tl.int32,
    window: tl.int32,
    unit: tl.tensor,
    cap_scale: tl.tensor,
    width: tl.constexpr,
    value_width: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0), tl.cdiv(queries, height)
    batch, head_index = (program // tiles // heads).to(tl.int64), program // tiles % heads
    group, head = head_index // (heads // groups), head_at(table, head_index % table_heads)
    # The last tiles have the most keys, so they start first. Rows past the end repeat the last.
    places = (tiles - 1 - program % tiles) * height + tl.arange(0, height)
    rows = tl.minimum(places, queries - 1)

    # Each query sees the keys from its ``first`` to before its ``stop``.
    first = tl.maximum(rows + causal_offset + 1 - window, 0)
    stop = tl.minimum(rows + causal_offset + 1, keys)
    if spans is not None:
        first = tl.maximum(first, tl.load(spans + batch * spans_batch + 2 * rows))
        stop = tl.minimum(stop, tl.load(spans + batch * spans_batch + 2 * rows + 1))
    stop = tl.maximum(stop, 0)
    # The tile needs the blocks from ``lo`` to ``hi``. Every query sees all of the inner ones.
    hi = tl.cdiv(tl.max(stop), block)
    lo = tl.minimum(tl.min(first) // block, hi)
    inner_lo = tl.minimum(tl.cdiv(tl.max(first), block), hi)
    inner_hi = tl.maximum(tl.min(stop) // block, inner_lo)
    stretches = lo, tl.maximum(tl.cdiv(hi - lo, _STRETCHES), 1)

    query += (batch * query_batch + head_index * query_head) * ALIGNMENT
    key += (batch * key_batch + group * key_head) * ALIGNMENT
    value += (batch * value_batch + group * value_head) * ALIGNMENT
    if padding is not None:
        padding += batch * padding_batch
    tile = rows_at(query + rows * query_token * ALIGNMENT, None, width), first, stop, keys, unit
    key_rows, value_rows = (key, key_token * ALIGNMENT), (value, value_token * ALIGNMENT)

    by_row = tl.zeros([height], tl.float32)
    by_channel = tl.zeros([height, padded(value_width)], tl.float32)
    top, least, flags = by_row + LOWEST, by_row - LOWEST, tl.zeros([height], tl.int32)
    state = top, least, by_row, by_row, by_row, flags, by_channel, by_channel
    # The diagonal goes first. It and the first block hold most of the mass, so few get flags.
    for edge in range(hi - inner_hi + inner_lo - lo):
        index = tl.where(edge < hi - inner_hi, inner_hi + edge, lo + edge - (hi - inner_hi))
        score, wanted = _scores(tile, key_rows, padding, cap_scale, index, width, block, True)
        values = _block_at(value_rows, index, wanted, value_width, block)
        state = _add_block(state, score, values, unit, head, _flag(stretches, index), True, True)
    if head.steps == 0:
        for index in range(inner_lo, inner_hi):
            score, wanted = _scores(tile, key_rows, padding, cap_scale, index, width, block, False)
            values = _block_at(value_rows, index, wanted, value_width, block)
            state = _add_block(state, score, values, unit, head, 0, False, False)
    else:
        for index in range(inner_lo, inner_hi):
            score, wanted = _scores(tile, key_rows, padding, cap_scale, index, width, block, False)
            values = _block_at(value_rows, index, wanted, value_width, block)
            flag = _flag(stretches, index)
            state = _add_block(state, score, values, unit, head, flag, True, padding is not None)
    top, least, n, z, total, flags, result, linear = state
    per_z = 1 / tl.where(z == 0, 1.0, z)  # a query that sees nothing gets zeros
    cutoff = least_marked(z, head)
    may_mark = (cutoff <= 1) & (n > 0) & (head.steps > 0)
    # A row with keys too far below its maximum must count and sum its live keys afresh.
    is_wide = may_mark & ~is_live(least, top, unit)
    flags = tl.where(is_wide, _ALL_STRETCHES, tl.where(may_mark, flags, 0))

    flagged, k, marked, recount = tl.reduce(flags, 0, _either), by_row, by_row, by_row
    for index in range(lo, tl.where(flagged != 0, hi, lo)):
        if flagged & _flag(stretches, index) != 0:
            score, wanted = _scores(tile, key_rows, padding, cap_scale, index, width, block, True)
            u = amplitudes(score, top[:, None], unit)
            is_marked = may_mark[:, None] & (u * u >= cutoff[:, None])
            k += tl.sum(is_marked.to(tl.float32), 1)
            marked += tl.sum(tl.where(is_marked, u, 0.0), 1)
            recount += tl.sum(is_live(score, top[:, None], unit).to(tl.float32), 1)
    row_sums = tl.where(is_wide, recount, tl.maximum(n, 1.0)), k, 1 / per_z, marked, total - marked
    c_marked, c_rest, steps = walk(row_sums, head, head.steps.to(tl.int32), False)
    result = (result + (2 * head.weight * c_rest)[:, None] * linear) * per_z[:, None]

    if tl.max(tl.abs(steps)) > 0:
        # What each live key adds for being live, and each marked one for being marked.
        floor = head.weight * c_rest * c_rest * per_z
        gain = head.weight * (c_marked - c_rest) * per_z
        sums += (batch * groups + group) * (keys // block) * value_width
        inner_sum = _sum_of_rows(sums, inner_lo, inner_hi, value_width)
        result += tl.where(is_wide, 0.0, floor)[:, None] * inner_sum[None, :]
        flagged = tl.reduce(tl.where(steps != 0, flags, 0), 0, _either)
        for index in range(lo, hi):
            is_edge = (index < inner_lo) | (index >= inner_hi)
            if is_edge | (flagged & _flag(stretches, index) != 0):
                score, wanted = _scores(
                    tile, key_rows, padding, cap_scale, index, width, block, True
                )
                u = amplitudes(score, top[:, None], unit)
                is_unsummed = (is_edge | is_wide)[:, None] & is_live(score, top[:, None], unit)
                bonus = gain[:, None] * (2 * u + (c_marked + c_rest)[:, None])
                extra = tl.where(is_unsummed, floor[:, None], 0.0)
                extra += tl.where(u * u >= cutoff[:, None], bonus, 0.0)
                values = _block_at(value_rows, index, wanted, value_width, block)
                result = product(extra, values, result)

    channels = channel_range(value_width)[None, :]
    out += (batch * out_batch + head_index * out_head + rows * out_token)[:, None] * ALIGNMENT
    tl.store(out + channels, result, (places < queries)[:, None] & (channels < value_width))


@triton.jit
def _scores(
    tile: tl.tuple,
    key_rows: tl.tuple,
    padding: tl.tensor,
    cap_scale: tl.tensor,
    index: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    is_edge: tl.constexpr,
) -> tl.tuple:
    """A block's scores, with the hidden ones at -inf, and which of its keys may be read."""
    query, first, stop, keys, _ = tile
    columns = index * block + tl.arange(0, block)
    wanted = columns < keys if is_edge else tl.full([block], True, tl.int1)
    if padding is not None:
        wanted = tl.load(padding + columns, wanted, 0) != 0
    score = scores(query, _block_at(key_rows, index, wanted, width, block), cap_scale)
    if is_edge:
        is_seen = (columns[None, :] >= first[:, None]) & (columns[None, :] < stop[:, None])
        score = tl.where(is_seen, score, HIDDEN)
    return tl.where(wanted[None, :], score, HIDDEN), wanted


@triton.jit
def _block_at(
    rows: tl.tuple, index: tl.tensor, wanted: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    start, stride = rows
    start += index * block * stride.to(tl.int64)
    return rows_at(start + tl.arange(0, block) * stride, wanted, width)


@triton.jit
def _add_block(
    state: tl.tuple,
    score: tl.tensor,
    values: tl.tensor,
    unit: tl.tensor,
    head: tl.tuple,
    flag: tl.tensor,
    amplifies: tl.constexpr,
    may_hide: tl.constexpr,
) -> tl.tuple:
    """Bring the running sums up to date. ``result`` is the sum of u² v, and ``linear`` of u v."""
    old_top, least, n, z, total, flags, result, linear = state
    block_top = tl.max(score, 1)
    top = tl.maximum(old_top, block_top)
    fade, u = amplitudes(old_top, top, unit), amplitudes(score, top[:, None], unit)
    z = z * fade * fade + tl.sum(u * u, 1)
    result = product(u * u, values, result * (fade * fade)[:, None])
    if amplifies:
        total = total * fade + tl.sum(u, 1)
        linear = product(u, values, linear * fade[:, None])
        peak = amplitudes(block_top, top, unit)
        flags |= tl.where(peak * peak >= MARGIN * least_marked(z, head), flag, 0)
        if may_hide:
            n += tl.sum((score != HIDDEN).to(tl.float32), 1)
            least = tl.minimum(least, least_seen(score))
        else:
            n += score.shape[1]
            least = tl.minimum(least, tl.min(score, 1))
    return top, least, n, z, total, flags, result, linear


@triton.jit
def _flag(stretches: tl.tuple, index: tl.tensor) -> tl.tensor:
    """The bit of the stretch that holds this block."""
    first_block, blocks_in_stretch = stretches
    return 1 << ((index - first_block) // blocks_in_stretch)


@triton.jit
def _either(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left | right


@triton.jit
def _sum_of_rows(
    matrix: tl.tensor, first: tl.tensor, stop: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([16, padded(width)], tl.float32)
    for start in range(first, stop, 16):
        rows = start + tl.arange(0, 16)
        total += rows_at(matrix + rows * width, rows < stop, width)
    return tl.sum(total, 0)
