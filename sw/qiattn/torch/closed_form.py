"""The closed form of docs/operator.md, whose letters it uses, and its fused kernels for the CPU.

The kernels run :func:`walk` and :func:`blend` on numbers, and :mod:`qiattn.torch.softmax` runs them
on tensors. They stay in this file because Numba's cache notices changes to one file only.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic, register_jitable

from qiattn.logits import MASK_GAP
from qiattn.settings import StopRule

_NEVER, _GUARDED = float(StopRule.NEVER), float(StopRule.GUARDED)
# Sums may be reordered, which lets them be vectorised. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
_row_code = numba.njit(inline="always", **_OPTIONS)
_f32, _i32 = np.float32, np.int32
_GROUP_ROWS, _GROUP_LOGITS = 16, 2048


class Head(NamedTuple):
    """One head's settings, as numbers or as tensors. A row of the kernels' table, in order."""

    steps: Any
    direction: Any
    rule: Any
    relative: Any
    threshold: Any
    weight: Any
    budget: Any


# Reordering would move the division by n into the loop.
@register_jitable(fastmath={"contract"}, error_model="numpy", forceinline=True)
def walk(sums: Any, head: Head, most: int, is_one_row: bool) -> Any:
    """What the steps add to each marked amplitude and to each other one, and how many ran.

    ``sums`` is n, k, Z, A and B. In a tensor, rows that stop early are frozen instead of leaving
    the loop, so that nothing waits on a GPU.
    """
    n, k, z, first_marked, rest = sums
    unconditional = head.rule == _NEVER
    guarded, unguarded = head.rule == _GUARDED, head.rule != _GUARDED
    never, always = guarded & unguarded, guarded | unguarded  # in the same type as the others
    # With every position marked a pair of steps changes nothing; rounding must not call it a rise.
    going = (k > 0) & ((k < n) | unconditional)
    marked = before = head.direction * first_marked
    a = b = shift_marked = shift_rest = steps = 0 * marked
    per_position, per_mass = 2 / n, head.weight / z
    for taken in range(1, most + 1):
        twice_mean = (rest - marked) * per_position
        marked, rest = marked + k * twice_mean, (n - k) * twice_mean - rest
        a, b = twice_mean + a, twice_mean - b
        if is_one_row and unconditional and taken < most:
            continue
        odd = taken % 2 == 1
        mid_pair, decides = (guarded, unguarded) if odd else (never, always)
        affordable = unguarded | (per_mass * a * (2 * first_marked + k * a) <= head.budget)
        allowed = unconditional | mid_pair | ((marked > before) & affordable)
        going = going & allowed & (taken <= head.steps)
        if is_one_row and not going:
            break
        before = marked * decides + before * mid_pair
        kept = going & decides
        shift_marked = shift_marked + kept * (head.direction * a - shift_marked)
        shift_rest = shift_rest + kept * ((-b if odd else b) - shift_rest)
        steps = steps + kept * (head.direction * taken - steps)
    return shift_marked, shift_rest, steps


@register_jitable
def blend(c: Any, weight: Any) -> Any:
    """The shift and floor that make a probability ``((u + shift)² + floor) / z``.

    As a sum of squares, rounding cannot make it negative.
    """
    return weight * c, weight * (1 - weight) * c * c


@intrinsic
def _floats_at(_context: Any, address: Any) -> Any:
    """Addresses cost a tenth of what ``Tensor.numpy()`` does, which shows on a decode step."""
    pointer = numba.types.CPointer(numba.float32)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address), generate


@_row_code
def _row(address: int, row: int, width: int) -> Any:
    return numba.carray(_floats_at(address + 4 * row * width), width)


@_row_code
def _in_order(bits: Any) -> Any:
    """Maps a float's bits to an integer of the same order, and back: integer maxima vectorise."""
    return _i32(bits ^ (bits >> _i32(31)) & _i32(0x7FFF_FFFF))


# Of 2^f on [-1/2, 1/2], to 1e-7. The constant term is exactly 1, and so is the peak's amplitude.
_C1, _C2, _C3, _C4, _C5 = (
    _f32(c)
    for c in np.polynomial.Chebyshev.interpolate(
        lambda f: np.expm1(f * np.log(2)) / f, 5, (-0.5, 0.5)
    )
    .truncate(5)
    .convert(kind=np.polynomial.Polynomial)
    .coef
)
_HALF_LOG2_E = _f32(0.5 / np.log(2))
# Further below the peak than this, u² would be subnormal, and those are slow.
_UNDERFLOW = _f32(-80)
_MASKED = _f32(-MASK_GAP)


@numba.njit(fastmath={"contract"})
def _amplitude(gap: Any) -> Any:
    """``exp(gap / 2)``. The library's would be called for one number at a time."""
    power = (_UNDERFLOW if gap < _UNDERFLOW else gap) * _HALF_LOG2_E  # not max(), which drops NaN
    # Adding this leaves the nearest integer in the low bits.
    rounded = _f32(power + _f32(3 << 22))
    f = power - (rounded - _f32(3 << 22))
    fraction = _f32(1) + f * (_C1 + f * (_C2 + f * (_C3 + f * (_C4 + f * _C5))))
    scale = _i32((rounded.view(_i32) + _i32(127)) << _i32(23)).view(_f32)
    return _f32(0) if gap < _UNDERFLOW else fraction * scale


@_row_code
def _peak(x: Any) -> Any:
    top = _i32(-(1 << 31))
    for i in range(len(x)):
        top = max(top, _in_order(_f32(x[i]).view(_i32)))
    peak = _i32(_in_order(top)).view(_f32)
    return _f32(0) if peak == -np.inf else peak


@_row_code
def _exponentiate(x: Any, peak: Any, u: Any) -> Any:
    """Fill ``u``, with -1 for a masked position. Give n, Z and the sum of ``u``."""
    z, total, n = _f32(0), _f32(0), _i32(0)
    for i in range(len(x)):
        gap = x[i] - peak
        amplitude = _amplitude(gap)
        z += amplitude * amplitude
        total += amplitude
        n = _i32(n + _i32(gap >= _MASKED))
        u[i] = amplitude if gap >= _MASKED else _f32(-1)
    return _f32(n), z, total


@_row_code
def _amplify(u: Any, n: Any, z: Any, total: Any, head: Head) -> Any:
    """Give k, the least marked u², and what :func:`walk` gives."""
    cutoff = _f32(head.threshold * (1 if head.relative else z))
    marked, k = _f32(0), _i32(0)
    if head.steps and cutoff <= 1:  # the largest u is 1, so most rows need no look
        for i in range(len(u)):
            is_marked = u[i] * abs(u[i]) >= cutoff
            marked += u[i] if is_marked else _f32(0)
            k = _i32(k + _i32(is_marked))
    sums = np.float64(n), float(k), np.float64(z), np.float64(marked), np.float64(total - marked)
    shifts = walk(sums, head, int(head.steps), True) if k else (0.0, 0.0, 0.0)
    return float(k), cutoff, shifts


@_row_code
def _emit(y: Any, cutoff: Any, per_z: Any, marked: Any, rest: Any) -> None:
    """Turn ``u`` into probabilities, given the :func:`blend` of each kind of position."""
    for_masks = _f32(0) * per_z  # a NaN spoils its whole row
    for i in range(len(y)):
        u = y[i]
        is_marked = u * u >= cutoff
        root = u + (marked[0] if is_marked else rest[0])
        prob = (root * root + (marked[1] if is_marked else rest[1])) * per_z
        y[i] = for_masks if u < 0 else prob


@_row_code
def _head(table: Any, row: int, head_rows: int) -> Head:
    h = 0 if len(table) == 1 else row // head_rows % len(table)
    t = table
    return Head(t[h, 0], t[h, 1], t[h, 2], t[h, 3], t[h, 4], t[h, 5], t[h, 6])


@numba.njit(cache=True, nogil=True, **_OPTIONS)
def forward(
    start: int, stop: int, width: int, head_rows: int, table: Any, logits: int, out: int, steps: int
) -> None:
    """The probabilities of these rows. The last three are addresses of float32; ``steps`` may be 0.

    Each ``head_rows`` rows in turn take the next row of ``table``.
    """
    # A short row's passes each wait for the last one's sum, so a group of rows takes them together.
    group = max(1, min(_GROUP_ROWS, _GROUP_LOGITS // width))
    notes = np.empty((_GROUP_ROWS, 8), _f32)
    for first in range(start, stop, group):
        rows = range(first, min(first + group, stop))
        for row in rows:
            notes[row - first, 0] = _peak(_row(logits, row, width))
        for row in rows:
            i, x, u = row - first, _row(logits, row, width), _row(out, row, width)
            notes[i, 0], notes[i, 1], notes[i, 2] = _exponentiate(x, notes[i, 0], u)
        for row in rows:
            i, head = row - first, _head(table, row, head_rows)
            n, z, total = notes[i, 0], notes[i, 1], notes[i, 2]
            _, cutoff, (c_marked, c_rest, taken) = _amplify(
                _row(out, row, width), n, z, total, head
            )
            notes[i, 0], notes[i, 1] = cutoff, _f32(1) / z if z else _f32(0)
            notes[i, 2], notes[i, 3] = blend(c_marked, head.weight)
            notes[i, 4], notes[i, 5] = blend(c_rest, head.weight)
            if steps:
                _row(steps, row, 1)[0] = taken
        for row in rows:
            i, y = row - first, _row(out, row, width)
            _emit(
                y, notes[i, 0], notes[i, 1], (notes[i, 2], notes[i, 3]), (notes[i, 4], notes[i, 5])
            )


@numba.njit(cache=True, nogil=True, **_OPTIONS)
def backward(
    start: int, stop: int, width: int, head_rows: int, table: Any, logits: int, out: int, of_w: int
) -> None:
    """Turn the gradient of the probabilities, at ``out``, into that of the logits.

    Each row's gradient of its weight goes to ``of_w``.
    """
    u = np.empty(width, _f32)
    for row in range(start, stop):
        g, head = _row(out, row, width), _head(table, row, head_rows)
        x = _row(logits, row, width)
        n, z, total = _exponentiate(x, _peak(x), u)
        k, cutoff, (c_m, c_r, taken) = _amplify(u, n, z, total, head)
        g_m = g_r = gu_m = gu_r = guu = _f32(0)
        for i in range(width):
            live = _f32(0) if u[i] < 0 else g[i]
            marked = live if u[i] * u[i] >= cutoff else _f32(0)
            g_m, gu_m = g_m + marked, gu_m + marked * u[i]
            g_r, gu_r = g_r + (live - marked), gu_r + (live - marked) * u[i]
            guu += live * u[i] * u[i]
        per_z, w = 1 / z if z else 0.0, head.weight
        moved = (c_m * (2 * gu_m + c_m * g_m) + c_r * (2 * gu_r + c_r * g_r)) * per_z
        _row(of_w, row, 1)[0] = moved

        via_marked = via_rest = 0.0
        if taken:
            # The shifts are linear in the two sums, so walking from each alone gives the slopes.
            same = Head(abs(taken), head.direction, _NEVER, 0.0, 0.0, 0.0, 0.0)
            pull_m, pull_r = w * (gu_m + c_m * g_m), w * (gu_r + c_r * g_r)
            slopes = walk((np.float64(n), k, np.float64(z), 1.0, 0.0), same, int(same.steps), True)
            via_marked = pull_m * slopes[0] + pull_r * slopes[1]
            slopes = walk((np.float64(n), k, np.float64(z), 0.0, 1.0), same, int(same.steps), True)
            via_rest = pull_m * slopes[0] + pull_r * slopes[1]
        mean, scale = _f32(guu * per_z + w * moved), _f32(per_z)
        of_marked, of_rest = (_f32(w * c_m), _f32(via_marked)), (_f32(w * c_r), _f32(via_rest))
        for i in range(width):
            is_marked = u[i] * u[i] >= cutoff
            shift = of_marked[0] if is_marked else of_rest[0]
            via = of_marked[1] if is_marked else of_rest[1]
            slope = (g[i] * (u[i] + shift) - u[i] * mean + via) * u[i] * scale
            g[i] = _f32(0) if u[i] < 0 else slope


@numba.njit(inline="always")
def _share(part: int, parts: int, rows: int) -> tuple[Any, Any]:
    return rows * np.int64(part) // parts, rows * (np.int64(part) + 1) // parts


# One each, so that inference never waits for the backward pass to compile.
@numba.njit(cache=True, nogil=True, parallel=True)
def forward_in_parts(
    parts: int, rows: int, width: int, head_rows: int, table: Any, *at: int
) -> None:
    """:func:`forward` over all rows, on ``parts`` threads."""
    logits, out, steps = at
    for part in numba.prange(parts):
        start, stop = _share(part, parts, rows)
        forward(start, stop, width, head_rows, table, logits, out, steps)


@numba.njit(cache=True, nogil=True, parallel=True)
def backward_in_parts(
    parts: int, rows: int, width: int, head_rows: int, table: Any, *at: int
) -> None:
    """:func:`backward` over all rows, on ``parts`` threads."""
    logits, out, of_w = at
    for part in numba.prange(parts):
        start, stop = _share(part, parts, rows)
        backward(start, stop, width, head_rows, table, logits, out, of_w)
