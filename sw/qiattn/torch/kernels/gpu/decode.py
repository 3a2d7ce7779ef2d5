"""Attention for one query in each head, split over the keys so that it fills the GPU.

As in Flash-Decoding (Dao et al.), one kernel sums over parts of the keys and a second joins the
parts. The sums are those of :mod:`qiattn.torch.kernels.gpu.prefill`. The first kernel also keeps
the scores and each block's largest, so the second finds the few marked keys without reading keys.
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

# A program takes this many of the heads that share keys: the least that a product can have.
_HEADS = tl.constexpr(16)
_MOST_PARTS = tl.constexpr(64)
# A part's record is three sums of values, and then five numbers in this many places.
_NUMBERS = tl.constexpr(8)
# Blocks whose largest scores are looked through at once.
_SCAN = tl.constexpr(256)
# Several for each processor of a large GPU.
_PROGRAMS = 512
_BLOCK_BYTES, _LARGEST_BLOCK = 16384, 64


def decode(inputs: Inputs, out: Tensor) -> None:
    """Fill ``out``, of ``[batch, heads, 1, value width]``."""
    batch, heads, _, width = inputs.query.shape
    _, groups, all_keys, value_width = inputs.value.shape
    stop = max(min(inputs.causal_offset + 1, all_keys), 0)
    first = min(max(inputs.causal_offset + 1 - inputs.window, 0), stop)
    row_bytes = triton.next_power_of_2(max(width, value_width)) * out.element_size()
    block = min(_BLOCK_BYTES // row_bytes, _LARGEST_BLOCK)
    blocks = max(triton.cdiv(stop - first, block), 1)
    teams = batch * groups * triton.cdiv(heads // groups, _HEADS.value)
    part_blocks = triton.cdiv(blocks, min(triton.cdiv(_PROGRAMS, teams), _MOST_PARTS.value))
    parts = triton.cdiv(blocks, part_blocks)

    def scratch(size: int) -> Tensor:
        return out.new_empty((batch * heads, size), dtype=torch.float32)

    records = scratch(parts * (3 * value_width + _NUMBERS.value))
    kept = scratch(blocks * block), scratch(blocks), records, parts, blocks
    value, (unit, cap_scale) = aligned(inputs.value), score_arguments(inputs.scale, inputs.softcap)
    launch(
        _sum_part,
        teams * parts,
        *(*aligned(inputs.query)[:3], *aligned(inputs.key), *value),
        *(*padding_arguments(inputs.padding), *kept, part_blocks, heads, groups, first, stop),
        *(unit, cap_scale, width, value_width, block),
        num_stages=3 if block * row_bytes < _BLOCK_BYTES else 2,
    )
    launch(
        _join_parts,
        batch * heads,
        *(out, *value, *kept, inputs.table, len(inputs.table), heads, groups, first),
        *(unit, value_width, block),
    )


@kernel
def _sum_part(
    query: tl.tensor,
    query_batch: tl.int64,
    query_head: tl.int64,
    key: tl.tensor,
    key_batch: tl.int64,
    key_head: tl.int64,
    key_token: tl.int64,
    value: tl.tensor,
    value_batch: tl.int64,
    value_head: tl.int64,
    value_token: tl.int64,
    padding: tl.tensor,
    padding_batch: tl.int64,
    kept_scores: tl.tensor,
    block_tops: tl.tensor,
    records: tl.tensor,
    parts: tl.int32,
    blocks: tl.int32,
    part_blocks: tl.int32,
    heads: tl.int32,
    groups: tl.int32,
    first: tl.int32,
    stop: tl.int32,
    unit: tl.tensor,
    cap_scale: tl.tensor,
    width: tl.constexpr,
    value_width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One part of the keys, for a team of the heads that share them."""
    part, team, members = tl.program_id(0) % parts, tl.program_id(0) // parts, heads // groups
    teams = tl.cdiv(members, _HEADS)
    batch, group = (team // teams // groups).to(tl.int64), team // teams % groups
    member = team % teams * _HEADS + tl.arange(0, _HEADS)
    is_member, head_index = member < members, group * members + member
    row = batch * heads + head_index
    starts = query + (batch * query_batch + head_index * query_head) * ALIGNMENT
    queries = rows_at(starts, is_member, width)
    key += (batch * key_batch + group * key_head) * ALIGNMENT
    value += (batch * value_batch + group * value_head) * ALIGNMENT

    n = tl.zeros([_HEADS], tl.float32)
    top, least, z, total = n + LOWEST, n - LOWEST, n, n
    plain = tl.zeros([_HEADS, padded(value_width)], tl.float32)
    squared, linear = plain, plain
    for index in range(part * part_blocks, tl.minimum((part + 1) * part_blocks, blocks)):
        places = index * block + tl.arange(0, block)
        columns = first + places
        wanted = columns < stop
        if padding is not None:
            wanted = tl.load(padding + batch * padding_batch + columns, wanted, 0) != 0
        keys = rows_at(key + columns * key_token * ALIGNMENT, wanted, width)
        values = rows_at(value + columns * value_token * ALIGNMENT, wanted, value_width)
        score = tl.where(wanted[None, :], scores(queries, keys, cap_scale), HIDDEN)
        block_top = tl.max(score, 1)
        tl.store(kept_scores + row[:, None] * blocks * block + places, score, is_member[:, None])
        tl.store(block_tops + row * blocks + index, block_top, is_member)

        new_top = tl.maximum(top, block_top)
        fade, u = amplitudes(top, new_top, unit), amplitudes(score, new_top[:, None], unit)
        top, least = new_top, tl.minimum(least, least_seen(score))
        is_seen = (score != HIDDEN).to(tl.float32)
        n += tl.sum(is_seen, 1)
        z, total = z * fade * fade + tl.sum(u * u, 1), total * fade + tl.sum(u, 1)
        squared = product(u * u, values, squared * (fade * fade)[:, None])
        linear = product(u, values, linear * fade[:, None])
        plain = product(is_seen, values, plain)

    record = records + (row * parts + part) * (3 * value_width + _NUMBERS)
    channels = channel_range(value_width)[None, :]
    sums, numbers = (squared, linear, plain), (top, least, n, z, total)
    for i in tl.static_range(3):
        at = record[:, None] + i * value_width + channels
        tl.store(at, sums[i], is_member[:, None] & (channels < value_width))
    for i in tl.static_range(5):
        tl.store(record + 3 * value_width + i, numbers[i], is_member)


@kernel
def _join_parts(
    out: tl.tensor,
    value: tl.tensor,
    value_batch: tl.int64,
    value_head: tl.int64,
    value_token: tl.int64,
    kept_scores: tl.tensor,
    block_tops: tl.tensor,
    records: tl.tensor,
    parts: tl.int32,
    blocks: tl.int32,
    table: tl.tensor,
    table_heads: tl.int32,
    heads: tl.int32,
    groups: tl.int32,
    first: tl.int32,
    unit: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One head's output, from its parts' records."""
    row = tl.program_id(0).to(tl.int64)
    head, group = head_at(table, row % heads % table_heads), row % heads // (heads // groups)
    value += (row // heads * value_batch + group * value_head) * ALIGNMENT
    is_part = tl.arange(0, _MOST_PARTS) < parts
    record = records + (row * parts + tl.arange(0, _MOST_PARTS)) * (3 * width + _NUMBERS)
    numbers = record + 3 * width
    tops = tl.load(numbers, is_part, LOWEST)
    top = tl.max(tops)
    fade = amplitudes(tops, top, unit)
    z = tl.sum(tl.load(numbers + 3, is_part, 0.0) * fade * fade)
    result = tl.sum(rows_at(record, is_part, width) * (fade * fade)[:, None], 0)

    cutoff = least_marked(z, head)
    if (head.steps > 0) & (cutoff <= 1) & (z > 0):  # the largest u is 1
        # A row with keys too far below its maximum must count and sum its live keys afresh.
        is_wide = ~is_live(tl.min(tl.load(numbers + 1, is_part, -LOWEST)), top, unit)
        n = tl.sum(tl.load(numbers + 2, is_part & ~is_wide, 0.0))
        total = tl.sum(tl.load(numbers + 4, is_part, 0.0) * fade)
        linear = tl.sum(rows_at(record + width, is_part, width) * fade[:, None], 0)
        plain = tl.sum(rows_at(record + 2 * width, is_part & ~is_wide, width), 0)
        k, marked, marked_plain, marked_linear = (
            0 * z,
            0 * z,
            tl.zeros_like(plain),
            tl.zeros_like(plain),
        )
        for start in range(0, blocks, _SCAN):
            indices = start + tl.arange(0, _SCAN)
            peaks = tl.load(block_tops + row * blocks + indices, indices < blocks, HIDDEN)
            peak = amplitudes(peaks, top, unit)
            is_due = (peak * peak >= MARGIN * cutoff) | (is_wide & is_live(peaks, top, unit))
            index = tl.min(tl.where(is_due, indices, blocks))
            while index < blocks:
                places = index * block + tl.arange(0, block)
                score = tl.load(kept_scores + row * blocks * block + places)
                u = amplitudes(score, top, unit)
                is_marked, is_unsummed = u * u >= cutoff, is_wide & is_live(score, top, unit)
                starts = value + (first + places) * value_token * ALIGNMENT
                values = rows_at(starts, is_marked | is_unsummed, width).to(tl.float32)
                u = tl.where(is_marked, u, 0.0)
                k, marked = k + tl.sum(is_marked.to(tl.float32)), marked + tl.sum(u)
                marked_plain += tl.sum(tl.where(is_marked[:, None], values, 0.0), 0)
                marked_linear += tl.sum(u[:, None] * values, 0)
                if is_wide:
                    n += tl.sum(is_unsummed.to(tl.float32))
                    plain += tl.sum(values, 0)
                index = tl.min(tl.where(is_due & (indices > index), indices, blocks))
        c_marked, c_rest, _ = walk(
            (n, k, z, marked, total - marked), head, head.steps.to(tl.int32), False
        )
        bonus = (c_marked - c_rest) * (2 * marked_linear + (c_marked + c_rest) * marked_plain)
        result += head.weight * (c_rest * (2 * linear + c_rest * plain) + bonus)
    channels = channel_range(width)
    tl.store(out + row * width + channels, result / tl.where(z == 0, 1.0, z), channels < width)
