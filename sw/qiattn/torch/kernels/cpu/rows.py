"""The operator on rows of logits, and its gradient, as fused kernels for the CPU."""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from qiattn.torch.kernels.closed_form import Head, blend, gradient_terms, least_marked, slope, walk
from qiattn.torch.kernels.cpu.exponential import MASKED, amplitude_of
from qiattn.torch.kernels.cpu.launch import (
    OPTIONS,
    Kernel,
    called,
    inlined,
    job_at,
    parts_for,
    pointer_to,
    share,
)

_f32, _i32 = np.float32, np.int32
_GROUP_ROWS, _GROUP_LOGITS = 16, 2048
_TABLE_WIDTH = len(Head._fields)
# Below this many logits, waking a second thread takes longer than it saves.
_LEAST_PER_THREAD = 8192
# From this many, an output is fresh pages each time, and faulting them in takes longer than the
# arithmetic. numpy asks for huge ones.
_LEAST_FRESH = 1 << 23

# Without reordering, which would move the division by n into the loop.
register_jitable(fastmath={"contract"}, error_model="numpy", forceinline=True)(walk)
for _shared in (blend, gradient_terms, least_marked, slope):
    register_jitable(**OPTIONS)(_shared)


class RowsJob(NamedTuple):
    """Each ``head_rows`` rows in turn take the next of the table's ``heads`` rows.

    The last five are addresses of float32. ``by_row`` has a number for each row, and may be 0.
    """

    rows: int
    width: int
    head_rows: int
    heads: int
    table: int
    logits: int
    out: int
    by_row: int
    scratch: int


def forward(logits: Tensor, table: Tensor, steps: Tensor | None = None) -> Tensor:
    """The probabilities, in the logits' type. Each row's signed steps go to ``steps``."""
    is_narrow = logits.dtype is not torch.float32
    wide = (logits.float() if is_narrow else logits).contiguous()
    probs = _room_for(wide)
    _run(_FORWARD, wide, table, probs, steps)
    return probs.to(logits.dtype) if is_narrow else probs


def backward(logits: Tensor, table: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of the logits, and each row's gradient of its head's weight."""
    wide = logits.float().contiguous()
    of_logits, of_weight = _room_for(wide).copy_(gradient), wide.new_empty(wide.shape[:-1])
    scratch = wide.new_empty(parts_for(wide.numel(), _LEAST_PER_THREAD), wide.shape[-1])
    _run(_BACKWARD, wide, table, of_logits, of_weight, scratch)
    return of_logits.to(logits.dtype), of_weight


def _room_for(logits: Tensor) -> Tensor:
    if logits.numel() < _LEAST_FRESH:
        return torch.empty_like(logits)
    return torch.from_numpy(np.empty(logits.shape, np.float32))


def _run(
    kernel: Kernel,
    logits: Tensor,
    table: Tensor,
    out: Tensor,
    by_row: Tensor | None,
    scratch: Tensor | None = None,
) -> None:
    size, shape, heads = logits.numel(), logits.shape, table.shape[0]
    job = (  # a RowsJob, but a plain tuple is quicker to make
        *(size // shape[-1], shape[-1], shape[-2] if heads > 1 else 1, heads),
        *(table.data_ptr(), logits.data_ptr(), out.data_ptr()),
        0 if by_row is None else by_row.data_ptr(),
        0 if scratch is None else scratch.data_ptr(),
    )
    kernel.run(job, parts_for(size, _LEAST_PER_THREAD) if scratch is None else len(scratch))


@inlined
def row_at(address: int, row: int, width: int) -> Any:
    return numba.carray(pointer_to(address + 4 * row * width, _f32), width)


@inlined
def head_at(table: int, head: int) -> Head:
    """A row of the table at this address."""
    t, f8 = row_at(table, head, _TABLE_WIDTH), np.float64
    return Head(f8(t[0]), f8(t[1]), f8(t[2]), f8(t[3]), f8(t[4]), f8(t[5]), f8(t[6]), f8(t[7]))


@inlined
def _head_of(job: RowsJob, row: int) -> Any:
    return head_at(job.table, row // job.head_rows % job.heads if job.heads > 1 else 0)


@inlined
def _in_order(bits: Any) -> Any:
    """Maps a float's bits to an integer of the same order, and back: integer maxima vectorise."""
    return _i32(bits ^ (bits >> _i32(31)) & _i32(0x7FFF_FFFF))


@inlined
def _peak(x: Any) -> Any:
    top = _i32(-(1 << 31))
    for i in range(len(x)):
        top = max(top, _in_order(_f32(x[i]).view(_i32)))
    peak = _i32(_in_order(top)).view(_f32)
    return _f32(0) if peak == -np.inf else peak


@inlined
def _exponentiate(x: Any, peak: Any, u: Any) -> Any:
    """Fill ``u``, with -1 for a masked position. Give n, Z and the sum of ``u``."""
    z, total, n = _f32(0), _f32(0), _i32(0)
    for i in range(len(x)):
        gap = x[i] - peak
        amplitude = amplitude_of(gap)
        z += amplitude * amplitude
        total += amplitude
        n = _i32(n + _i32(gap >= MASKED))
        u[i] = amplitude if gap >= MASKED else _f32(-1)
    return _f32(n), z, total


@inlined
def _amplify(u: Any, n: Any, z: Any, total: Any, head: Head) -> Any:
    """Give the least marked u², the sums that :func:`walk` takes, and what it gives."""
    cutoff = _f32(least_marked(z, head))
    marked, k = _f32(0), _i32(0)
    if head.steps and cutoff <= 1:  # the largest u is 1, so most rows need no look
        for i in range(len(u)):
            is_marked = u[i] * abs(u[i]) >= cutoff
            marked += u[i] if is_marked else _f32(0)
            k = _i32(k + _i32(is_marked))
    sums = np.float64(n), float(k), np.float64(z), np.float64(marked), np.float64(total - marked)
    shifts = walk(sums, head, int(head.steps), True) if k else (0.0, 0.0, 0.0)
    return cutoff, sums, shifts


@inlined
def _emit(y: Any, cutoff: Any, per_z: Any, marked: Any, rest: Any) -> None:
    """Turn ``u`` into probabilities, given the :func:`blend` of each kind of position."""
    for_masks = _f32(0) * per_z  # a NaN spoils its whole row
    for i in range(len(y)):
        u = y[i]
        is_marked = u * u >= cutoff
        root = u + (marked[0] if is_marked else rest[0])
        prob = (root * root + (marked[1] if is_marked else rest[1])) * per_z
        y[i] = for_masks if u < 0 else prob


def _forward(_phase: int, part: int, parts: int, address: int) -> None:
    apply_operator(job_at(RowsJob, address), part, parts)


@called
def apply_operator(job: RowsJob, part: int, parts: int) -> None:
    """This part's rows."""
    width, logits, out, steps = job.width, job.logits, job.out, job.by_row
    start, stop = share(part, parts, job.rows)
    # A short row's passes each wait for the last one's sum, so a group of rows takes them together.
    group = max(1, min(_GROUP_ROWS, _GROUP_LOGITS // width))
    notes = np.empty((_GROUP_ROWS, 8), _f32)
    for first in range(start, stop, group):
        rows = range(first, min(first + group, stop))
        for row in rows:
            notes[row - first, 0] = _peak(row_at(logits, row, width))
        for row in rows:
            i, x, u = row - first, row_at(logits, row, width), row_at(out, row, width)
            notes[i, 0], notes[i, 1], notes[i, 2] = _exponentiate(x, notes[i, 0], u)
        for row in rows:
            i, head = row - first, _head_of(job, row)
            n, z, total = notes[i, 0], notes[i, 1], notes[i, 2]
            cutoff, _, (c_marked, c_rest, taken) = _amplify(
                row_at(out, row, width), n, z, total, head
            )
            notes[i, 0], notes[i, 1] = cutoff, _f32(1) / z if z else _f32(0)
            notes[i, 2], notes[i, 3] = blend(c_marked, head.weight)
            notes[i, 4], notes[i, 5] = blend(c_rest, head.weight)
            if steps:
                row_at(steps, row, 1)[0] = taken
        for row in rows:
            i, y = row - first, row_at(out, row, width)
            _emit(
                y, notes[i, 0], notes[i, 1], (notes[i, 2], notes[i, 3]), (notes[i, 4], notes[i, 5])
            )


def _backward(_phase: int, part: int, parts: int, address: int) -> None:
    """Turn the gradient of the probabilities, at ``out``, into that of the logits."""
    job = job_at(RowsJob, address)
    width, u = job.width, row_at(job.scratch, part, job.width)
    start, stop = share(part, parts, job.rows)
    for row in range(start, stop):
        g, head = row_at(job.out, row, width), _head_of(job, row)
        x = row_at(job.logits, row, width)
        n, z, total = _exponentiate(x, _peak(x), u)
        cutoff, sums, shifts = _amplify(u, n, z, total, head)
        g_m = g_r = gu_m = gu_r = guu = _f32(0)
        for i in range(width):
            live = _f32(0) if u[i] < 0 else g[i]
            marked = live if u[i] * u[i] >= cutoff else _f32(0)
            g_m, gu_m = g_m + marked, gu_m + marked * u[i]
            g_r, gu_r = g_r + (live - marked), gu_r + (live - marked) * u[i]
            guu += live * u[i] * u[i]
        moved = mean = via_marked = via_rest = 0.0
        if z:
            dots = g_m, gu_m, g_r, gu_r, guu
            moved, mean, via_marked, via_rest = gradient_terms(
                sums, shifts, dots, head, int(abs(shifts[2])), True
            )
        row_at(job.by_row, row, 1)[0] = moved
        of_marked = _f32(head.weight * shifts[0]), _f32(via_marked)
        of_rest = _f32(head.weight * shifts[1]), _f32(via_rest)
        per_z = _f32(1) / z
        for i in range(width):
            is_marked = u[i] * u[i] >= cutoff
            shift = of_marked[0] if is_marked else of_rest[0]
            via = of_marked[1] if is_marked else of_rest[1]
            g[i] = _f32(0) if u[i] < 0 else slope(g[i], u[i], shift, _f32(mean), via) * per_z


_FORWARD, _BACKWARD = Kernel(RowsJob, _forward), Kernel(RowsJob, _backward)
