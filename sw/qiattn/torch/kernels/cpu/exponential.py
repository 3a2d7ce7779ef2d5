"""The exponential, on a number or on a vector. The library's takes one number at a time."""

from typing import Any

import numba
import numpy as np

from qiattn.logits import MASK_GAP
from qiattn.torch.kernels.cpu.launch import INLINED
from qiattn.torch.kernels.cpu.vectors import power_of_two, select

_f32 = np.float32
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
#: Further below the peak than this, a logit is a mask.
MASKED = _f32(-MASK_GAP)
# Adding this to a float leaves the nearest integer in its low bits.
_ROUNDER = _f32(3 << 22)

# Without reordering, which would cancel the rounding.
_exact = numba.njit(**INLINED | {"fastmath": {"contract"}})


@_exact
def amplitude_of(gap: Any) -> Any:
    """``exp(gap / 2)``, for a gap of 0 or less. NaN stays NaN."""
    is_lost = gap < _UNDERFLOW
    power = select(is_lost, _UNDERFLOW, gap) * _HALF_LOG2_E
    rounded = power + _ROUNDER
    f = power - (rounded - _ROUNDER)
    fraction = _f32(1) + f * (_C1 + f * (_C2 + f * (_C3 + f * (_C4 + f * _C5))))
    return select(is_lost, _f32(0), fraction * power_of_two(rounded))


@_exact
def capped(logits: Any, softcap: Any) -> Any:
    """``softcap * tanh(logits / softcap)``, on a vector. A hidden logit stays -inf."""
    is_negative = logits < 0
    fall = amplitude_of(logits * select(is_negative, 4 / softcap, -4 / softcap))
    result = select(is_negative, -softcap, softcap) * (1 - fall) / (1 + fall)
    return select(logits < np.finfo(_f32).min, logits, result)
