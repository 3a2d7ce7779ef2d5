"""Attention for one query in each head, split over the keys so that it fills the GPU.

As in Flash-Decoding (Dao et al.), one kernel sums over parts of the keys and a second joins the
parts. The sums are those of :mod:`qiattn.torch.kernels.gpu.prefill`. The first kernel also keeps
the scores and each block's largest, so the second finds the few marked keys without reading keys.

A search is the same two kernels after one that screens the codes. A token that is not fetched then
has its estimate for a score, and its page's mean for a value.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qiattn.torch.kernels.gpu.screen import SHARE, bounds, estimate_part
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
from qiattn.torch.kernels.gpu.step import (
    KEYS,
    MOST_PARTS,
    PAGE,
    SUMMARIES,
    VALUES,
    Split,
    are_seen,
    page_at,
    paged_rows,
    summary_size,
    take_team,
)
from qiattn.torch.kernels.inputs import Inputs, PagedInputs

# The fewest rows that a product can have.
_TEAM_SIZE = 16
# A part's record is three sums of values, and then five numbers in this many places.
_NUMBERS = tl.constexpr(8)
# Blocks whose largest scores are looked through at once.
_SCAN = tl.constexpr(256)
_NOT_STRIDED = None, 0, 0, 0


class _Cache(NamedTuple):
    """Strided or paged. Blocks start at token ``origin``, and the padding at ``padded_from``."""

    key: tuple[Tensor | None, int, int, int]
    value: tuple[Tensor | None, int, int, int]
    pages: Tensor | None
    groups: int
    origin: int
    first: int
    stop: int
    padded_from: int


def decode(inputs: Inputs, out: Tensor) -> None:
    """Fill ``out``, of ``[batch, heads, 1, value width]``, from keys and values in tensors."""
    _, groups, keys, _ = inputs.value.shape
    stop = max(min(inputs.causal_offset + 1, keys), 0)
    first = min(max(inputs.causal_offset + 1 - inputs.window, 0), stop)
    cache = _Cache(aligned(inputs.key), aligned(inputs.value), None, groups, first, first, stop, 0)
    teams = len(out) * groups * triton.cdiv(out.shape[1] // groups, _TEAM_SIZE)
    split = Split.of(stop - first, teams, inputs.query, out)
    _attend(inputs, inputs.softcap, cache, teams, _TEAM_SIZE, split, out)


def search(inputs: PagedInputs, out: Tensor, counted: bool) -> Tensor | None:
    """Fill ``out`` from a paged cache. May count the fetched tokens, by part, sequence and head."""
    (batch, heads, _, width), groups, first = inputs.query.shape, inputs.groups, inputs.first
    span = first - first % PAGE.value, first, inputs.stop
    cache = _Cache(_NOT_STRIDED, _NOT_STRIDED, inputs.pages, groups, *span, first)
    # All the heads that share a token choose together whether to fetch it.
    teams, team_size = batch * groups, max(triton.next_power_of_2(heads // groups), _TEAM_SIZE)
    split = Split.of(inputs.stop - cache.origin, teams, inputs.query, out)
    counts = out.new_empty((split.parts, batch, groups), dtype=torch.int32)
    screened: tuple[Tensor | None, ...] = (None,) * 4
    if inputs.level:
        tokens = split.blocks * split.block
        notes = [_scratch(out, size) for size in (tokens, split.blocks, SHARE.value * split.parts)]
        read_whole = None if inputs.read_whole is None else inputs.read_whole.view(torch.uint8)
        launch(
            estimate_part,
            teams * split.parts,
            *(*aligned(inputs.query)[:3], inputs.pages, read_whole),
            *(*padding_arguments(inputs.padding), *notes),
            *(split.parts, split.blocks, split.part_blocks, heads, groups, *span, inputs.scale),
            *(width, out.shape[3], split.block, team_size),
            num_stages=1,
        )
        screened = *notes, out.new_empty((teams, tokens), dtype=torch.uint8)
    _attend(inputs, 0.0, cache, teams, team_size, split, out, screened, inputs.level, counts)
    return counts if counted else None


def _scratch(out: Tensor, size: int) -> Tensor:
    return out.new_empty((out.shape[0] * out.shape[1], size), dtype=torch.float32)


def _attend(
    inputs: Inputs | PagedInputs,
    softcap: float,
    cache: _Cache,
    teams: int,
    team_size: int,
    split: Split,
    out: Tensor,
    screened: tuple[Tensor | None, ...] = (None,) * 4,
    level: float = 0.0,
    counts: Tensor | None = None,
) -> None:
    """``screened`` is a search's estimates, doubts and shares, and room to note what is fetched."""
    (batch, heads, _, value_width), (block, blocks, part_blocks, parts, stages) = out.shape, split
    sizes = blocks * block, blocks, parts * (3 * value_width + _NUMBERS.value)
    kept = *(_scratch(out, size) for size in sizes), parts, blocks
    unit, cap_scale = score_arguments(inputs.scale, softcap)
    launch(
        _sum_part,
        teams * parts,
        *(*aligned(inputs.query)[:3], *cache.key, *cache.value, cache.pages),
        *(*padding_arguments(inputs.padding), *screened, float(level), counts, *kept, part_blocks),
        *(heads, cache.groups, cache.origin, cache.first, cache.stop, cache.padded_from),
        *(unit, cap_scale, inputs.query.shape[3], value_width, block, team_size),
        num_stages=stages,
    )
    launch(
        _join_parts,
        batch * heads,
        *(out, *cache.value, cache.pages, screened[3], *kept, inputs.table, len(inputs.table)),
        *(heads, cache.groups, cache.origin, unit, inputs.query.shape[3], value_width, block),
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
    pages: tl.tensor,
    padding: tl.tensor,
    padding_batch: tl.int64,
    estimates: tl.tensor,
    doubts: tl.tensor,
    shares: tl.tensor,
    were_fetched: tl.tensor,
    level: tl.tensor,
    counts: tl.tensor,
    kept_scores: tl.tensor,
    block_tops: tl.tensor,
    records: tl.tensor,
    parts: tl.int32,
    blocks: tl.int32,
    part_blocks: tl.int32,
    heads: tl.int32,
    groups: tl.int32,
    origin: tl.int32,
    first: tl.int32,
    stop: tl.int32,
    padded_from: tl.int32,
    unit: tl.tensor,
    cap_scale: tl.tensor,
    width: tl.constexpr,
    value_width: tl.constexpr,
    block: tl.constexpr,
    team_size: tl.constexpr,
) -> None:
    """One team's sums over one part of the keys."""
    part = tl.program_id(0) % parts
    batch, group, row, is_member, queries = take_team(
        query, query_batch, query_head, parts, heads, groups, width, team_size
    )
    head = batch * groups + group
    if pages is None:
        key += (batch * key_batch + group * key_head) * ALIGNMENT
        value += (batch * value_batch + group * value_head) * ALIGNMENT
    if estimates is not None:
        trusted_top, bound = bounds(shares, row, is_member, parts, level, unit)

    n, count = tl.zeros([team_size], tl.float32), tl.zeros([block], tl.int32)
    top, least, z, total = n + LOWEST, n - LOWEST, n, n
    plain = tl.zeros([team_size, padded(value_width)], tl.float32)
    squared, linear = plain, plain
    for index in range(part * part_blocks, tl.minimum((part + 1) * part_blocks, blocks)):
        token, places = origin + index * block, index * block + tl.arange(0, block)
        columns, at = origin + places, row[:, None] * blocks * block + places
        seen = are_seen(columns, first, stop, padding, batch * padding_batch - padded_from)
        fetched, estimate = seen, HIDDEN
        if estimates is not None:
            estimate = tl.load(estimates + at, is_member[:, None], HIDDEN)
            doubt = tl.load(doubts + row * blocks + index, is_member, 0.0)
            # A NaN is not below the bound, so it is fetched and reaches the output.
            is_below = (estimate - trusted_top[:, None]) * unit < (bound - doubt)[:, None]
            fetched = seen & (tl.max((is_member[:, None] & ~is_below).to(tl.int32), 0) == 1)
            tl.store(were_fetched + head * blocks * block + places, fetched)
        count += fetched.to(tl.int32)
        if pages is None:
            keys = rows_at(key + columns * key_token * ALIGNMENT, fetched, width)
            values = rows_at(value + columns * value_token * ALIGNMENT, fetched, value_width)
        else:
            keys = paged_rows(pages, KEYS, head, token, fetched, width, queries.dtype)
            values = paged_rows(pages, VALUES, head, token, fetched, value_width, queries.dtype)
        if estimates is not None:
            values = _or_mean(values, seen & ~fetched, pages, head, token, width, value_width)
        score = tl.where(fetched[None, :], scores(queries, keys, cap_scale), estimate)
        block_top = tl.max(score, 1)
        tl.store(kept_scores + at, score, is_member[:, None])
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

    if counts is not None:
        tl.store(counts + part * (tl.num_programs(0) // parts) + head, tl.sum(count))
    record = records + (row * parts + part) * (3 * value_width + _NUMBERS)
    channels = channel_range(value_width)[None, :]
    sums, numbers = (squared, linear, plain), (top, least, n, z, total)
    for i in tl.static_range(3):
        place = record[:, None] + i * value_width + channels
        tl.store(place, sums[i], is_member[:, None] & (channels < value_width))
    for i in tl.static_range(5):
        tl.store(record + 3 * value_width + i, numbers[i], is_member)


@triton.jit
def _or_mean(
    values: tl.tensor,
    stands_in: tl.tensor,
    pages: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    key_width: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """A block's values, with their page's mean in the rows where it stands in."""
    size: tl.constexpr = summary_size(key_width, width)
    summary = page_at(pages, SUMMARIES, head, token, size, tl.float32)
    channels = channel_range(width)
    mean = tl.load(summary + size - width + channels, channels < width, 0.0).to(values.dtype)
    return tl.where(stands_in[:, None], mean[None, :], values)


@kernel
def _join_parts(
    out: tl.tensor,
    value: tl.tensor,
    value_batch: tl.int64,
    value_head: tl.int64,
    value_token: tl.int64,
    pages: tl.tensor,
    were_fetched: tl.tensor,
    kept_scores: tl.tensor,
    block_tops: tl.tensor,
    records: tl.tensor,
    parts: tl.int32,
    blocks: tl.int32,
    table: tl.tensor,
    table_heads: tl.int32,
    heads: tl.int32,
    groups: tl.int32,
    origin: tl.int32,
    unit: tl.tensor,
    key_width: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One head's output, from its parts' records."""
    row = tl.program_id(0).to(tl.int64)
    head, group = head_at(table, row % heads % table_heads), row % heads // (heads // groups)
    shared = row // heads * groups + group
    if pages is None:
        value += (row // heads * value_batch + group * value_head) * ALIGNMENT
    is_part = tl.arange(0, MOST_PARTS) < parts
    record = records + (row * parts + tl.arange(0, MOST_PARTS)) * (3 * width + _NUMBERS)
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
        k = 0 * z
        marked = 0 * z
        marked_plain = tl.zeros_like(plain)
        marked_linear = tl.zeros_like(plain)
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
                token, wanted = origin + index * block, is_marked | is_unsummed
                fetched = wanted
                if were_fetched is not None:
                    fetched &= tl.load(were_fetched + shared * blocks * block + places) != 0
                if pages is None:
                    values = rows_at(
                        value + (origin + places) * value_token * ALIGNMENT, wanted, width
                    )
                else:
                    values = paged_rows(
                        pages, VALUES, shared, token, fetched, width, out.dtype.element_ty
                    )
                if were_fetched is not None:
                    values = _or_mean(
                        values, wanted & ~fetched, pages, shared, token, key_width, width
                    )
                values = values.to(tl.float32)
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
