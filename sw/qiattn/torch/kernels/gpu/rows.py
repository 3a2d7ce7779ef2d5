"""The operator on rows of logits, and its gradient, as one kernel for a GPU.

A program takes one row, and goes over it several times. Only the first time reads the GPU's
memory, since the row then lies in its cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qiattn.torch.kernels.gpu.shared import (
    ALIGNMENT,
    HIDDEN,
    LOWEST,
    amplitudes,
    blend,
    gradient_terms,
    head_at,
    is_live,
    kernel,
    launch,
    least_marked,
    slope,
    walk,
)

# Logits that a program takes at once, from a short row and from a long one.
_SHORT, _LONG = tl.constexpr(256), tl.constexpr(1024)


def forward(logits: Tensor, table: Tensor, steps: Tensor | None = None) -> Tensor:
    """The probabilities, in the logits' type. Each row's signed steps go to ``steps``."""
    return _run(logits, table, None, steps)


def backward(logits: Tensor, table: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of the logits, and each row's gradient of its head's weight."""
    of_weight = logits.new_empty(logits.shape[:-1], dtype=torch.float32)
    return _run(logits, table, gradient.contiguous(), of_weight), of_weight


def _run(logits: Tensor, table: Tensor, gradient: Tensor | None, by_row: Tensor | None) -> Tensor:
    logits, width = logits.contiguous(), logits.shape[-1]
    out = torch.empty_like(logits)
    sizes = (width, logits.shape[-2] if len(table) > 1 else 1, len(table))
    launch(_kernel, logits.numel() // width, logits, table, gradient, out, by_row, *sizes)
    return out


@kernel
def _kernel(
    logits: tl.tensor,
    table: tl.tensor,
    gradient: tl.tensor,
    out: tl.tensor,
    by_row: tl.tensor,
    width: tl.int32,
    head_rows: tl.int32,
    heads: tl.int32,
) -> None:
    """Every size of stretch is in the one kernel, so that a new length compiles nothing."""
    row = tl.program_id(0)
    job = logits, gradient, out, by_row, head_at(table, row // head_rows % heads)
    if width <= 2 * _SHORT:
        _row(job, width, _SHORT)
    elif width % ALIGNMENT == 0:
        # Told this way that the rows are aligned, the compiler loads several logits at once.
        _row(job, width // ALIGNMENT * ALIGNMENT, _LONG)
    else:
        _row(job, width, _LONG)


@triton.jit
def _row(job: tl.tuple, width: tl.tensor, stretch: tl.constexpr) -> None:
    logits, gradient, out, by_row, head = job
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, stretch)
    at, zeros = row * width + columns, tl.zeros([stretch], tl.float32)

    tops = zeros + LOWEST
    for start in range(0, width, stretch):
        tops = tl.maximum(tops, _load(logits + at + start, columns < width - start, HIDDEN))
    top = tl.max(tops)

    squares, totals, counts = zeros, zeros, zeros
    for start in range(0, width, stretch):
        u, live = _amplitudes_at(logits + at + start, columns < width - start, top)
        squares, totals, counts = squares + u * u, totals + u, counts + live
    n = tl.sum(counts)
    z = tl.where(n == 0, 1.0, tl.sum(squares))
    cutoff = least_marked(z, head)

    k, marked = 0 * n, 0 * n
    most = tl.where(cutoff <= 1, head.steps, 0.0).to(tl.int32)  # the largest u is 1
    if most > 0:
        counts, marks = zeros, zeros
        for start in range(0, width, stretch):
            u, live = _amplitudes_at(logits + at + start, columns < width - start, top)
            counts, marks = counts + (u * u >= cutoff), marks + tl.where(u * u >= cutoff, u, 0.0)
        k, marked = tl.sum(counts), tl.sum(marks)
    sums = tl.maximum(n, 1.0), k, z, marked, tl.sum(totals) - marked
    shifts = walk(sums, head, most, False)
    shift_marked, floor_marked = blend(shifts[0], head.weight)
    shift_rest, floor_rest = blend(shifts[1], head.weight)
    # A NaN or +inf logit spoils its whole row, even if it is the only one.
    for_masks = 0 * tl.sum(squares)

    if gradient is None:
        result = shifts[2]
    else:
        g_marked, gu_marked, g_rest, gu_rest, guu = 0 * n, 0 * n, 0 * n, 0 * n, 0 * n
        for start in range(0, width, stretch):
            u, live = _amplitudes_at(logits + at + start, columns < width - start, top)
            g = _load(gradient + at + start, live, 0.0)
            own = tl.where(u * u >= cutoff, g, 0.0)
            g_marked, gu_marked = g_marked + tl.sum(own), gu_marked + tl.sum(own * u)
            g_rest, gu_rest = g_rest + tl.sum(g - own), gu_rest + tl.sum((g - own) * u)
            guu += tl.sum(g * u * u)
        dots = g_marked, gu_marked, g_rest, gu_rest, guu
        result, mean, via_marked, via_rest = gradient_terms(sums, shifts, dots, head, most, False)
    if by_row is not None:
        tl.store(by_row + row, result)

    for start in range(0, width, stretch):
        u, live = _amplitudes_at(logits + at + start, columns < width - start, top)
        is_marked = u * u >= cutoff
        shift = tl.where(is_marked, shift_marked, shift_rest)
        if gradient is None:
            found = (u + shift) * (u + shift) + tl.where(is_marked, floor_marked, floor_rest)
        else:
            g = _load(gradient + at + start, live, 0.0)
            found = slope(g, u, shift, mean, tl.where(is_marked, via_marked, via_rest))
        tl.store(
            out + at + start, tl.where(live, found * (1 / z), for_masks), columns < width - start
        )


@triton.jit
def _load(pointers: tl.tensor, wanted: tl.tensor, otherwise: tl.constexpr) -> tl.tensor:
    return tl.where(wanted, tl.load(pointers, wanted).to(tl.float32), otherwise)


@triton.jit
def _amplitudes_at(pointers: tl.tensor, wanted: tl.tensor, top: tl.tensor) -> tl.tuple:
    logits = _load(pointers, wanted, HIDDEN)
    return amplitudes(logits, top, 1.0), is_live(logits, top, 1.0)
