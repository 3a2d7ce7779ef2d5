"""A decode step's pass over the keys: one team's sums over one part of them.

Tokens run down each block, and across it go the members, each once for every power of ``u``. So
one product gives all of a team's scores, and one more gives all of its sums.
"""

import triton
import triton.language as tl

from qiattn.torch.kernels.gpu.choose import choose
from qiattn.torch.kernels.gpu.launch import Kernel
from qiattn.torch.kernels.gpu.shared import (
    ALIGNMENT,
    HIDDEN,
    LOWEST,
    channel_range,
    padded,
    product,
    rows_at,
    scores,
)
from qiattn.torch.kernels.gpu.step import (
    KEYS,
    LEAST,
    MASS,
    MOST_PARTS,
    PAGE,
    POWERS,
    SECOND,
    TOP,
    VALUES,
    are_seen,
    notes_of,
    paged_rows,
    rates_of,
    take_team,
)


@Kernel
def sum_part(
    query: tl.tensor,
    query_batch: tl.int64,
    query_head: tl.int64,
    all_notes: tl.tensor,
    room: tl.int32,
    parts: tl.int32,
    pages: tl.int32,
    key: tl.tensor,
    key_batch: tl.int64,
    key_head: tl.int64,
    key_token: tl.int64,
    value: tl.tensor,
    value_batch: tl.int64,
    value_head: tl.int64,
    value_token: tl.int64,
    table: tl.tensor,
    padding: tl.tensor,
    padding_batch: tl.int64,
    counts: tl.tensor,
    screen_parts: tl.int32,
    part_pages: tl.int32,
    heads: tl.int32,
    groups: tl.int32,
    origin: tl.int32,
    first: tl.int32,
    stop: tl.int32,
    padded_from: tl.int32,
    level: tl.tensor,
    unit: tl.tensor,
    cap_scale: tl.tensor,
    width: tl.constexpr,
    value_width: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
    searches: tl.constexpr,
) -> None:
    """``size`` is the team's. Keys and values are strided, or else in the ``table``'s pages."""
    team, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    column = tl.arange(0, size * POWERS)
    batch, group, queries = take_team(
        (query, query_batch, query_head), team, column // POWERS, heads, groups, width, size
    )
    head, job = batch * groups + group, (all_notes, room, parts, pages)
    notes, rates = notes_of(team, job, size, value_width), rates_of(column, unit)
    begin, end = part * part_pages * PAGE, tl.minimum((part + 1) * part_pages, pages) * PAGE
    if table is None:
        key += (batch * key_batch + group * key_head) * ALIGNMENT
        value += (batch * value_batch + group * value_head) * ALIGNMENT

    # A search starts from the sums of the tokens that it does not fetch, and lists the others.
    unfetched_mass = tl.zeros([size * POWERS], tl.float32)
    unfetched_top, unfetched_least = unfetched_mass + LOWEST, unfetched_mass - LOWEST
    sums = tl.zeros([padded(value_width), size * POWERS], tl.float32)
    if searches:
        teams = tl.cdiv(heads // groups, size)
        end, unfetched_top, unfetched_least, unfetched_mass, sums = choose(
            job,
            (team, teams, screen_parts),
            (table, head, origin),
            (begin, end),
            (level, unit, rates),
            queries.dtype,
            width,
            value_width,
            size,
        )

    # These keep a number for each row of a block, so that only the maximum needs a reduction.
    mass = tl.zeros([block, size * POWERS], tl.float32)
    highest, second, least = mass + LOWEST, mass + LOWEST, mass - LOWEST
    top, count = unfetched_top, tl.zeros([block], tl.int32)
    for start in range(begin, end, block):
        places = start + tl.arange(0, block)
        in_part = places < end
        if searches:
            places = tl.load(notes.chosen.to(tl.pointer_type(tl.int32)) + places, in_part, 0)
            wanted = in_part
        else:
            own_padding = batch * padding_batch - padded_from
            last = tl.minimum(stop, origin + end)
            wanted = are_seen(origin + places, first, last, padding, own_padding)
        tokens = origin + places
        if table is None:
            keys = key + tokens * key_token * ALIGNMENT
            values = value + tokens * value_token * ALIGNMENT
        else:
            keys = paged_rows(table, KEYS, head, tokens, wanted, width, queries.dtype)
            values = paged_rows(table, VALUES, head, tokens, wanted, value_width, queries.dtype)
            count += wanted.to(tl.int32)
        score = scores(rows_at(keys, wanted, width), queries, cap_scale)
        score = tl.where(wanted[:, None], score, HIDDEN)
        at = places[:, None] * size + (column // POWERS)[None, :]
        tl.store(notes.scores + at, score, in_part[:, None] & (column % POWERS == 0)[None, :])

        second, highest = tl.maximum(second, tl.minimum(highest, score)), tl.maximum(highest, score)
        least = tl.minimum(least, tl.where(score == HIDDEN, -LOWEST, score))
        new_top = tl.maximum(top, tl.max(score, 0))
        fade = tl.exp2((top - new_top) * rates)[None, :]
        weights = tl.exp2((score - new_top[None, :]) * rates[None, :])
        weights = tl.where(score == HIDDEN, 0.0, weights)
        top, mass = new_top, mass * fade + weights
        rows = rows_at(values, wanted, value_width)
        sums = product(tl.trans(rows), weights.to(rows.dtype), sums * fade)

    if table is not None:
        all_heads = tl.num_programs(0) // parts // tl.cdiv(heads // groups, size)
        tl.store(counts + part * all_heads + head, tl.sum(count))
    channels = channel_range(value_width)[:, None]
    at = (part * size * POWERS + column[None, :]) * value_width + channels
    tl.store(notes.sums + at, sums, channels < value_width)
    next_top = tl.max(tl.where(highest == top[None, :], second, highest), 0)
    _note(notes, TOP, part, top)
    _note(notes, SECOND, part, tl.maximum(next_top, unfetched_top))
    _note(notes, LEAST, part, tl.minimum(tl.min(least, 0), unfetched_least))
    unfetched_mass *= tl.exp2((unfetched_top - top) * rates)
    _note(notes, MASS, part, tl.sum(mass, 0) + unfetched_mass)


@triton.jit
def _note(notes: tl.tuple, which: tl.constexpr, part: tl.tensor, by_column: tl.tensor) -> None:
    columns: tl.constexpr = by_column.shape[0]
    at = (which * columns + tl.arange(0, columns)) * MOST_PARTS + part
    tl.store(notes.numbers + at, by_column)
