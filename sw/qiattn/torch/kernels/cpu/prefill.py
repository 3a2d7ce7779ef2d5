"""Attention for many queries, fused and threaded for the CPU.

A thread takes a tile of queries, one in each lane of a vector. It forms their logits, runs the
operator and weighs the values while the logits are in its cache. With a query in each lane no sum
crosses lanes, and keys and values are only ever read a number at a time, so they need no packing.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import config
from numba.core.codegen import get_host_cpu_features
from torch import Tensor

from qiattn.torch.kernels.closed_form import blend, least_marked, walk
from qiattn.torch.kernels.cpu import vectors
from qiattn.torch.kernels.cpu.exponential import MASKED, amplitude_of, capped
from qiattn.torch.kernels.cpu.launch import (
    Kernel,
    called,
    inlined,
    job_at,
    parts_for,
    pointer_to,
    take_ticket,
)
from qiattn.torch.kernels.cpu.rows import head_at
from qiattn.torch.kernels.cpu.vectors import select
from qiattn.torch.kernels.inputs import Inputs

_f32 = np.float32
# Four vectors of sums must fit in the registers, with room to spare.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_LANES = 64 if "+avx512f" in _FEATURES else 16
_VECTOR = 4 * _LANES  # bytes
# Keys whose probabilities are made at once. They stay in the first-level cache for the product.
_CHUNK = 64
_LEAST_LOGITS_PER_THREAD = 4096
# A thread's notes on its tile, a vector each.
_FIRST, _STOP, _N, _Z, _TOTAL, _CUTOFF, _K, _MARKED, _PER_Z = range(9)
_SHIFT_MARKED, _FLOOR_MARKED, _SHIFT_REST, _FLOOR_REST, _NOTES = range(9, 14)


class _Job(NamedTuple):
    """Tensors are float32, and contiguous unless they have strides, which are in bytes."""

    query: int
    query_batch: int
    query_head: int
    query_token: int
    out: int
    out_batch: int
    out_head: int
    out_token: int
    key: int
    value: int
    padding: int
    padding_batch: int
    spans: int
    spans_batch: int
    table: int
    table_heads: int
    batch: int
    groups: int
    members: int
    queries: int
    keys: int
    width: int
    value_width: int
    causal_offset: int
    window: int
    scale: float
    softcap: float
    next_tile: int
    scratch: int
    scratch_part: int


def prefill(inputs: Inputs, out: Tensor) -> None:
    """Fill ``out``, of ``[batch, heads, queries, value width]``."""
    batch, heads, queries, width = inputs.query.shape
    _, groups, keys, value_width = inputs.value.shape
    keys = max(min(keys, queries + inputs.causal_offset), 1)  # a static cache has many more
    key, value = (each[:, :, :keys].float().contiguous() for each in (inputs.key, inputs.value))
    query = inputs.query.float()
    wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    query = query if query.stride(3) == 1 else query.contiguous()
    padding = None if inputs.padding is None else inputs.padding.contiguous()
    if padding is not None:  # a probability of 0 would not stop a NaN
        value = torch.where(padding[:, None, :keys, None], value, 0)
    spans = None if inputs.spans is None else inputs.spans.contiguous()

    parts = parts_for(batch * heads * queries * keys, _LEAST_LOGITS_PER_THREAD)
    scratch = query.new_empty(parts, _NOTES + width + value_width + _CHUNK + keys + 3, _LANES)
    next_tile = np.zeros(1, np.int64)
    job = _Job(
        *(*_strided(query), *_strided(wide), key.data_ptr(), value.data_ptr()),
        *(*by_sequence(padding), *by_sequence(spans), inputs.table.data_ptr(), len(inputs.table)),
        *(batch, groups, heads // groups, queries, keys, width, value_width),
        *(inputs.causal_offset, inputs.window, inputs.scale, inputs.softcap),
        *(next_tile.ctypes.data, scratch.data_ptr(), 4 * scratch.stride(0)),
    )
    _KERNEL.run(job, parts)
    if wide is not out:
        out.copy_(wide)


def by_sequence(tensor: Tensor | None) -> tuple[int, int]:
    """The address of a contiguous tensor, or 0, and the bytes from one sequence to the next."""
    if tensor is None:
        return 0, 0
    return tensor.data_ptr(), tensor.stride(0) * tensor.element_size() if len(tensor) > 1 else 0


def _strided(tensor: Tensor) -> tuple[int, int, int, int]:
    batch, head, token, _ = tensor.stride()
    return tensor.data_ptr(), 4 * batch, 4 * head, 4 * token


@inlined
def _floats(address: int) -> Any:
    return pointer_to(address, _f32)


@inlined
def _get(address: int, index: int) -> Any:
    return vectors.load(address + index * _VECTOR, _LANES)


@inlined
def _put(address: int, index: int, vector: Any) -> None:
    vectors.store(address + index * _VECTOR, vector)


@inlined
def _four_sums(rows: Any, stride: int, lanes: int, count: int, sums: Any) -> Any:
    """Add ``rows[r][i * stride]`` times vector ``i`` at ``lanes`` to sum ``r``, for each ``i``."""
    a, b, c, d = sums
    row_a = _floats(rows[0])
    row_b = _floats(rows[1])
    row_c = _floats(rows[2])
    row_d = _floats(rows[3])
    for i in range(count):
        vector, at = _get(lanes, i), i * stride
        a, b = a + vector * row_a[at], b + vector * row_b[at]
        c, d = c + vector * row_c[at], d + vector * row_d[at]
    return a, b, c, d


@inlined
def _query_in(job: _Job, tile: Any, lane: int) -> tuple[int, int]:
    """The head and the position of a lane's query. Lanes past the end repeat the last query."""
    _, group, first_row = tile
    row = min(first_row + lane, job.queries * job.members - 1)
    return group * job.members + row % job.members, row // job.members


@called
def _take_queries(job: _Job, tile: Any, notes: int, queries: int) -> tuple[int, int, int, int]:
    """Lay out the scaled queries, and note the keys that each sees.

    Gives the first key that any sees and the one after the last, and the same for all.
    """
    batch, lo, hi, inner_lo, inner_hi = tile[0], job.keys, 0, 0, job.keys
    for lane in range(_LANES):
        head, position = _query_in(job, tile, lane)
        query = job.query + batch * job.query_batch + head * job.query_head
        for channel in range(job.width):
            number = _floats(query + position * job.query_token)[channel]
            _floats(queries)[channel * _LANES + lane] = number * _f32(job.scale)
        stop = position + job.causal_offset + 1
        first, stop = max(stop - job.window, 0), min(stop, job.keys)
        if job.spans:
            span = pointer_to(job.spans + batch * job.spans_batch + 8 * position, np.int32)
            first, stop = max(first, span[0]), min(stop, span[1])
        _floats(notes)[_FIRST * _LANES + lane], _floats(notes)[_STOP * _LANES + lane] = first, stop
        lo = min(lo, first)
        hi = max(hi, stop)
        inner_lo = max(inner_lo, first)
        inner_hi = min(inner_hi, stop)
    return lo, max(hi, lo), inner_lo, inner_hi


@called
def _form_logits(job: _Job, tile: Any, reach: Any, notes: int, queries: int, logits: int) -> None:
    """Leave each key's amplitudes at ``logits``, -1 where it is masked, and note their sums."""
    (batch, group, _), (lo, hi, inner_lo, inner_hi) = tile, reach
    row_bytes, zero = 4 * job.width, vectors.zeros(_LANES)
    keys = job.key + (batch * job.groups + group) * job.keys * row_bytes
    is_live = pointer_to(job.padding + batch * job.padding_batch, np.uint8)
    top, last = zero + np.finfo(_f32).min, keys + (hi - 1) * row_bytes
    for start in range(lo, hi, 4):
        at = keys + start * row_bytes
        rows = (
            at,
            min(at + row_bytes, last),
            min(at + 2 * row_bytes, last),
            min(at + 3 * row_bytes, last),
        )
        a, b, c, d = _four_sums(rows, 1, queries, job.width, (zero, zero, zero, zero))
        _put(logits, start - lo, a), _put(logits, start - lo + 1, b)
        _put(logits, start - lo + 2, c), _put(logits, start - lo + 3, d)
        for key in range(start, min(start + 4, hi)):
            logit = _get(logits, key - lo)
            if job.softcap or job.padding or not inner_lo <= key < inner_hi:
                if job.softcap:
                    logit = capped(logit, _f32(job.softcap))
                if job.padding and not is_live[key]:
                    logit = zero - np.inf
                logit = select(key < _get(notes, _FIRST), -np.inf, logit)
                logit = select(key < _get(notes, _STOP), logit, -np.inf)
                _put(logits, key - lo, logit)
            top = vectors.maximum(logit, top)

    n = z = total = zero
    for index in range(hi - lo):
        gap = _get(logits, index) - top
        u, is_masked = amplitude_of(gap), gap < MASKED
        n, z, total = select(is_masked, n, n + 1), z + u * u, total + u
        _put(logits, index, select(is_masked, -1, u))
    _put(notes, _N, n), _put(notes, _Z, z), _put(notes, _TOTAL, total)


@called
def _amplify(job: _Job, tile: Any, notes: int, amplitudes: int, keys: int) -> None:
    """Note what turns each query's amplitudes into probabilities."""
    noted, may_mark = _floats(notes), False
    for lane in range(_LANES):
        head = head_at(job.table, _query_in(job, tile, lane)[0] % job.table_heads)
        cutoff = least_marked(noted[_Z * _LANES + lane], head) if head.steps else np.inf
        noted[_CUTOFF * _LANES + lane] = cutoff
        may_mark |= cutoff <= 1  # the largest u is 1
    k = marked = vectors.zeros(_LANES)
    cutoffs = _get(notes, _CUTOFF)
    for index in range(keys if may_mark else 0):
        u = vectors.maximum(_get(amplitudes, index), 0)
        is_marked = u * u >= cutoffs
        k, marked = select(is_marked, k + 1, k), select(is_marked, marked + u, marked)
    _put(notes, _K, k), _put(notes, _MARKED, marked)

    for lane in range(_LANES):
        own, wide = _floats(notes + 4 * lane), np.float64
        head = head_at(job.table, _query_in(job, tile, lane)[0] % job.table_heads)
        n, count, z = wide(own[_N * _LANES]), wide(own[_K * _LANES]), wide(own[_Z * _LANES])
        first, total = wide(own[_MARKED * _LANES]), wide(own[_TOTAL * _LANES])
        c_marked = c_rest = 0.0
        if count and n:
            c_marked, c_rest, _ = walk(
                (n, count, z, first, total - first), head, int(head.steps), True
            )
        own[_PER_Z * _LANES] = 1 / z if z else 0.0  # a query that sees nothing gets zeros
        own[_SHIFT_MARKED * _LANES], own[_FLOOR_MARKED * _LANES] = blend(c_marked, head.weight)
        own[_SHIFT_REST * _LANES], own[_FLOOR_REST * _LANES] = blend(c_rest, head.weight)


@called
def _weigh_values(job: _Job, tile: Any, reach: Any, notes: int, amplitudes: int, sums: int) -> None:
    """Write the tile's outputs. ``sums`` has room for a vector a channel, and for a chunk."""
    (batch, group, first_row), (lo, hi, _, _) = tile, reach
    width, weights = job.value_width, sums + job.value_width * _VECTOR
    values = job.value + (batch * job.groups + group) * job.keys * 4 * width
    for channel in range(width):
        _put(sums, channel, vectors.zeros(_LANES))
    for start in range(lo, hi, _CHUNK):
        count = min(_CHUNK, hi - start)
        cutoffs = _get(notes, _CUTOFF)
        shift_marked, floor_marked = _get(notes, _SHIFT_MARKED), _get(notes, _FLOOR_MARKED)
        shift_rest, floor_rest = _get(notes, _SHIFT_REST), _get(notes, _FLOOR_REST)
        for index in range(count):
            u = _get(amplitudes, start - lo + index)
            is_marked = u * u >= cutoffs
            root = u + select(is_marked, shift_marked, shift_rest)
            weight = root * root + select(is_marked, floor_marked, floor_rest)
            _put(weights, index, select(u < 0, 0, weight))
        for at in range(0, width, 4):
            column = values + 4 * (start * width + at)
            before = _get(sums, at), _get(sums, at + 1), _get(sums, at + 2), _get(sums, at + 3)
            columns = column, column + 4, column + 8, column + 12
            a, b, c, d = _four_sums(columns, width, weights, count, before)
            _put(sums, at, a), _put(sums, at + 1, b), _put(sums, at + 2, c), _put(sums, at + 3, d)

    for lane in range(min(_LANES, job.queries * job.members - first_row)):
        head, position = _query_in(job, tile, lane)
        out = job.out + batch * job.out_batch + head * job.out_head + position * job.out_token
        per_z = _floats(notes)[_PER_Z * _LANES + lane]
        for channel in range(width):
            _floats(out)[channel] = _floats(sums)[channel * _LANES + lane] * per_z


def _attend(_phase: int, part: int, _parts: int, address: int) -> None:
    job = job_at(_Job, address)
    notes = job.scratch + part * job.scratch_part
    queries = notes + _NOTES * _VECTOR
    sums = queries + job.width * _VECTOR
    logits = sums + (job.value_width + _CHUNK) * _VECTOR
    # The heads that share keys share tiles too. The last have the most keys, so they go first.
    tiles = (job.queries * job.members + _LANES - 1) // _LANES
    while True:
        ticket = take_ticket(job.next_tile)
        if ticket >= job.batch * job.groups * tiles:
            return
        head, first_row = ticket // tiles, (tiles - 1 - ticket % tiles) * _LANES
        tile = head // job.groups, head % job.groups, first_row
        reach = _take_queries(job, tile, notes, queries)
        _form_logits(job, tile, reach, notes, queries, logits)
        _amplify(job, tile, notes, logits, reach[1] - reach[0])
        _weigh_values(job, tile, reach, notes, logits, sums)


_KERNEL = Kernel(_Job, _attend)
