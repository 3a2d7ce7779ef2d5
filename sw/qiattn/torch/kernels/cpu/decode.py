"""Attention for one query in each head, searching or exact, fused and threaded for the CPU.

A step has five phases, and the threads meet after each:

1. Form the logits of the sure tokens, and estimate the others. Without a search, all are sure.
2. Choose the tokens to fetch, and form their logits.
3. Run the operator on each row.
4. Weigh the fetched values and the pages' means.
5. Add up the threads' sums.

The time goes to waiting for memory, so each list of rows is prefetched well ahead of its use.
"""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qiattn.search import PAGE
from qiattn.torch.kernels.cpu import screen, vectors
from qiattn.torch.kernels.cpu.exponential import capped
from qiattn.torch.kernels.cpu.launch import (
    Kernel,
    called,
    inlined,
    job_at,
    parts_for,
    pointer_to,
    share,
)
from qiattn.torch.kernels.cpu.prefill import by_sequence
from qiattn.torch.kernels.cpu.rows import RowsJob, apply_operator
from qiattn.torch.kernels.cpu.step import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    KEYS,
    LANES,
    LINE,
    RUN,
    SUMMARIES,
    VALUES,
    Step,
    channels,
    first_page,
    floats,
    integers,
    logits_at,
    next_page,
    page_at,
    prefetch,
    probs_at,
)
from qiattn.torch.kernels.inputs import Inputs, PagedInputs, summary_size

_f32 = np.float32
_KINDS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
_PHASES = 5
_LEAST_NUMBERS_PER_THREAD = 1 << 15
# How far ahead rows and summaries are prefetched.
_ROWS_AHEAD, _PAGES_AHEAD = 16, 2
# Each calling thread keeps this much scratch, because allocating it shows on a short step.
_KEPT_BYTES, _kept = 1 << 20, threading.local()


def decode(inputs: Inputs, out: Tensor) -> None:
    """Fill ``out``, of ``[batch, heads, 1, value width]``, from keys and values in tensors."""
    query, key, value = map(_in_whole_vectors, inputs[:3])
    size, (_, groups, keys, value_width) = key.element_size(), value.shape
    stop = max(min(inputs.causal_offset + 1, keys), 0)
    first = min(max(inputs.causal_offset + 1 - inputs.window, 0), stop)
    source = [0, 0]
    for each in (key, value):
        batch, head, token, _ = each.stride()
        source += each.data_ptr() + first * token * size, batch * size, head * size, token * size
    padding = None if inputs.padding is None else inputs.padding[:, first:stop]
    settings = inputs.scale, inputs.softcap, 0.0, 0
    _run(
        query, inputs.table, groups, value_width, source, padding, (0, stop - first), settings, out
    )


def search(inputs: PagedInputs, out: Tensor, counted: bool) -> Tensor | None:
    """Fill ``out`` from a paged cache. May count the fetched tokens, by part, sequence and head."""
    query, table, pages, groups, padding, first, stop, scale, level, read_whole = inputs
    width, value_width, size, skipped = query.shape[3], out.shape[3], out.itemsize, first // PAGE
    listed = pages.data_ptr() + 32 * skipped, 4 * summary_size(width, value_width)
    source = *listed, 0, 0, 0, width * size, 0, 0, 0, value_width * size
    settings = scale, 0.0, level, 0 if read_whole is None else read_whole.data_ptr()
    span = first - skipped * PAGE, stop - skipped * PAGE
    return _run(query, table, groups, value_width, source, padding, span, settings, out, counted)


def _in_whole_vectors(tensor: Tensor) -> Tensor:
    if extra := -tensor.shape[3] % LANES:
        tensor = torch.nn.functional.pad(tensor, (0, extra))
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _run(
    query: Tensor,
    table: Tensor,
    groups: int,
    value_width: int,
    source: Sequence[int],
    padding: Tensor | None,
    span: tuple[int, int],
    settings: tuple[float, float, float, int],
    out: Tensor,
    counted: bool = False,
) -> Tensor | None:
    """``source``, ``span`` and ``settings`` are runs of a :class:`Step`'s fields."""
    (batch, query_heads, _, width), stop = query.shape, span[1]
    heads, rows, pages = batch * groups, batch * query_heads, max(-(-stop // PAGE), 1)
    parts = parts_for(heads * stop * width, _LEAST_NUMBERS_PER_THREAD)
    query, padding = query.contiguous(), None if padding is None else padding.contiguous()
    is_direct = out.dtype is torch.float32 and out.shape[3] == value_width
    wide = (
        out if is_direct else out.new_empty(batch, query_heads, 1, value_width, dtype=torch.float32)
    )

    members, listed = query_heads // groups, (pages // parts + RUN) * PAGE + _ROWS_AHEAD + 4
    own = 4 * rows * value_width + 4 * (2 * members + 2) * width + 8 * pages + 16 * listed
    own += -own % LINE
    page_notes = parts * own + 8 * PAGE * rows * pages
    fetched = page_notes + 16 * rows * pages
    scratch = _scratch(fetched + 16 * heads * pages)
    counts = out.new_empty((parts, batch, groups), dtype=torch.int32) if counted else None
    start = scratch.data_ptr()
    step = (  # a Step, but a plain tuple is quicker to make
        *(query.data_ptr(), wide.data_ptr(), table.data_ptr(), table.shape[0], heads, groups),
        *(members, width, value_width, _KINDS[query.dtype], *source, *by_sequence(padding)),
        *(*span, pages, *settings, 0 if counts is None else counts.data_ptr(), start + parts * own),
        *(start + page_notes, start + fetched, start + fetched + 8 * heads * pages, start, own),
    )
    _KERNEL.run(step, parts, _PHASES if parts > 1 else 1)
    if not is_direct:
        out.copy_(wide if out.shape[3] == value_width else wide[..., : out.shape[3]])
    return counts


def _scratch(size: int) -> Tensor:
    if size > _KEPT_BYTES:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    if not hasattr(_kept, "scratch"):
        _kept.scratch = torch.empty(_KEPT_BYTES, dtype=torch.uint8, device="cpu")
    return _kept.scratch  # type: ignore[no-any-return]


@inlined
def _own(step: Step, part: int) -> tuple[int, int, int, int, int]:
    """A thread's scratch: sums for every row, a head's queries, weights, a bitmap, and a list."""
    sums = step.own + part * step.own_bytes
    queries = sums + 4 * step.heads * step.members * step.value_width
    weights = queries + 4 * step.members * step.width
    bitmap = weights + 4 * (step.members + 2) * step.width
    return sums, queries, weights, bitmap, bitmap + 8 * step.pages


@inlined
def _searches(step: Step, head: int) -> bool:
    return step.level > 0 and not (step.read_whole and pointer_to(step.read_whole, np.uint8)[head])


@called
def _scale_queries(step: Step, head: int, queries: int) -> None:
    size = step.members * step.width
    for at in range(0, size, LANES):
        scaled = channels(step, step.query, head * size + at) * step.scale
        vectors.store(queries + 4 * at, scaled)


@called
def _live_bits(step: Step, head: int, page: int) -> int:
    lo, hi = max(step.first - page * PAGE, 0), min(step.stop - page * PAGE, PAGE)
    if not step.padding:
        return 0 if hi <= lo else -1 << lo & (-1 if hi == PAGE else (1 << hi) - 1)
    start = step.padding + head // step.groups * step.padding_batch + page * PAGE - step.first
    bits = 0
    for token in range(lo, hi):
        bits |= int(pointer_to(start, np.uint8)[token] != 0) << token
    return bits


@called
def _list_rows(step: Step, head: int, part: int, parts: int, bitmap: int, which: int) -> int:
    """List the address and the token of each row of this thread's that is in the bitmap.

    The last row is repeated after the end, so that the list can be read four at a time, and ahead.
    """
    listed, count = integers(_own(step, part)[4]), 0
    stride = step.key_token if which == KEYS else step.value_token
    page = first_page(head, part, parts)
    while page < step.pages:
        bits = integers(bitmap)[page]
        if bits:
            start = page_at(step, head, page, which)
            while bits:
                token = vectors.lowest_set_bit(bits)
                listed[2 * count] = start + token * stride
                listed[2 * count + 1] = page * PAGE + token
                bits, count = bits & (bits - 1), count + 1
        page = next_page(page, parts)
    if count:
        for index in range(2 * count, 2 * (count + _ROWS_AHEAD + 4)):
            listed[index] = listed[index - 2]
        for index in range(min(count, _ROWS_AHEAD)):
            prefetch(listed[2 * index], _row_bytes(step, which))
    return count


@inlined
def _row_bytes(step: Step, which: int) -> int:
    return (step.width if which == KEYS else step.value_width) * (4 if step.kind == FLOAT32 else 2)


@inlined
def _four_rows(listed: int, index: int, row_bytes: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Their addresses and their tokens. Four more rows are prefetched."""
    at = integers(listed + 16 * index)
    for ahead in range(_ROWS_AHEAD, _ROWS_AHEAD + 4):
        prefetch(at[2 * ahead], row_bytes)
    return (at[0], at[2], at[4], at[6]), (at[1], at[3], at[5], at[7])


@called
def _fetch_keys(step: Step, head: int, part: int, parts: int, bitmap: int) -> None:
    """Form the logits of the tokens in the bitmap."""
    _, queries, _, _, listed = _own(step, part)
    for index in range(0, _list_rows(step, head, part, parts, bitmap, KEYS), 4):
        keys, tokens = _four_rows(listed, index, _row_bytes(step, KEYS))
        for member in range(step.members):
            a = b = c = d = vectors.zeros(LANES)
            for at in range(0, step.width, LANES):
                query = vectors.load(queries + 4 * (member * step.width + at), LANES)
                a = a + query * channels(step, keys[0], at)
                b = b + query * channels(step, keys[1], at)
                c = c + query * channels(step, keys[2], at)
                d = d + query * channels(step, keys[3], at)
            logits = floats(logits_at(step, head * step.members + member, 0))
            totals = vectors.four_totals(a, b, c, d)
            logits[tokens[0]], logits[tokens[1]], logits[tokens[2]], logits[tokens[3]] = totals


@called
def _form_logits(step: Step, head: int, part: int, parts: int) -> None:
    _, queries, weights, _, _ = _own(step, part)
    live, sure = step.live + 8 * head * step.pages, step.fetched + 8 * head * step.pages
    searches, opening = _searches(step, head), 0
    while searches and opening < step.pages and not _live_bits(step, head, opening):
        opening += 1  # to the page of the first live token
    _scale_queries(step, head, queries)
    page = ahead = first_page(head, part, parts)
    for _ in range(_PAGES_AHEAD):
        ahead = next_page(ahead, parts)
    while page < step.pages:
        integers(live)[page] = integers(sure)[page] = bits = _live_bits(step, head, page)
        if searches and ahead < step.pages - 1:
            prefetch(page_at(step, head, ahead, SUMMARIES), step.summary_bytes)
        if searches and bits == -1 and page < step.pages - 1:
            screen.estimate(
                step, head, page, page_at(step, head, page, SUMMARIES), queries, weights
            )
            integers(sure)[page] = page == opening
        elif bits != -1:
            for row in range(head * step.members, (head + 1) * step.members):
                vectors.store(logits_at(step, row, page), vectors.zeros(PAGE) - np.inf)
        page, ahead = next_page(page, parts), next_page(ahead, parts)
    _fetch_keys(step, head, part, parts, sure)

    page = first_page(head, part, parts)
    while page < step.pages:
        if searches:
            screen.weigh_page(step, head, page, integers(sure)[page])
        for row in range(head * step.members, (head + 1) * step.members if step.softcap else 0):
            at = logits_at(step, row, page)
            for lanes in range(at, at + 4 * PAGE, 4 * LANES):
                vectors.store(lanes, capped(vectors.load(lanes, LANES), _f32(step.softcap)))
        page = next_page(page, parts)


@called
def _fetch_chosen(step: Step, head: int, part: int, parts: int) -> None:
    _, queries, _, chosen, _ = _own(step, part)
    screen.choose(step, head, part, parts, chosen)
    _scale_queries(step, head, queries)
    _fetch_keys(step, head, part, parts, chosen)
    page = first_page(head, part, parts)
    while page < step.pages:
        integers(step.fetched)[head * step.pages + page] |= integers(chosen)[page]
        page = next_page(page, parts)


@called
def _weigh_values(step: Step, head: int, part: int, parts: int) -> None:
    all_sums, _, _, _, listed = _own(step, part)
    width, first_row = step.value_width, head * step.members
    sums, fetched = all_sums + 4 * first_row * width, step.fetched + 8 * head * step.pages
    for at in range(0, step.members * width, LANES):
        vectors.store(sums + 4 * at, vectors.zeros(LANES))
    count = _list_rows(step, head, part, parts, fetched, VALUES)
    if step.counts:
        pointer_to(step.counts, np.int32)[part * step.heads + head] = count

    page = first_page(head, part, parts)
    while page < step.pages:
        others = integers(step.live)[head * step.pages + page] & ~integers(fetched)[page]
        if others:
            mean = page_at(step, head, page, SUMMARIES) + step.summary_bytes - 4 * width
            for member in range(step.members):
                probs = vectors.load(probs_at(step, first_row + member, page), PAGE)
                mass = vectors.total(vectors.select(vectors.flags_of(others, PAGE), probs, 0))
                for at in range(0, 4 * width, 4 * LANES):
                    own = sums + 4 * member * width + at
                    vectors.store(
                        own, vectors.load(own, LANES) + mass * vectors.load(mean + at, LANES)
                    )
        page = next_page(page, parts)

    for index in range(0, count, 4):
        values, tokens = _four_rows(listed, index, _row_bytes(step, VALUES))
        for member in range(step.members):
            probs, left = floats(probs_at(step, first_row + member, 0)), count - index
            a, b = probs[tokens[0]], probs[tokens[1]] * _f32(left > 1)
            c, d = probs[tokens[2]] * _f32(left > 2), probs[tokens[3]] * _f32(left > 3)
            for at in range(0, width, LANES):
                own = sums + 4 * (member * width + at)
                first_two = a * channels(step, values[0], at) + b * channels(step, values[1], at)
                last_two = c * channels(step, values[2], at) + d * channels(step, values[3], at)
                vectors.store(own, vectors.load(own, LANES) + (first_two + last_two))


def _attend(phase: int, part: int, parts: int, address: int) -> None:
    """A thread on its own meets no other, so it does all the phases in one call."""
    for each in range(phase, phase + 1 if parts > 1 else _PHASES):
        _do_phase(job_at(Step, address), each, part, parts)


@called
def _do_phase(step: Step, phase: int, part: int, parts: int) -> None:
    rows = step.heads * step.members
    if phase == 2:
        shape = rows, step.pages * PAGE, 1, step.table_heads
        apply_operator(
            RowsJob(*shape, step.table, step.logits, probs_at(step, 0, 0), 0, 0), part, parts
        )
    elif phase == 4:
        start, stop = share(part, parts, rows * step.value_width // LANES)
        for at in range(4 * LANES * start, 4 * LANES * stop, 4 * LANES):
            total = vectors.zeros(LANES)
            for other in range(parts):
                total += vectors.load(_own(step, other)[0] + at, LANES)
            vectors.store(step.out + at, total)
    else:
        for head in range(step.heads):
            if phase == 0:
                _form_logits(step, head, part, parts)
            elif phase == 3:
                _weigh_values(step, head, part, parts)
            elif _searches(step, head):
                _fetch_chosen(step, head, part, parts)


_KERNEL = Kernel(Step, _attend)
