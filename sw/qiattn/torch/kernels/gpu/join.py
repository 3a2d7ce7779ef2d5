"""A decode step's last kernel: one head's output, from the sums of its parts.

A marked key is nearly always the best of its part, and the part has noted that key's value. Only a
part with a second marked key is gone through again.
"""

import triton
import triton.language as tl

from qiattn.torch.kernels.gpu.launch import Kernel
from qiattn.torch.kernels.gpu.shared import (
    ALIGNMENT,
    HIDDEN,
    LOWEST,
    amplitudes,
    head_at,
    is_live,
    least_marked,
    walk,
)
from qiattn.torch.kernels.gpu.step import (
    BEST,
    LEAST,
    LINEAR,
    MASS,
    MOST_PARTS,
    PAGE,
    PLAIN,
    POWERS,
    SECOND,
    SQUARED,
    TOP,
    VALUES,
    means_at,
    notes_of,
    paged_rows,
)

#: The channels that a program takes. It is one warp, so that nothing in it waits for another.
SLICE = tl.constexpr(16)
# A part that is gone through again is taken as so many runs of so many tokens at a time.
_RUNS, _RUN = tl.constexpr(32), tl.constexpr(32)


@Kernel
def join_parts(
    out: tl.tensor,
    all_notes: tl.tensor,
    room: tl.int32,
    parts: tl.int32,
    pages: tl.int32,
    value: tl.tensor,
    value_batch: tl.int64,
    value_head: tl.int64,
    value_token: tl.int64,
    table: tl.tensor,
    settings: tl.tensor,
    setting_rows: tl.int32,
    part_pages: tl.int32,
    heads: tl.int32,
    groups: tl.int32,
    origin: tl.int32,
    unit: tl.tensor,
    key_width: tl.constexpr,
    width: tl.constexpr,
    size: tl.constexpr,
    searches: tl.constexpr,
) -> None:
    """``size`` is the team's."""
    slices: tl.constexpr = (width + SLICE - 1) // SLICE
    row, members = tl.program_id(0) // slices, heads // groups
    channels = tl.program_id(0) % slices * SLICE + tl.arange(0, SLICE)
    shared, member = row // members, row % members
    team, member = shared * tl.cdiv(members, size) + member // size, member % size
    notes = notes_of(team, (all_notes, room, parts, pages), size, width)

    # Everything is asked for at once, so that memory is waited for only once.
    head, part = head_at(settings, row % heads % setting_rows), tl.arange(0, MOST_PARTS)
    numbers = notes.numbers + member * POWERS * MOST_PARTS + part, part < parts
    tops = _number(numbers, TOP, 0, LOWEST, size)
    seconds = _number(numbers, SECOND, 0, LOWEST, size)
    leasts = _number(numbers, LEAST, 0, -LOWEST, size)
    squares = _number(numbers, MASS, SQUARED, 0.0, size)
    totals = _number(numbers, MASS, LINEAR, 0.0, size)
    counts = _number(numbers, MASS, PLAIN, 0.0, size)
    ties = _number(numbers, MASS, BEST, 0.0, size)
    sums = notes.sums + ((part * size + member) * POWERS * width)[:, None] + channels[None, :]
    exists = (part < parts)[:, None] & (channels < width)[None, :]
    squared = tl.load(sums + SQUARED * width, exists, 0.0)
    linear = tl.load(sums + LINEAR * width, exists, 0.0)
    plain = tl.load(sums + PLAIN * width, exists, 0.0)
    best = tl.load(sums + BEST * width, exists, 0.0)

    top = tl.max(tops)
    fade, next_u = amplitudes(tops, top, unit), amplitudes(seconds, top, unit)
    z, total = tl.sum(squares * fade * fade), tl.sum(totals * fade)
    cutoff = least_marked(z, head)
    may_mark = (head.steps > 0) & (cutoff <= 1) & (z > 0)  # the largest u is 1
    # A row with keys too far below its maximum must count and sum its live keys afresh.
    is_wide = may_mark & ~is_live(tl.min(leasts), top, unit)
    is_due = (part < parts) & may_mark & (is_wide | (next_u * next_u >= cutoff))
    is_marked = may_mark & ~is_due & (fade * fade >= cutoff)
    n = tl.where(is_wide, 0.0, tl.sum(counts))
    k, marked = (
        tl.sum(tl.where(is_marked, ties, 0.0)),
        tl.sum(tl.where(is_marked, ties * fade, 0.0)),
    )

    live_plain = tl.zeros([SLICE], tl.float32)
    marked_plain, marked_linear = live_plain, live_plain
    due = tl.min(tl.where(is_due, part, parts))
    if table is None:
        value += (row // heads * value_batch + shared % groups * value_head) * ALIGNMENT
    while due < parts:
        end = tl.minimum((due + 1) * part_pages, pages) * PAGE
        for start in range(due * part_pages * PAGE, end, _RUNS * _RUN):
            firsts = start + tl.arange(0, _RUNS) * _RUN
            scanned = firsts[:, None] + tl.arange(0, _RUN)[None, :]
            peaks = tl.max(_scores_at(notes, scanned, end, member, size, searches)[0], 1)
            peak = amplitudes(peaks, top, unit)
            has_any = (peak * peak >= cutoff) | (is_wide & is_live(peaks, top, unit))
            run = tl.min(tl.where(has_any, firsts, end))
            while run < end:
                places = run + tl.arange(0, _RUN)
                score, fetched = _scores_at(notes, places, end, member, size, searches)
                u = amplitudes(score, top, unit)
                marks, is_unsummed = u * u >= cutoff, is_wide & is_live(score, top, unit)
                tokens, wanted = origin + places, marks | is_unsummed
                if table is None:
                    starts = value + tokens * value_token * ALIGNMENT
                else:
                    kind: tl.constexpr = out.dtype.element_ty
                    starts = paged_rows(table, VALUES, shared, tokens, wanted, width, kind)
                values = _slice_at(starts, wanted & fetched, channels, width)
                if searches:
                    means = means_at(table, shared, tokens, wanted, key_width, width)
                    values += _slice_at(means, wanted & ~fetched, channels, width)
                u = tl.where(marks, u, 0.0)
                k, marked = k + tl.sum(marks.to(tl.float32)), marked + tl.sum(u)
                n += tl.sum(is_unsummed.to(tl.float32))
                marked_plain += tl.sum(tl.where(marks[:, None], values, 0.0), 0)
                marked_linear += tl.sum(u[:, None] * values, 0)
                live_plain += tl.sum(tl.where(is_unsummed[:, None], values, 0.0), 0)
                run = tl.min(tl.where(has_any & (firsts > run), firsts, end))
        due = tl.min(tl.where(is_due & (part > due), part, parts))

    by_part, result = squared * (fade * fade)[:, None], tl.zeros([SLICE], tl.float32)
    if k > 0:
        c_marked, c_rest, _ = walk(
            (n, k, z, marked, total - marked), head, head.steps.to(tl.int32), False
        )
        # What each live key adds for being live, and each marked one for being marked.
        floor, gain = head.weight * c_rest * c_rest, head.weight * (c_marked - c_rest)
        by_part += linear * (2 * head.weight * c_rest * fade)[:, None]
        by_part += plain * tl.where(is_wide, 0.0, floor)
        by_part += best * tl.where(is_marked, gain * (2 * fade + c_marked + c_rest), 0.0)[:, None]
        result = floor * live_plain + gain * (
            2 * marked_linear + (c_marked + c_rest) * marked_plain
        )
    result = (result + tl.sum(by_part, 0)) / tl.where(z == 0, 1.0, z)
    tl.store(out + row.to(tl.int64) * width + channels, result, channels < width)


@triton.jit
def _number(
    numbers: tl.tuple,
    which: tl.constexpr,
    power: tl.constexpr,
    otherwise: tl.constexpr,
    size: tl.constexpr,
) -> tl.tensor:
    """One of the numbers that each part has noted."""
    first, is_part = numbers
    return tl.load(first + (which * size * POWERS + power) * MOST_PARTS, is_part, otherwise)


@triton.jit
def _scores_at(
    notes: tl.tuple,
    places: tl.tensor,
    end: tl.tensor,
    member: tl.tensor,
    size: tl.constexpr,
    searches: tl.constexpr,
) -> tl.tuple:
    """These tokens' scores or estimates, and which of them are scores."""
    fetched, at = places < end, places * size + member
    otherwise = HIDDEN
    if searches:
        otherwise = tl.load(notes.estimates + at, fetched, HIDDEN)
        fetched = tl.load(notes.were_fetched.to(tl.pointer_type(tl.int8)) + places, fetched, 0) != 0
    return tl.load(notes.scores + at, fetched, otherwise), fetched


@triton.jit
def _slice_at(
    starts: tl.tensor, wanted: tl.tensor, channels: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    exists = wanted[:, None] & (channels < width)[None, :]
    return tl.load(starts[:, None] + channels[None, :], exists, 0.0).to(tl.float32)
